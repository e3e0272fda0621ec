//! LoRA adapters against PEFT in float32, whose results `scripts/make_adapter_fixtures.py` saved.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{generate, run};
use crate::reference::{CHUNKED, EXACT, assert_near_on, assert_prompt_matches, assert_same_tokens, cases, generate_on};
use crate::support::{self, tiny};

const BASE: &str = "llama-default";
const NAMES: [&str; 3] = ["all", "patterns", "rslora"];

fn adapter(name: &str) -> PathBuf {
    support::fixtures().join("adapters").join(name)
}

fn with_adapters(mut command: Command) -> Command {
    command.args(NAMES.map(|name| format!("--lora={name}={}", adapter(name).display())));
    command
}

/// The requests of each adapter and of the base model, taking turns so that they share steps.
fn mixed_cases() -> Vec<(Value, Value)> {
    let mut all = Vec::from_iter(cases(&tiny(BASE)).into_iter().enumerate());
    for name in NAMES {
        let mut own = cases(&adapter(name));
        own.iter_mut().for_each(|(request, _)| request["model"] = json!(name));
        all.extend(own.into_iter().enumerate());
    }
    all.sort_by_key(|&(turn, _)| turn);
    all.into_iter().map(|(_, case)| case).collect()
}

#[test]
fn different_adapters_and_none_match_peft_in_one_batch_on_1_to_3_ranks() {
    for plan in ["-n 1", "-n 2", "-n 3", "-n 2 --pp 2"] {
        let mut command = with_adapters(generate(tiny(BASE), &format!("{plan} {CHUNKED}")));
        assert_same_tokens(&mut command, &mixed_cases(), EXACT);
    }
}

#[test]
fn hidden_states_and_prompt_logprobs_under_an_adapter_match_peft() {
    for (name, tensor, stages) in [("all", 1, 1), ("all", 3, 2), ("patterns", 2, 1), ("rslora", 1, 2)] {
        assert_prompt_matches(&tiny(BASE), &adapter(name), true, tensor, stages);
    }
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_by_name() {
    let refused = run(with_adapters(generate(tiny("qwen3-default"), "-n 2")).arg("Hello"), "");
    assert_eq!((refused.status, &*refused.stdout), (1, ""));
    assert!(refused.stderr.contains("cannot load the adapter \"all\""), "{}", refused.stderr);
}

fn half_precision_stays_near_peft(device: &str) {
    for (plan, dtype) in [("-n 1", "bf16"), ("-n 2", "f16")] {
        assert_near_on(&mut with_adapters(generate_on(device, plan)), &tiny(BASE), &mixed_cases(), dtype, 1);
    }
}

#[test]
fn half_precision_stays_near_peft_on_the_cpu() {
    half_precision_stays_near_peft("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn half_precision_stays_near_peft_on_the_gpu() {
    half_precision_stays_near_peft("cuda");
}
