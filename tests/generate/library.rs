//! `LlmInferenceRuntime`, as a program embeds it.

use std::num::NonZeroUsize;
use std::sync::mpsc;

use rankwise::Token;
use rankwise::runtime::{
    DeviceKind, Event, LlmInferenceRuntime, ParallelExecutionConfig, Prompt, Request, RequestError, RuntimeConfig,
    SamplingOptions,
};

use crate::harness::tiny;

/// Two thread ranks with one slot.
fn runtime() -> LlmInferenceRuntime {
    let config = RuntimeConfig {
        device: Some(DeviceKind::Cpu),
        max_num_seqs: NonZeroUsize::new(1),
        parallel: ParallelExecutionConfig::threads(2),
        ..RuntimeConfig::default()
    };
    LlmInferenceRuntime::load(tiny("qwen3-default").to_str().unwrap(), config).unwrap()
}

fn request(max_tokens: usize) -> Request {
    let sampling = SamplingOptions { temperature: Some(100.0), seed: Some(5), ..SamplingOptions::default() };
    Request { sampling, max_tokens: Some(max_tokens), ignore_eos: true, ..Request::new(Prompt::Tokens(vec![Token(3)])) }
}

#[test]
fn streamed_pieces_join_to_the_text_though_characters_span_tokens() {
    let runtime = runtime();
    let whole = runtime.handle_request(request(200)).unwrap();
    let pieces = runtime.submit(request(200)).unwrap().filter_map(|event| match event {
        Event::Token { text, .. } => Some(text),
        Event::Done(_) => None,
    });
    assert_eq!(pieces.collect::<String>(), whole.text);
    assert!(whole.text.chars().any(|character| !character.is_ascii() && character != char::REPLACEMENT_CHARACTER));
    runtime.shutdown().unwrap();
}

#[test]
fn cancelling_and_shutting_down_give_each_request_one_final_event() {
    let runtime = runtime();
    // Each token waits for the test, so that the first request is still running when the orders arrive.
    let (events, received) = mpsc::sync_channel(0);
    let ids = [0, 1, 2].map(|which| {
        let events = events.clone();
        runtime.submit_with(request(200), move |event| events.send((which, event)).unwrap()).unwrap()
    });
    assert!(matches!(received.recv().unwrap(), (0, Event::Token { .. })));
    runtime.cancel(ids[1]);
    runtime.cancel(ids[0]);
    drop(events);

    let mut ended = Vec::new();
    let mut note = |(which, event)| match event {
        Event::Done(outcome) => ended.push((which, matches!(outcome, Err(RequestError::Cancelled)))),
        Event::Token { .. } => assert_ne!(which, 1, "a request that was cancelled in the queue ran"),
    };
    received.iter().take_while(|(which, _)| *which != 2).for_each(&mut note);
    std::thread::scope(|scope| {
        scope.spawn(|| runtime.shutdown().unwrap());
        received.iter().for_each(&mut note);
    });
    assert_eq!(ended[..2], [(1, true), (0, true)]);
    assert!(matches!(ended[2..], [(2, _)]), "{ended:?}");
}
