//! Tensor × pipeline × data: every plan answers as one rank does, and fails as a whole.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use rankwise::comm::{HostComm, Joined, StarterKind};
use rankwise::runtime::{
    DeviceKind, DraftSource, LlmInferenceRuntime, ModelArtifacts, ModelSource, ParallelExecutionConfig, Prompt,
    Request, RequestError, Response, RuntimeConfig, RuntimeError, SamplingOptions, SpecDecodeDraftingConfig,
};
use rankwise::{DType, Token};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{answer, generate, parse_lines, ranks_of, run, signal};
use crate::support::{copy_of, patch, tiny};

/// Random weights in the shape of a tiny model, but for `changes`.
fn random_model(changes: Value) -> (TempDir, Arc<ModelArtifacts>) {
    let folder = copy_of("llama-default");
    patch(folder.path().join("config.json"), changes);
    let model = ModelArtifacts::load(ModelSource::RandomWeights(folder.path().to_str().unwrap())).unwrap();
    (folder, Arc::new(model))
}

fn config(parallel: ParallelExecutionConfig) -> RuntimeConfig {
    let (device, dtype, threads) = (Some(DeviceKind::Cpu), Some(DType::F32), 1.try_into().ok());
    RuntimeConfig { device, dtype, threads, parallel, max_num_batched_tokens: 16.try_into().ok(), ..Default::default() }
}

fn threads(sizes: [usize; 3]) -> RuntimeConfig {
    config(ParallelExecutionConfig::default().with_sizes(sizes))
}

fn request(seed: u32, prompt_len: u32) -> Request {
    let sampling = SamplingOptions {
        temperature: Some(if seed.is_multiple_of(2) { 0.0 } else { 0.1 }),
        seed: Some(seed.into()),
        repetition_penalty: Some(1.3),
        logprobs: Some(0),
        ..Default::default()
    };
    let prompt = Prompt::Tokens((0..prompt_len).map(|at| Token((7 * seed + at * at) % 277)).collect());
    Request { sampling, max_tokens: Some(4), ignore_eos: true, ..Request::new(prompt) }
}

/// Enough requests at once for every replica and stage, some of them longer than a step.
fn answers(runtime: &LlmInferenceRuntime) -> Vec<Response> {
    let streams: Vec<_> = (0..8).map(|seed| runtime.submit(request(seed, 1 + 3 * seed)).unwrap()).collect();
    streams.into_iter().map(|stream| stream.wait().unwrap()).collect()
}

#[track_caller]
fn assert_alike(got: &[Response], want: &[Response], plan: impl std::fmt::Debug) {
    for (got, want) in got.iter().zip(want) {
        assert_eq!(got.token_ids, want.token_ids, "{plan:?}");
        let mut logprobs = got.logprobs.iter().zip(&want.logprobs);
        assert!(
            logprobs.len() == 4 && logprobs.all(|(got, want)| (got.logprob - want.logprob).abs() < 1e-4),
            "{plan:?}"
        );
    }
}

#[test]
fn every_plan_of_up_to_8_ranks_gives_the_tokens_of_one_rank() {
    let (_folder, model) = random_model(json!({"num_hidden_layers": 8}));
    let want = answers(&LlmInferenceRuntime::new(model.clone(), threads([1; 3])).unwrap());
    for tensor in 1..=8 {
        for stages in 1..=8 / tensor {
            for sizes in (1..=8 / tensor / stages).map(|replicas| [tensor, stages, replicas]) {
                let runtime = LlmInferenceRuntime::new(model.clone(), threads(sizes)).unwrap();
                assert_alike(&answers(&runtime), &want, sizes);
                runtime.shutdown().unwrap();
            }
        }
    }
}

#[test]
fn processes_give_the_tokens_of_transformers_and_print_their_plan() {
    let model = tiny("qwen2-window");
    let read = |name| parse_lines(&std::fs::read_to_string(model.join(name)).unwrap());
    let tokens = |lines: Vec<Value>| lines.iter().map(|line| line["token_ids"].clone()).collect::<Vec<_>>();
    for (options, plan) in [
        ("--pp 3", "3 ranks: tensor 1 × pipeline 3 × data 1"),
        ("-n 4 --data-parallel-size 2", "4 ranks: tensor 2 × pipeline 1 × data 2"),
        ("--tp 2 --pp 2 --dp 2 --comm tcp", "8 ranks: tensor 2 × pipeline 2 × data 2"),
    ] {
        let mut command = generate(&model, &format!("--dtype f32 --max-num-batched-tokens 32 {options}"));
        let run = answer(&mut command, &read("requests.jsonl"));
        assert_eq!(tokens(run.results()), tokens(read("expected.jsonl")), "{options}");
        assert_eq!(run.stderr.matches(plan).count(), 1, "{}", run.stderr);
    }
}

