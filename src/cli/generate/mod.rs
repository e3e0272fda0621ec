//! `rankwise generate`: one prompt, or a file of requests.

mod file;
mod input;
mod interrupt;
mod output;
mod progress;
mod result;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use rankwise::runtime::{Event, LlmInferenceRuntime, Prompt, Request, Response, SamplingOptions};
use rankwise::text::Chat;
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::file::FileJob;
use self::input::{FileShard, Input};
use self::output::Output;
use super::exit::{Status, Usage};
use super::model::ModelOptions;

/// Answer a prompt, or a file of requests
#[derive(Args)]
#[command(allow_negative_numbers = true, group(ArgGroup::new("as_json").args(["json", "input"]).multiple(true)))]
pub struct Generate {
    /// What to ask
    #[arg(required_unless_present = "input", conflicts_with = "input")]
    prompt: Option<String>,

    /// A system message to put before the prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with_all = ["raw", "input"])]
    system: Option<String>,

    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "input")]
    raw: bool,

    /// Print the result as a line of JSON instead of streaming the text
    #[arg(long)]
    json: bool,

    /// A JSON Lines file of OpenAI request bodies, or - for standard input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,

    /// A new or empty file for the results, each written as it finishes [default: standard output, in input order]
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    output: Option<PathBuf>,

    /// Finish an --output file that an earlier run began, with the same input, model and options
    #[arg(long, requires = "output")]
    resume: bool,

    /// Run only every Nth request of the file, from the one with index I
    #[arg(long, value_name = "I/N", conflicts_with = "prompt")]
    shard: Option<FileShard>,

    #[command(flatten)]
    answer: AnswerOptions,

    #[command(flatten)]
    model: ModelOptions,
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Answer (defaults come from the model's generation_config.json)")]
struct AnswerOptions {
    /// The most tokens to generate [default: to the end of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,

    /// Divides the logits; 0 always picks the most likely token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,

    /// Sample among this many of the most likely tokens; 0 or -1 for all
    #[arg(long, value_name = "K")]
    top_k: Option<i32>,

    /// Sample among the fewest tokens that have this much probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,

    /// Drop tokens less likely than this fraction of the most likely
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,

    /// Makes sampling repeatable [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Go on past the model's end-of-sequence tokens
    #[arg(long)]
    ignore_eos: bool,

    /// Add log-probabilities, with this many alternatives, to JSON results
    #[arg(long, value_name = "N", requires = "as_json")]
    logprobs: Option<u32>,
}

impl AnswerOptions {
    fn request(self, prompt: Prompt) -> Result<Request, Usage> {
        let Self { temperature, top_k, top_p, min_p, seed, logprobs, .. } = self;
        let top_k = top_k.map(|k| k.max(0) as u32);
        let sampling = SamplingOptions { temperature, top_k, top_p, min_p, seed, logprobs, ..Default::default() };
        // No option names a token, so they can be checked without the model.
        sampling
            .clone()
            .resolve(&Default::default())
            .validate(usize::MAX, &[])
            .map_err(|error| Usage(error.to_string()))?;
        let max_tokens = self.max_tokens.map(usize::from);
        Ok(Request { sampling, max_tokens, stop: self.stop, ignore_eos: self.ignore_eos, ..Request::new(prompt) })
    }
}

impl Generate {
    pub fn run(mut self) -> anyhow::Result<Status> {
        let options = self.options_that_shape_results()?;
        let text = self.prompt.unwrap_or_default();
        let prompt =
            if self.raw { Prompt::Text(text) } else { Prompt::Chat(Chat::from_prompt(self.system.as_deref(), &text)) };
        let request = self.answer.request(prompt)?;
        if let Some(input) = self.input {
            let open = || {
                interrupt::exit_at_once();
                let input = Input::open(input)?;
                let output = self.output.filter(|path| path.as_os_str() != "-");
                ensure!(!self.resume || output.is_some(), "--resume needs an --output that is a file");
                let output =
                    output.map(|path| Output::open(path, self.resume, input.survey.as_ref(), options)).transpose()?;
                Ok(FileJob { input, shard: self.shard.unwrap_or(FileShard::WHOLE), output })
            };
            return self.model.run(open, interrupt::catch, |runtime, job| job.run(runtime, request));
        }
        self.model.max_num_seqs = NonZeroUsize::new(1);
        self.model.run(
            || Ok(Instant::now()),
            || (),
            |runtime, started| answer(runtime, request, self.json, started.elapsed()),
        )
    }

    /// Those that were given, by name.
    fn options_that_shape_results(&self) -> serde_json::Result<Map<String, Value>> {
        // Through text, so that an f32 is its few digits, which read back exactly.
        let mut options: Map<String, Value> = serde_json::from_str(&serde_json::to_string(&self.answer)?)?;
        options.extend(self.model.options_that_shape_results());
        options.insert("shard".into(), json!(self.shard));
        options.retain(|_, value| ![json!(null), json!(false), json!([]), json!("auto")].contains(value));
        Ok(options)
    }
}

fn answer(runtime: &LlmInferenceRuntime, request: Request, json: bool, loading: Duration) -> anyhow::Result<Status> {
    let mut stdout = std::io::stdout().lock();
    let mut print =
        |text: &str| stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("cannot write the answer");
    for event in runtime.submit(request)? {
        match event {
            Event::Token { text, .. } if !json => print(&text)?,
            Event::Token { .. } => {}
            Event::Done(outcome) => {
                let response = outcome?;
                let summary = timings(&response, loading);
                print(&if json { result::line(0, None, Ok(response)) } else { "\n".into() })?;
                let _ = writeln!(std::io::stderr(), "{summary}");
            }
        }
    }
    Ok(Status::SUCCESS)
}

fn timings(response: &Response, loading: Duration) -> String {
    let (tokens, first) = (response.token_ids.len(), response.time_to_first_token);
    let rate = (tokens - 1) as f64 / (response.time_to_last_token - first).as_secs_f64();
    let rate = if tokens > 1 { format!(" at {rate:.1} tokens/s") } else { String::new() };
    format!(
        "loaded in {:.2} s; {} prompt tokens in {:.1} ms; {tokens} generated{rate}",
        loading.as_secs_f64(),
        response.prompt_tokens,
        first.as_secs_f64() * 1e3
    )
}
