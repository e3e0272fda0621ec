//! Answers about pictures against transformers in float32, whose results `scripts/make_vision_fixtures.py` saved.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use rankwise::DType;
use rankwise::runtime::{Prompt, Request, RequestFile, RuntimeConfig, VisualPrunerConfig};
use serde_json::{Value, json};

use crate::cache::{config, load};
use crate::harness::{answer, generate, parse_lines, run};
use crate::reference::{CHUNKED, EXACT, assert_near_on, assert_same_tokens, cases, generate_on};
use crate::support::{self, tiny};

fn fixture(path: &str) -> PathBuf {
    support::fixtures().join("vision").join(path)
}

fn data_url(bytes: &[u8]) -> Value {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(bytes)).into()
}

/// A wide picture, a tall one, a tiny one and two together, with each picture in place of its name.
fn shown(name: &str) -> Vec<(Value, Value)> {
    let mut cases = cases(&fixture(name));
    let parts = cases.iter_mut().flat_map(|(request, _)| request["messages"][0]["content"].as_array_mut().unwrap());
    for url in parts.filter_map(|part| part.pointer_mut("/image_url/url")) {
        *url = data_url(&std::fs::read(fixture("pictures").join(url.as_str().unwrap())).unwrap());
    }
    cases
}

/// Each request twice, so that the caches serve the second.
fn shown_twice(name: &str) -> Vec<(Value, Value)> {
    [shown(name), shown(name)].concat()
}

#[test]
fn token_counts_and_answers_match_transformers_on_1_and_3_ranks() {
    for plan in ["-n 1 --max-num-seqs 2", "-n 3", "-n 3 --pp 3"] {
        let mut command = generate(fixture("model"), &format!("{plan} {CHUNKED}"));
        assert_same_tokens(&mut command, &shown_twice("model"), EXACT);
    }
}

#[test]
fn pruned_answers_match_a_plain_reference_on_1_and_3_ranks() {
    for plan in ["-n 1 --max-num-seqs 2", "-n 3"] {
        let mut command = generate(fixture("model"), &format!("{plan} --prune-visual 0.5 {CHUNKED}"));
        assert_same_tokens(&mut command, &shown_twice("pruned"), EXACT);
    }
}

#[test]
fn a_new_pruner_applies_to_later_requests() {
    let runtime = load(fixture("model"), RuntimeConfig { dtype: Some(DType::F32), ..config([1; 3]) });
    for (ratio, name) in [(0.5, "pruned"), (0.0, "model"), (0.5, "pruned")] {
        runtime.set_visual_pruner_config(VisualPrunerConfig { ratio }).unwrap();
        let (request, expected) = shown(name).remove(0);
        let defaults = Request::new(Prompt::Tokens(Vec::new()));
        let line = RequestFile::new(request.to_string().as_bytes(), defaults).next().unwrap().unwrap();
        let response = runtime.handle_request(line.request.unwrap()).unwrap();
        assert_eq!(json!(response.token_ids), expected["token_ids"], "{name}");
    }
    assert!(runtime.set_visual_pruner_config(VisualPrunerConfig { ratio: 1.0 }).is_err());
}

#[test]
fn an_adapter_on_the_text_model_matches_peft() {
    let mut cases = shown("adapter");
    cases.iter_mut().for_each(|(request, _)| request["model"] = json!("mine"));
    let mut command = generate(fixture("model"), "-n 2 --max-num-seqs 2");
    command.arg(format!("--lora=mine={}", fixture("adapter").display()));
    assert_same_tokens(&mut command, &[shown("model"), cases].concat(), EXACT);
}

#[test]
fn the_command_line_takes_image_files() {
    let (request, expected) = shown("model").remove(3);
    let mut command = generate(fixture("model"), "--dtype f32 --json --temperature 0 --ignore-eos --max-tokens 12");
    for name in ["tall.webp", "wide.png"] {
        command.arg("--image").arg(fixture("pictures").join(name));
    }
    let result =
        run(command.arg(request["messages"][0]["content"][2]["text"].as_str().unwrap()), "").results().remove(0);
    assert_eq!([&result["prompt_tokens"], &result["token_ids"]], [&expected["prompt_tokens"], &expected["token_ids"]]);
}

#[test]
fn a_bad_image_fails_only_its_own_request() {
    let (good, expected) = shown("model").remove(0);
    let changed = |pointer, value| {
        let mut request = good.clone();
        *request.pointer_mut(pointer).unwrap() = value;
        request
    };
    let image = &good["messages"][0]["content"][0];
    let cut_short = data_url(&std::fs::read(fixture("pictures/wide.png")).unwrap()[..500]);
    let requests = [
        changed("/messages/0/content/0/image_url/url", cut_short),
        changed("/messages/0/content/1/text", json!("Is this an <image>?")),
        changed("/messages/0/content", json!(vec![image; 33])),
        changed("/messages/0/content", json!(vec![image; 8])),
        good.clone(),
    ];
    let results = parse_lines(&answer(&mut generate(fixture("model"), "-n 2 --dtype f32"), &requests).stdout);
    for (result, words) in results.iter().zip(["image 1 cannot be decoded", "2 <image> mark", "at most 32", "1024"]) {
        assert!(result["error"].to_string().contains(words), "{result}");
    }
    assert_eq!(results[4]["token_ids"], expected["token_ids"]);

    let refused = answer(&mut generate(tiny("llama-default"), ""), &[good]);
    assert!(refused.status == 3 && refused.stdout.contains("only text"), "{}", refused.stdout);
}

fn half_precision_stays_near_float32(device: &str) {
    for (plan, dtype) in [("-n 1", "bf16"), ("-n 3", "f16")] {
        assert_near_on(&mut generate_on(device, plan), &fixture("model"), &shown("model"), dtype, 1);
    }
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

/// The reference resized with Pillow, whose pixels differ a little from those of torchvision and ours.
#[test]
#[ignore = "takes minutes"]
fn smolvlm_matches_transformers_on_1_and_3_ranks() {
    for plan in ["-n 1", "-n 3"] {
        assert_same_tokens(&mut generate("HuggingFaceTB/SmolVLM-256M-Instruct", plan), &shown("smolvlm"), 0.2);
    }
}