#[test]
fn an_impossible_plan_starts_no_rank() {
    let logs = TempDir::new().unwrap();
    for (options, status, words) in [("-n 4 --tp 3", 2, "--tp 2 --pp 2"), ("--pp 4", 1, "2 layers over 4 ranks")] {
        let run = run(generate(tiny("llama-default"), options).args(["hi", "--log-dir"]).arg(logs.path()), "");
        assert!(run.status == status && run.stderr.contains(words), "{}", run.stderr);
        assert_eq!(logs.path().read_dir().unwrap().count(), 0);
    }
}

/// Each hand-off and each stage's hidden states are larger than any buffer between ranks, with several in flight.
#[test]
fn large_steps_and_outcomes_pass_through_a_pipeline() {
    let (_folder, model) =
        random_model(json!({"num_hidden_layers": 3, "hidden_size": 1152, "head_dim": 8, "intermediate_size": 16}));
    let hidden_states = |sizes| {
        let config = RuntimeConfig { max_num_batched_tokens: 512.try_into().ok(), ..threads(sizes) };
        let runtime = LlmInferenceRuntime::new(model.clone(), config).unwrap();
        let submit = |seed| runtime.submit(Request { hidden_states: vec![0, 1, 2, 3], ..request(seed, 300) }).unwrap();
        let streams: Vec<_> = (0..4).map(submit).collect();
        streams.into_iter().map(|stream| stream.wait().unwrap().hidden_states.unwrap()).collect::<Vec<_>>()
    };
    let want = hidden_states([1; 3]);
    assert!(want[0].layers[&3].len() == 300 * 1152 && hidden_states([1, 3, 2]) == want);
}

#[test]
fn a_draft_model_may_differ_in_padding_and_context_but_not_in_its_tokens() {
    let drafting = |folder: &Path, sizes| {
        let source = DraftSource::Model(folder.to_str().unwrap().into());
        let drafting = SpecDecodeDraftingConfig { adaptive: false, ..SpecDecodeDraftingConfig::new(source) };
        RuntimeConfig { drafting: Some(drafting), ..threads(sizes) }
    };
    let (_folder, model) = random_model(json!({}));
    let want = answers(&LlmInferenceRuntime::new(model.clone(), threads([1; 3])).unwrap());
    for (vocab, sizes) in [(100, [2, 1, 2]), (1000, [1, 2, 2])] {
        let (draft, _) = random_model(json!({"vocab_size": vocab, "max_position_embeddings": 8}));
        let got = answers(&LlmInferenceRuntime::new(model.clone(), drafting(draft.path(), sizes)).unwrap());
        assert_alike(&got, &want, sizes);
        assert!(got.iter().any(|response| response.speculation.drafted_tokens > 0));
    }
    let (far_larger, _) = random_model(json!({"vocab_size": 5000}));
    for draft in [far_larger.path(), &tiny("qwen3-default")] {
        let refusal = LlmInferenceRuntime::new(model.clone(), drafting(draft, [1; 3])).err().unwrap().to_string();
        assert!(refusal.ends_with("choose one with the same tokenizer"), "{refusal}");
    }
}

/// Runs each of `configs` as one process of a job, and returns the answers of the one that has rank 0.
fn in_processes(
    configs: Vec<(Arc<ModelArtifacts>, RuntimeConfig)>,
) -> Vec<Result<Option<Vec<Response>>, RuntimeError>> {
    let local_size = configs.len();
    let start = |(comm, (model, mut config)): (HostComm, (_, RuntimeConfig))| {
        let local_rank = comm.rank();
        config.parallel.job = Some(Joined { comm, local_rank, local_size, starter: StarterKind::Rankwise });
        std::thread::spawn(move || {
            let own = config.parallel.local_ranks.clone();
            let runtime = LlmInferenceRuntime::new(model, config)?;
            assert!(own.is_empty() || (0..8).all(|rank| runtime.owns_global_rank(rank) == own.contains(&rank)));
            let answers = runtime.owns_global_rank(0).then(|| answers(&runtime));
            runtime.shutdown().map(|()| answers)
        })
    };
    let processes: Vec<_> = HostComm::threads(local_size).into_iter().zip(configs).map(start).collect();
    processes.into_iter().map(|process| process.join().unwrap()).collect()
}

fn owning(sizes: [usize; 3], local_ranks: &[usize]) -> RuntimeConfig {
    config(ParallelExecutionConfig { local_ranks: local_ranks.into(), ..Default::default() }.with_sizes(sizes))
}

#[test]
fn each_of_several_processes_can_run_several_ranks() {
    let (_folder, model) = random_model(json!({}));
    let want = answers(&LlmInferenceRuntime::new(model.clone(), threads([1; 3])).unwrap());
    for (sizes, shares, leader) in [([2, 2, 1], [&[][..], &[]], 0), ([1, 2, 2], [&[2], &[3, 0, 1]], 1)] {
        let mut ends = in_processes(shares.map(|ranks| (model.clone(), owning(sizes, ranks))).into());
        assert_alike(&ends.remove(leader).unwrap().unwrap(), &want, shares);
        assert!(matches!(ends[..], [Ok(None)]));
    }
}

