//! Drafts change the steps taken, and never an answer.

use std::path::Path;

use rankwise::Token;
use rankwise::runtime::{
    DraftSource, Prompt, Request, Response, RuntimeConfig, SamplingOptions, SpecDecodeDraftingConfig,
};
use rankwise::text::{Chat, Grammar};
use serde_json::json;

use crate::cache::{assert_same, config, load, together, with_adapter};
use crate::harness::SMOLLM2;
use crate::support::{copy_of, patch, tiny};

fn model(name: impl AsRef<Path>) -> DraftSource {
    DraftSource::Model(name.as_ref().to_str().unwrap().into())
}

/// Drafts of the full length, so that what is tested does not depend on timing.
fn drafting(config: RuntimeConfig, source: &DraftSource, drafting_top_k: usize) -> RuntimeConfig {
    let defaults = SpecDecodeDraftingConfig::new(source.clone());
    let drafting = SpecDecodeDraftingConfig { drafting_top_k, drafting_step: 4, adaptive: false, ..defaults };
    RuntimeConfig { drafting: Some(drafting), ..config }
}

/// Greedy, sampled, and sampled with penalties.
fn samplings(prompt: Prompt, max_tokens: usize) -> Vec<Request> {
    let greedy = SamplingOptions { temperature: Some(0.0), logprobs: Some(1), ..SamplingOptions::default() };
    let sampled = SamplingOptions { temperature: Some(0.7), top_k: Some(4), seed: Some(3), ..greedy.clone() };
    let penalized = SamplingOptions { repetition_penalty: Some(1.1), frequency_penalty: Some(0.1), ..sampled.clone() };
    let request = |sampling| Request { sampling, max_tokens: Some(max_tokens), ..Request::new(prompt.clone()) };
    [greedy, sampled, penalized].map(request).into()
}

/// Those three, and each again under a JSON schema and the `adapter`.
fn crowd(prompt: Prompt, max_tokens: usize, adapter: &str) -> Vec<Request> {
    let schema = json!({"type": "array", "items": {"enum": ["red", "green", 7]}, "minItems": 4, "maxItems": 6});
    let plain = samplings(prompt, max_tokens);
    let (grammar, adapter) = (Some(Grammar::JsonSchema(schema)), Some(adapter.to_string()));
    let bound = plain.iter().map(|it| Request { grammar: grammar.clone(), adapter: adapter.clone(), ..it.clone() });
    plain.iter().cloned().chain(bound).collect()
}

fn tiny_prompt() -> Prompt {
    Prompt::Tokens((0..45).map(|place| Token(3 + place % 11 * 17)).collect())
}

fn check_strategies(target: &Path, draft: DraftSource, config: RuntimeConfig, requests: &[Request]) {
    let plain = together(&load(target, config.clone()), requests);
    for (source, top_k) in [(&DraftSource::Ngram, 1), (&DraftSource::Ngram, 3), (&draft, 1), (&draft, 3)] {
        let case = format!("{source:?} with top-k {top_k} on {:?}", config.parallel);
        let runtime = load(target, drafting(config.clone(), source, top_k));
        let strategy = if matches!(source, DraftSource::Ngram) { ("ngram", false) } else { ("draft-model", true) };
        assert_eq!((runtime.speculative_decoding_strategy_name(), runtime.has_draft_model()), strategy);
        let responses = together(&runtime, requests);
        assert_same(&responses, &plain, &case);
        assert!(responses.iter().any(|response| response.cached_tokens > 0), "{case}");
        let counts = runtime.metrics().speculation;
        assert!(0 < counts.accepted_tokens && counts.accepted_tokens < counts.drafted_tokens, "{case}: {counts:?}");
    }
}

#[test]
fn every_strategy_gives_the_tokens_of_plain_decoding() {
    let draft = copy_of("llama-default");
    patch(draft.path().join("config.json"), json!({"rope_theta": 30000.0}));
    for sizes in [[1, 1, 1], [2, 1, 1], [1, 2, 1]] {
        let requests = crowd(tiny_prompt(), 40, "tuned");
        check_strategies(&tiny("llama-default"), model(&draft), with_adapter(config(sizes)), &requests);
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_accepted_unless_a_request_opts_out() {
    let folder = tiny("qwen3-default");
    let runtime = load(&folder, drafting(config([1, 1, 1]), &model(&folder), 1));
    let mut requests = samplings(tiny_prompt(), 60);
    requests.push(Request { disable_speculation: true, ..requests[1].clone() });
    let responses = together(&runtime, &requests);
    for Response { speculation, token_ids, .. } in &responses[..3] {
        assert_eq!(speculation.accepted_tokens, speculation.drafted_tokens);
        assert!(speculation.accepted_tokens as usize > token_ids.len() / 2, "{speculation:?}");
    }
    assert_eq!(responses[3].speculation, Default::default());
    assert_same(&responses[3..], &responses[1..2], "opting out");
}

#[test]
#[ignore = "downloads SmolLM2-360M, and loads it fifteen times"]
fn smollm2_gives_the_tokens_of_plain_decoding() {
    let adapter = tempfile::TempDir::new().unwrap();
    write_adapter(adapter.path());
    let question = "Repeat this list twice, as JSON: red, green, red, green, red, green.";
    let requests = crowd(Prompt::Chat(Chat::from_prompt(None, question)), 24, "tuned");
    for sizes in [[1, 1, 1], [2, 1, 1], [1, 2, 1]] {
        let lora = [("tuned".into(), adapter.path().to_str().unwrap().into())].into();
        let target = Path::new("HuggingFaceTB/SmolLM2-360M-Instruct");
        check_strategies(target, model(SMOLLM2), RuntimeConfig { lora, ..config(sizes) }, &requests);
    }
}

/// An adapter of rank 2 for the queries of SmolLM2-360M's first layer.
fn write_adapter(folder: &Path) {
    let settings =
        json!({"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"], "layers_to_transform": [0]});
    patch(folder.join("adapter_config.json"), settings);
    let values: Vec<f32> = (0..2 * 960).map(|index| (index as f32).sin() / 10.0).collect();
    let tensors = [("A", [2, 960]), ("B", [960, 2])].map(|(part, shape)| {
        let view =
            safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape.into(), bytemuck::cast_slice(&values));
        (format!("base_model.model.model.layers.0.self_attn.q_proj.lora_{part}.weight"), view.unwrap())
    });
    safetensors::serialize_to_file(tensors, None, &folder.join("adapter_model.safetensors")).unwrap();
}
