//! `LlmInferenceRuntime`, as a program embeds it.

use std::num::NonZeroUsize;
use std::sync::mpsc;

use rankwise::Token;
use rankwise::runtime::{
    ContextCacheConfig, DeviceKind, Event, LlmInferenceRuntime, ParallelExecutionConfig, Prompt, Request, RequestError,
    RuntimeConfig, SamplingOptions, SessionId,
};
use rankwise::text::Chat;

use crate::support::tiny;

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

fn load(model: std::path::PathBuf, config: RuntimeConfig) -> LlmInferenceRuntime {
    LlmInferenceRuntime::load(model.to_str().unwrap(), RuntimeConfig { device: Some(DeviceKind::Cpu), ..config })
        .unwrap()
}

#[test]
fn a_full_queue_refuses_and_killing_a_session_cancels_what_it_has_running_or_queued() {
    let one = NonZeroUsize::new(1);
    let config = RuntimeConfig { max_num_seqs: one, max_queued_requests: NonZeroUsize::new(2), ..Default::default() };
    let runtime = load(tiny("qwen3-default"), config);
    let (events, received) = mpsc::sync_channel(0);
    let submit = |which, session: &str| {
        let (events, session_id) = (events.clone(), Some(SessionId(session.into())));
        runtime.submit_with(Request { session_id, ..request(20) }, move |event| events.send((which, event)).unwrap())
    };
    submit(0, "a").unwrap();
    received.recv().unwrap();
    // Before it waits with the next token, the leader may at any moment take one request that it has no slot for.
    let queued = [(1, "a"), (2, "b"), (3, "a"), (3, "a")].map(|(which, session)| submit(which, session));
    let refused = queued[2..].iter().filter(|it| matches!(it, Err(RequestError::Overloaded))).count();
    assert!(matches!(queued, [Ok(_), Ok(_), ..]) && refused > 0, "{queued:?}");
    assert_eq!(["a", "a", "c"].map(|name| runtime.kill_session(&SessionId(name.into()))), [true, false, false]);
    drop(events);

    let ended = received.iter().filter_map(|(which, event)| match event {
        Event::Done(outcome) => Some((which, outcome.is_ok())),
        Event::Token { .. } => None,
    });
    let mut ended: Vec<_> = ended.collect();
    ended.sort();
    assert_eq!(ended, [(0, false), (1, false), (2, true), (3, false)][..queued.len() + 1 - refused]);
}

#[test]
fn the_embedding_table_is_whole_and_its_rows_are_the_first_hidden_states() {
    let (runtime, prompt) = (runtime(), [330, 0, 170]);
    let (table, hidden) = (runtime.embedding_table().unwrap(), runtime.model_config().hidden);
    assert_eq!(table.len(), 331 * hidden);
    let request = Request { hidden_states: vec![0], prompt: Prompt::Tokens(prompt.map(Token).into()), ..request(1) };
    let states = runtime.handle_request(request).unwrap().hidden_states.unwrap();
    assert_eq!((states.prefill_length, states.input_ids), (3, prompt.map(Token).into()));
    assert_eq!(states.layers[&0], prompt.map(|token| &table[token as usize * hidden..][..hidden]).concat());
}

#[test]
fn a_pinned_system_prompt_is_on_every_replica_and_outlasts_other_prompts() {
    let config = RuntimeConfig {
        parallel: ParallelExecutionConfig::default().with_sizes([1, 1, 2]),
        context_cache: ContextCacheConfig { max_tokens: Some(160), ..Default::default() },
        ..Default::default()
    };
    let runtime = load(tiny("qwen3-default"), config);
    let chat = |question| Prompt::Chat(Chat::from_prompt(Some(&"Be brief. ".repeat(8)), question));
    let ids = |question| runtime.prompt_token_ids(&Request::new(chat(question))).unwrap();
    let common = ids("One?").iter().zip(ids("Two?")).take_while(|(a, b)| *a == b).count();
    runtime.gen_and_save_system_prompt_kv_cache(&chat("One?"), None).unwrap();
    assert_eq!(runtime.metrics().prefill.prompts, 2);

    let others = (3..11).map(|token| Request { prompt: Prompt::Tokens(vec![Token(token); 100]), ..request(1) });
    let streams: Vec<_> = others.map(|request| runtime.submit(request).unwrap()).collect();
    streams.into_iter().for_each(|stream| drop(stream.wait().unwrap()));
    assert!(runtime.metrics().context_cache.evicted_pages > 0);
    let response = runtime.handle_request(Request { prompt: chat("Two?"), ..request(1) }).unwrap();
    assert!(common > 32 && response.cached_tokens == common / 16 * 16, "{} of {common}", response.cached_tokens);
}