#[test]
fn processes_that_differ_are_told_how() {
    let open = |folder: &Path| Arc::new(ModelArtifacts::load(folder.to_str().unwrap()).unwrap());
    let tuned = copy_of("llama-default");
    let mut weights = std::fs::read(tuned.path().join("model.safetensors")).unwrap();
    weights.iter_mut().rev().step_by(4).take(2000).for_each(|byte| *byte ^= 1);
    std::fs::write(tuned.path().join("model.safetensors"), weights).unwrap();

    let (model, pair) = (open(&tiny("llama-default")), || threads([2, 1, 1]));
    for (other, config, words) in [
        (open(tuned.path()), pair(), "differ in their checkpoint"),
        (model.clone(), RuntimeConfig { dtype: Some(DType::Bf16), ..pair() }, "rank 0 has f32, but rank 1 has bf16"),
        (model.clone(), threads([1, 2, 1]), "differ in their parallel sizes"),
        (model.clone(), owning([2, 1, 1], &[0]), "name rank 0 twice"),
    ] {
        for end in in_processes(vec![(model.clone(), pair()), (other, config)]) {
            let message = end.unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}

/// Two replicas of two stages, once they have answered a request. Their input stays open.
fn start_job(options: &str, logs: &Path) -> Child {
    let mut command = generate(tiny("llama-default"), &format!("--pp 2 --dp 2 --threads 1 --input - {options}"));
    command.arg("--log-dir").arg(logs).env("XDG_STATE_HOME", logs);
    let mut job = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    writeln!(job.stdin.as_mut().unwrap(), "{}", json!({"prompt": "hi", "max_tokens": 1})).unwrap();
    BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    job
}

/// Signals a rank while both replicas decode, and returns what the job says as it ends.
fn signal_mid_decode(options: &str, rank: usize, which: Signal) -> String {
    let logs = TempDir::new().unwrap();
    let mut job = start_job(options, logs.path());
    let (ranks, mut input) = (ranks_of(&job), job.stdin.take().unwrap());
    for (seed, max_tokens) in [3].into_iter().chain([500; 100]).enumerate() {
        writeln!(input, "{}", json!({"prompt": [seed], "max_tokens": max_tokens, "ignore_eos": true})).unwrap();
    }
    BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    signal(ranks[rank], which);
    let output = job.wait_with_output().unwrap();
    assert!(!output.status.success() && ranks.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists()));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_rank_killed_in_any_stage_or_replica_ends_the_job_and_is_named() {
    for rank in 0..4 {
        let message = signal_mid_decode("", rank, Signal::SIGKILL);
        assert!(message.contains(&format!("error: rank {rank} on ")) && message.contains("SIGKILL"), "{message}");
    }
}

#[test]
fn a_stopped_stage_of_another_replica_is_named() {
    let message = signal_mid_decode("--comm-timeout 3", 3, Signal::SIGSTOP);
    assert!(message.contains("error: rank 3 has "), "{message}");
}

#[test]
fn neither_a_stream_nor_shutdown_waits_for_a_rank_that_has_timed_out() {
    let (_folder, model) = random_model(json!({}));
    let mut config = threads([1, 1, 2]);
    config.parallel.comm_timeout = Duration::from_secs(1);
    let runtime = LlmInferenceRuntime::new(model, config).unwrap();
    // The first request goes to replica 0, whose sinks run on rank 0's thread.
    let (_release, stuck) = std::sync::mpsc::channel::<()>();
    runtime.submit_with(request(0, 1), move |_| _ = stuck.recv()).unwrap();
    // A request is routed behind it when another is open on replica 1.
    let one_of_a_few_is_stopped = |_| {
        let streams: Vec<_> = (1..5).map(|index| runtime.submit(request(index, 1)).unwrap()).collect();
        streams.into_iter().any(|stream| matches!(stream.wait(), Err(RequestError::Stopped)))
    };
    assert!((0..20).any(one_of_a_few_is_stopped) && runtime.has_stopped());
    let message = runtime.shutdown().unwrap_err().to_string();
    assert!(message.starts_with("rank 0 has kept other ranks waiting"), "{message}");
}

/// The limit is on CPU time, which the machine's load doesn't stretch; it only has to tell sleeping from spinning.
#[test]
fn an_idle_job_sleeps_and_outlasts_its_timeout() {
    let logs = TempDir::new().unwrap();
    let mut job = start_job("--comm-timeout 3", logs.path());
    let ranks = ranks_of(&job);
    let ticks = |pid: &u32| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        stat.rsplit_once(')').unwrap().1.split(' ').skip(12).take(2).map(|it| it.parse::<u64>().unwrap()).sum::<u64>()
    };
    let before: u64 = ranks.iter().map(ticks).sum();
    std::thread::sleep(Duration::from_secs(4));
    let hundredths = ranks.iter().map(ticks).sum::<u64>() - before;
    assert!(hundredths < 40, "{hundredths}");

    (0..8).for_each(|token| {
        writeln!(job.stdin.as_mut().unwrap(), "{}", json!({"prompt": [token], "max_tokens": 4})).unwrap()
    });
    let output = job.wait_with_output().unwrap();
    assert!(output.status.success() && parse_lines(&String::from_utf8_lossy(&output.stdout)).len() == 8, "{output:?}");
}
