//! The context cache and preemption change what is computed, and never an answer.

use std::num::NonZeroUsize;
use std::path::Path;

use rankwise::Token;
use rankwise::runtime::{
    DeviceKind, LlmInferenceRuntime, ParallelExecutionConfig, Prompt, Request, Response, RuntimeConfig,
    SamplingOptions, SessionId,
};

use crate::support::{fixtures, tiny};

/// A CPU runtime's options for a tensor, pipeline and data plan, with small steps.
pub fn config(sizes: [usize; 3]) -> RuntimeConfig {
    RuntimeConfig {
        device: Some(DeviceKind::Cpu),
        threads: NonZeroUsize::new(1),
        max_num_seqs: NonZeroUsize::new(6),
        max_num_batched_tokens: NonZeroUsize::new(40),
        parallel: ParallelExecutionConfig::default().with_sizes(sizes),
        ..RuntimeConfig::default()
    }
}

/// The same with an adapter called `tuned`, for the tiny Llama.
pub fn with_adapter(config: RuntimeConfig) -> RuntimeConfig {
    let folder = fixtures().join("adapters/all").to_str().unwrap().into();
    RuntimeConfig { lora: [("tuned".into(), folder)].into(), ..config }
}

pub fn load(model: impl AsRef<Path>, config: RuntimeConfig) -> LlmInferenceRuntime {
    LlmInferenceRuntime::load(model.as_ref().to_str().unwrap(), config).unwrap()
}

/// Submits all requests before it waits for any.
pub fn together(runtime: &LlmInferenceRuntime, requests: &[Request]) -> Vec<Response> {
    let streams: Vec<_> = requests.iter().map(|request| runtime.submit(request.clone()).unwrap()).collect();
    streams.into_iter().map(|stream| stream.wait().unwrap()).collect()
}

#[track_caller]
pub fn assert_same(found: &[Response], expected: &[Response], case: &str) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!(found.token_ids, expected.token_ids, "{case}, request {index}");
        assert_eq!(found.logprobs, expected.logprobs, "{case}, request {index}");
        assert_eq!((&found.text, found.finish_reason), (&expected.text, expected.finish_reason));
        assert_eq!(found.prompt_logprobs, expected.prompt_logprobs, "{case}, request {index}");
        assert!(found.hidden_states == expected.hidden_states, "{case}, request {index}");
    }
}

fn text(len: u32) -> Vec<Token> {
    (0..len).map(|place| Token(3 + place * 37 % 250)).collect()
}

fn request(prompt: Vec<Token>, seed: u64) -> Request {
    let sampling =
        SamplingOptions { temperature: Some(0.9), seed: Some(seed), logprobs: Some(2), ..Default::default() };
    Request { sampling, max_tokens: Some(40), ignore_eos: true, ..Request::new(Prompt::Tokens(prompt)) }
}

#[test]
fn answers_are_the_same_alone_in_a_crowd_and_on_a_hit() {
    let requests: Vec<_> = (0..8)
        .map(|index| Request {
            adapter: (index % 2 == 1).then(|| "tuned".into()),
            prompt_logprobs: index == 6,
            hidden_states: if index == 7 { vec![0, 1, 2] } else { vec![] },
            ..request(text(70 + 9 * (index / 2)), index.into())
        })
        .collect();
    for sizes in [[1, 1, 1], [2, 1, 1], [1, 2, 1]] {
        let runtime = load(tiny("llama-default"), with_adapter(config(sizes)));
        let bypassing = requests.iter().map(|request| Request { bypass_cache: true, ..request.clone() });
        let alone: Vec<_> = bypassing.map(|request| runtime.handle_request(request).unwrap()).collect();
        assert_eq!(runtime.metrics().context_cache.cached_pages, 0);

        let crowd = together(&runtime, &requests);
        assert_same(&crowd, &alone, &format!("a crowd on {sizes:?}"));
        let cached = |responses: &[Response]| responses.iter().map(|it| it.cached_tokens).collect::<Vec<_>>();
        assert_eq!(cached(&crowd), [0, 0, 64, 64, 64, 64, 0, 0], "each adapter's prefix is computed once");
        let again = together(&runtime, &requests);
        assert_same(&again, &alone, &format!("hits on {sizes:?}"));
        assert_eq!(cached(&again), [64, 64, 64, 64, 80, 80, 0, 0]);
        assert_eq!(runtime.metrics().context_cache.used_pages, 0);
    }
}

#[test]
fn answers_are_the_same_after_preemption() {
    let requests: Vec<_> =
        (0..8).map(|index| Request { max_tokens: Some(90), ..request(text(5 + index), index.into()) }).collect();
    for (sizes, enabled) in [([1, 1, 1], true), ([1, 1, 1], false), ([1, 2, 1], true)] {
        let expected = together(&load(tiny("llama-default"), config(sizes)), &requests);
        let mut config = RuntimeConfig { kv_cache_tokens: NonZeroUsize::new(192), ..config(sizes) };
        config.context_cache.enabled = enabled;
        let runtime = load(tiny("llama-default"), config);
        assert_same(&together(&runtime, &requests), &expected, &format!("{sizes:?}, cache {enabled}"));
        assert!(runtime.metrics().generation.preemptions > 0);
    }
}

#[test]
fn sessions_and_pins_keep_their_pages_in_a_full_cache() {
    let mut config = config([1, 1, 1]);
    config.context_cache.max_tokens = Some(160);
    let runtime = load(tiny("llama-default"), config);
    let salted = |salt: &str, prompt| Request { cache_salt: Some(salt.into()), ..request(prompt, 0) };
    let cached = |request| runtime.handle_request(request).unwrap().cached_tokens;
    let session = SessionId("chat".into());

    runtime.gen_and_save_system_prompt_kv_cache(&Prompt::Tokens(text(40)), None).unwrap();
    let first = runtime.handle_request(Request { session_id: Some(session.clone()), ..salted("chat", text(30)) });
    let history = [text(30), first.unwrap().token_ids].concat();
    assert_eq!(cached(salted("flood", text(200))), 0);
    assert_eq!(cached(salted("chat", history.clone())), 64, "the answer's pages are kept too");

    assert!(runtime.kill_session(&session));
    assert_eq!(cached(salted("another flood", text(200))), 0);
    assert_eq!(cached(salted("chat", history)), 0);
    assert_eq!(cached(request(text(60), 0)), 32);
}
