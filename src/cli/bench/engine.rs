//! `rankwise bench engine`: whole requests through the library or the server, on random prompts.

mod http;

use std::io::Write;
use std::num::{NonZeroU16, NonZeroU32};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::ensure;
use clap::Args;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rankwise::Token;
use rankwise::runtime::{
    DeviceKind, Event, LlmInferenceRuntime, Prompt, Request, RequestError, RequestId, Response, SamplingOptions,
};
use serde_json::json;

use self::http::Loopback;
use crate::cli::exit::{Status, Usage};
use crate::cli::model::ModelOptions;

/// What a workload reports.
#[derive(Clone, Copy)]
enum Figure {
    OutputRate,
    PromptRate,
    Milliseconds,
    /// The time between tokens, once the last request has its first.
    StepTime,
}

#[derive(Clone, Copy)]
enum Sampling {
    Greedy,
    /// Top-k 50, top-p 0.9, temperature 0.8.
    Sampled,
}

/// Name; requests, prompt tokens and output tokens; sampling; runs to take the median of; figure.
#[derive(Clone, Copy)]
struct Workload(&'static str, [usize; 3], Sampling, usize, Figure);

use Figure::{Milliseconds, OutputRate, PromptRate, StepTime};
use Sampling::{Greedy, Sampled};

const GPU_WORKLOADS: [Workload; 10] = [
    Workload("single", [1, 128, 512], Greedy, 3, OutputRate),
    Workload("single-sampled", [1, 128, 512], Sampled, 3, OutputRate),
    Workload("single-long", [1, 8192, 256], Greedy, 1, OutputRate),
    Workload("batch-8", [8, 128, 256], Sampled, 3, OutputRate),
    Workload("batch-64", [64, 128, 256], Sampled, 3, OutputRate),
    Workload("short", [1024, 128, 128], Sampled, 1, OutputRate),
    Workload("long", [256, 1000, 500], Sampled, 1, OutputRate),
    Workload("first-token-128", [1, 128, 1], Greedy, 5, Milliseconds),
    Workload("first-token-2048", [1, 2048, 1], Greedy, 5, Milliseconds),
    Workload("first-token-8192", [1, 8192, 1], Greedy, 5, Milliseconds),
];

const CPU_WORKLOADS: [Workload; 3] = [
    Workload("prefill-512", [1, 512, 1], Greedy, 3, PromptRate),
    Workload("decode-1", [1, 1, 128], Greedy, 3, OutputRate),
    Workload("decode-16", [16, 1, 128], Greedy, 3, OutputRate),
];

/// Time the engine on standard workloads; `ready` is the time from the start to a first token
#[derive(Args)]
pub struct Engine {
    /// The workloads to run [default: all those of the device]
    ///
    /// On a GPU: single, single-sampled, single-long, batch-8, batch-64, short, long, first-token-128,
    /// first-token-2048 and first-token-8192. On the CPU: prefill-512, decode-1 and decode-16. Also step-BxC, the
    /// time of one decode step of B sequences after prompts of C tokens.
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = workload_by_name)]
    workload: Vec<Workload>,

    /// Stream the answers through the HTTP server, on loopback
    #[arg(long)]
    http: bool,

    /// Print a line of JSON for each figure
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelOptions,
}

fn workload_by_name(name: &str) -> Result<Workload, &'static str> {
    let step = || {
        let (batch, context) = name.strip_prefix("step-")?.split_once('x')?;
        let (batch, context): (NonZeroU16, NonZeroU32) = (batch.parse().ok()?, context.parse().ok()?);
        Some(Workload(name.to_owned().leak(), [batch.get().into(), context.get() as usize, 64], Sampled, 1, StepTime))
    };
    let standard = GPU_WORKLOADS.into_iter().chain(CPU_WORKLOADS).find(|workload| workload.0 == name);
    standard.or_else(step).ok_or("no such workload; --help lists them")
}

impl Engine {
    pub fn run(self) -> anyhow::Result<Status> {
        if self.http && self.workload.iter().any(|workload| matches!(workload.4, StepTime)) {
            return Err(Usage("the step- workloads time the model alone; leave out --http".into()).into());
        }
        let started = Instant::now();
        self.model.run(|| Ok(()), || (), |runtime, ()| self.measure(runtime, started))
    }

