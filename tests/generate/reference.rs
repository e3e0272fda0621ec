//! Tokens and log-probabilities against those of transformers in float32, which `scripts/make_fixtures.py` saved.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use rankwise::runtime::{
    DeviceKind, LlmInferenceRuntime, ParallelExecutionConfig, Prompt, Request, RuntimeConfig, SamplingOptions,
};
use rankwise::{DType, Token};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::harness::{SMOLLM2, answer, generate, parse_lines, rankwise};
use crate::support::{self, tiny};

/// Shorter than most of the prompts.
pub const CHUNKED: &str = "--max-num-batched-tokens 32";

/// What summing float32 in another order can do.
pub const EXACT: f64 = 1e-3;

fn tiny_models() -> Vec<PathBuf> {
    let models: Vec<_> = std::fs::read_dir(tiny("")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(models.len(), 8);
    models
}

/// How a run differs from the reference, up to each answer's first different token.
#[derive(Debug)]
struct Difference {
    /// The fraction of the tokens that come before it.
    same: f64,
    worst: f64,
    root_mean_square: f64,
}

/// A fixture's requests, each with the reference's answer.
pub fn cases(fixture: &Path) -> Vec<(Value, Value)> {
    let read = |name| parse_lines(&std::fs::read_to_string(fixture.join(name)).unwrap());
    read("requests.jsonl").into_iter().zip(read("expected.jsonl")).collect()
}

fn compare(command: &mut Command, cases: &[(Value, Value)], copies: usize) -> Difference {
    let (requests, expected): (Vec<_>, Vec<_>) = cases.iter().cycle().take(copies * cases.len()).cloned().unzip();
    let results = answer(command, &requests).results();
    assert_eq!(results.len(), expected.len());
    let (mut errors, mut same, mut tokens) = (Vec::new(), 0, 0);
    let list = |value: &Value| value.as_array().unwrap().clone();
    let error = |got: &Value, want: &Value| (got["logprob"].as_f64().unwrap() - want.as_f64().unwrap()).abs();
    for (result, expected) in results.iter().zip(&expected) {
        if let Some(length) = expected.get("prompt_tokens") {
            assert_eq!(&result["prompt_tokens"], length);
        }
        let (got, want) = (list(&result["token_ids"]), list(&expected["token_ids"]));
        assert_eq!(got.len(), want.len());
        let agreed = got.iter().zip(&want).take_while(|(got, want)| got == want).count();
        (same, tokens) = (same + agreed, tokens + want.len());
        for at in 0..agreed {
            let (got, want) = (&result["logprobs"][at], list(&expected["top_logprobs"][at]));
            assert_eq!(list(&got["top"]).len(), want.len());
            errors.push(error(got, &expected["logprobs"][at]));
            errors.extend(list(&got["top"]).iter().zip(&want).map(|(got, want)| error(got, &want[1])));
        }
    }
    Difference {
        same: same as f64 / tokens as f64,
        worst: errors.iter().copied().fold(0.0, f64::max),
        root_mean_square: (errors.iter().map(|error| error * error).sum::<f64>() / errors.len() as f64).sqrt(),
    }
}

/// In float32, every token must be the reference's, and every log-probability within `error` of it.
pub fn assert_same_tokens(command: &mut Command, cases: &[(Value, Value)], error: f64) {
    let difference = compare(command.args(["--dtype", "f32"]), cases, 1);
    println!("{command:?}: {difference:?}");
    assert!(difference.same == 1.0 && difference.worst < error, "{command:?}: {difference:?}");
}

fn assert_exact(model: impl AsRef<Path>, fixture: &Path, options: &str) {
    assert_same_tokens(&mut generate(model, options), &cases(fixture), EXACT);
}

pub fn assert_prompt_matches(model: &Path, fixture: &Path, adapter: bool, tensor: usize, stages: usize) {
    assert_prompt_matches_on((DeviceKind::Cpu, DType::F32), model, fixture, adapter, (tensor, stages));
}

/// Checks every hidden state and log-probability of a fixture's prompt, which spans three steps.
fn assert_prompt_matches_on(
    (device, dtype): (DeviceKind, DType),
    model: &Path,
    fixture: &Path,
    adapter: bool,
    (tensor, stages): (usize, usize),
) {
    let bytes = std::fs::read(fixture.join("prompt.bin")).unwrap();
    let saved = SafeTensors::deserialize(&bytes).unwrap();
    let read = |name| bytemuck::pod_collect_to_vec::<u8, f32>(saved.tensor(name).unwrap().data());
    let tokens: Vec<_> = read("tokens").into_iter().map(|id| Token(id as u32)).collect();

    let adapter = adapter.then(|| "mine".to_owned());
    let mut config = RuntimeConfig {
        device: Some(device),
        dtype: Some(dtype),
        kv_cache_tokens: NonZeroUsize::new(1024),
        max_num_seqs: NonZeroUsize::new(2),
        max_num_batched_tokens: NonZeroUsize::new(8),
        lora: adapter.iter().map(|name| (name.clone(), fixture.to_str().unwrap().into())).collect(),
        parallel: ParallelExecutionConfig::threads(tensor),
        ..RuntimeConfig::default()
    };
    config.parallel.pipeline_parallel_size = stages;
    let runtime = LlmInferenceRuntime::load(model.to_str().unwrap(), config).unwrap();
    let request = Request {
        sampling: SamplingOptions { logprobs: Some(0), ..SamplingOptions::default() },
        max_tokens: Some(1),
        adapter,
        prompt_logprobs: true,
        hidden_states: (0..=runtime.model_config().layers as u32).collect(),
        ..Request::new(Prompt::Tokens(tokens.clone()))
    };
    // The second time, the context cache holds the prompt.
    for _ in 0..2 {
        let response = runtime.handle_request(request.clone()).unwrap();
        let states = response.hidden_states.unwrap();
        assert_eq!((states.prefill_length, &states.input_ids), (tokens.len(), &tokens));
        let states: Vec<f32> = states.layers.into_values().flatten().collect();
        let logprobs = response.prompt_logprobs.iter().map(|at| at.logprob).collect();
        for (name, ours) in [("hidden_states", states), ("logprobs", logprobs)] {
            let theirs = read(name);
            let scale = f64::from(theirs.iter().map(|value| value * value).sum::<f32>() / theirs.len() as f32).sqrt();
            let error = if dtype == DType::F32 { EXACT } else { 0.02 * scale };
            let near = |(ours, theirs): (&f32, &f32)| f64::from((ours - theirs).abs()) < error;
            let same = ours.len() == theirs.len() && ours.iter().zip(&theirs).all(near);
            assert!(same, "{fixture:?}: the {name} differ on {tensor} × {stages} ranks");
        }
    }
    runtime.shutdown().unwrap();
}

#[test]
fn hidden_states_and_prompt_logprobs_match_transformers_on_1_to_3_ranks() {
    let model = tiny("qwen2-window");
    for (tensor, stages) in [(1, 1), (2, 1), (3, 1), (1, 2), (1, 3), (2, 2)] {
        assert_prompt_matches(&model, &model, false, tensor, stages);
    }
}

fn hidden_states_and_prompt_logprobs_stay_near_float32(device: DeviceKind) {
    let model = tiny("qwen2-window");
    for plan in [(1, 1), (2, 1), (1, 2)] {
        assert_prompt_matches_on((device, DType::F16), &model, &model, false, plan);
    }
}

#[test]
fn hidden_states_and_prompt_logprobs_stay_near_float32_on_the_cpu() {
    hidden_states_and_prompt_logprobs_stay_near_float32(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn hidden_states_and_prompt_logprobs_stay_near_float32_on_the_gpu() {
    hidden_states_and_prompt_logprobs_stay_near_float32(DeviceKind::Cuda);
}

#[test]
fn every_architecture_and_rope_matches_transformers_on_1_to_4_ranks() {
    for model in tiny_models() {
        for ranks in 1..=4 {
            assert_exact(&model, &model, &format!("-n {ranks} {CHUNKED}"));
        }
        assert_exact(&model, &model, "-n 2 --comm thread");
    }
}

#[test]
fn smollm2_matches_transformers_on_1_to_9_ranks() {
    for ranks in 1..=9 {
        assert_exact(
            SMOLLM2,
            &support::fixtures().join("smollm2"),
            &format!("-n {ranks} --max-num-batched-tokens 128"),
        );
    }
}

/// The bounds leave room for 16-bit rounding, and are far below what a wrong rope, window or bias gives.
pub fn assert_near_on(command: &mut Command, model: &Path, cases: &[(Value, Value)], dtype: &str, copies: usize) {
    let difference = compare(command.args(["--dtype", dtype, "--model"]).arg(model), cases, copies);
    println!("{command:?}: {difference:?}");
    let (same, error) = if dtype == "f16" { (0.85, 0.008) } else { (0.6, 0.06) };
    assert!(difference.same > same && difference.root_mean_square < error, "{command:?}: {difference:?}");
}

fn assert_near(command: &mut Command, model: &Path, dtype: &str, copies: usize) {
    assert_near_on(command, model, &cases(model), dtype, copies);
}

pub fn generate_on(device: &str, options: &str) -> Command {
    let mut command = rankwise();
    command.args(["generate", "--gpu-memory-utilization", "0.05", "--device", device]).args(options.split_whitespace());
    command
}

fn half_precision_stays_near_float32(device: &str) {
    std::thread::scope(|scope| {
        for model in tiny_models() {
            scope.spawn(move || {
                assert_near(&mut generate_on(device, CHUNKED), &model, "bf16", 1);
                // More sequences than the GPU's few-token products take.
                assert_near(&mut generate_on(device, ""), &model, "f16", 5);
            });
        }
    });
}

#[test]
fn half_precision_stays_near_float32_on_the_cpu() {
    half_precision_stays_near_float32("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn half_precision_stays_near_float32_on_the_gpu() {
    half_precision_stays_near_float32("cuda");
}

#[test]
#[ignore = "needs a GPU"]
fn the_ampere_kernels_stay_near_float32() {
    let mut command = generate_on("cuda", CHUNKED);
    assert_near(command.env("RANKWISE_CUDA_TARGET", "compute_80"), &tiny("qwen3-yarn"), "bf16", 3);
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_on_gpus_stay_near_float32() {
    assert_near(&mut generate_on("cuda", "-n 3"), &tiny("llama-default"), "f16", 1);
    assert_near(&mut generate_on("cuda", "-n 2 --comm thread"), &tiny("qwen2-window"), "f16", 1);
}

/// NCCL takes two ranks on one GPU if they claim to be on different hosts.
#[test]
#[ignore = "needs a GPU"]
fn ranks_joined_by_nccl_stay_near_float32() {
    let logs = tempfile::tempdir().unwrap();
    let script = r#"NCCL_HOSTID=host$RANK NCCL_SOCKET_IFNAME=lo exec "$0" "$@" < "$REQUESTS" > "$REQUESTS.$RANK""#;
    let mut command = Command::new("sh");
    let outer = r#"cat > "$REQUESTS"; "$0" launch -n 2 --log-dir "$LOGS" -- sh -c "$SCRIPT" "$0" "$@" >&2 && cat "$REQUESTS.0""#;
    command.args(["-c", outer]).arg(support::binary()).args(generate_on("cuda", "").get_args());
    command.env("SCRIPT", script).env("LOGS", logs.path().join("logs")).env("REQUESTS", logs.path().join("requests"));
    assert_near(&mut command, &tiny("qwen3-default"), "f16", 1);
    assert!(std::fs::read_to_string(logs.path().join("logs/rank-1.log")).unwrap().contains("through NCCL"));
}