    fn measure(&self, runtime: &Arc<LlmInferenceRuntime>, started: Instant) -> anyhow::Result<Status> {
        let mut random = StdRng::seed_from_u64(0);
        let mut draw = |sizes, sampling| requests(sizes, runtime.model_config().vocab, sampling, &mut random);
        let server = self.http.then(|| Loopback::start(runtime)).transpose()?;
        let time = |requests| match &server {
            Some(server) => server.time(requests),
            None => time(runtime, requests),
        };
        time(draw([1, 1, 1], Greedy))?;
        self.print("ready", started.elapsed().as_secs_f64(), "s")?;

        runtime.capture_decoding_cuda_graph();
        let workloads = match runtime.device() {
            _ if !self.workload.is_empty() => &self.workload[..],
            DeviceKind::Cuda => &GPU_WORKLOADS,
            DeviceKind::Cpu => &CPU_WORKLOADS,
        };
        for &Workload(name, sizes @ [requests, prompt, output], sampling, runs, figure) in workloads {
            if prompt + output > runtime.limits().max_len {
                tracing::warn!("skipping {name}: it needs a context of {} tokens", prompt + output);
                continue;
            }
            // One short run first, untimed, so that no figure includes loading a library's kernels.
            time(draw([requests.min(8), prompt.min(8192), output.min(4)], sampling))?;
            let measure = |_| match figure {
                StepTime => time_steps(runtime, sizes, draw(sizes, sampling)),
                _ => time(draw(sizes, sampling)),
            };
            let mut times = (0..runs).map(measure).collect::<Result<Vec<_>, _>>()?;
            let seconds = super::median(&mut times);
            match figure {
                OutputRate => self.print(name, (requests * output) as f64 / seconds, "tokens/s"),
                PromptRate => self.print(name, (requests * prompt) as f64 / seconds, "tokens/s"),
                Milliseconds | StepTime => self.print(name, seconds * 1e3, "ms"),
            }?;
        }
        Ok(Status::SUCCESS)
    }

    fn print(&self, workload: &str, value: f64, unit: &str) -> std::io::Result<()> {
        match self.json {
            true => writeln!(std::io::stdout(), "{}", json!({"workload": workload, "value": value, "unit": unit})),
            false => writeln!(std::io::stdout(), "{workload:17} {value:10.3} {unit}"),
        }
    }
}

fn requests(
    [requests, prompt, output]: [usize; 3],
    vocab: usize,
    sampling: Sampling,
    random: &mut StdRng,
) -> Vec<Request> {
    let (temperature, top_k, top_p) = match sampling {
        Greedy => (0.0, 0, 1.0),
        Sampled => (0.8, 50, 0.9),
    };
    let request = |_| Request {
        sampling: SamplingOptions {
            temperature: Some(temperature),
            top_k: Some(top_k),
            top_p: Some(top_p),
            min_p: Some(0.0),
            repetition_penalty: Some(1.0),
            seed: Some(random.random()),
            ..SamplingOptions::default()
        },
        max_tokens: Some(output),
        ignore_eos: true,
        bypass_cache: true,
        ..Request::new(Prompt::Tokens((0..prompt).map(|_| Token(random.random_range(0..vocab as u32))).collect()))
    };
    (0..requests).map(request).collect()
}

type Outcomes = mpsc::Receiver<Result<Response, RequestError>>;

/// The requests' ids, and their outcomes in the order in which they end.
fn submit(runtime: &LlmInferenceRuntime, requests: Vec<Request>) -> Result<(Vec<RequestId>, Outcomes), RequestError> {
    let (sender, outcomes) = mpsc::channel();
    let sink = move |event| {
        if let Event::Done(outcome) = event {
            let _ = sender.send(outcome);
        }
    };
    let ids = requests.into_iter().map(|request| runtime.submit_with(request, sink.clone()));
    Ok((ids.collect::<Result<_, _>>()?, outcomes))
}

/// The seconds from submitting all the requests to the end of the last answer.
fn time(runtime: &LlmInferenceRuntime, requests: Vec<Request>) -> anyhow::Result<f64> {
    let wanted = requests[0].max_tokens;
    let started = Instant::now();
    let (ids, outcomes) = submit(runtime, requests)?;
    for _ in ids {
        let response = runtime.receive(&outcomes).ok_or(RequestError::Stopped)??;
        ensure!(Some(response.token_ids.len()) == wanted, "an answer ended early");
    }
    Ok(started.elapsed().as_secs_f64())
}

/// The seconds between the last request's tokens. The others keep going until it ends, so every step has them all.
fn time_steps(runtime: &LlmInferenceRuntime, sizes: [usize; 3], mut requests: Vec<Request>) -> anyhow::Result<f64> {
    let ([batch, prompt, output], limits) = (sizes, runtime.limits());
    ensure!(batch <= limits.max_seqs, "a batch of {batch} needs a larger --max-num-seqs");
    ensure!(prompt + output < limits.max_len, "the context is too short for the whole batch to decode at once");
    requests[..batch - 1].iter_mut().for_each(|request| request.max_tokens = None);
    let (ids, outcomes) = submit(runtime, requests)?;
    let first = runtime.receive(&outcomes).ok_or(RequestError::Stopped)??;
    ids.into_iter().for_each(|id| runtime.cancel(id));
    while runtime.receive(&outcomes).is_some() {}
    ensure!(
        first.token_ids.len() == output,
        "the context or the KV cache is too small for the whole batch to decode at once"
    );
    Ok((first.time_to_last_token - first.time_to_first_token).as_secs_f64() / (output - 1) as f64)
}
