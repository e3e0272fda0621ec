//! Ten thousand mixed requests on one runtime. It is a test binary of its own because it counts the process's heap.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread::sleep;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rankwise::Token;
use rankwise::runtime::*;

const ROUNDS: usize = 20;
const ROUND_REQUESTS: usize = 500;
/// The number of different valid requests.
const KINDS: u32 = 60;
/// Too few for the sequences that may run at once.
const PAGES: usize = 14;

struct CountingHeap(AtomicIsize);

// SAFETY: it only passes calls on to the system's allocator.
unsafe impl GlobalAlloc for CountingHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static HEAP: CountingHeap = CountingHeap(AtomicIsize::new(0));

fn load(config: RuntimeConfig) -> LlmInferenceRuntime {
    let config = RuntimeConfig { device: Some(DeviceKind::Cpu), threads: NonZeroUsize::new(1), ..config };
    LlmInferenceRuntime::load(support::fixtures().join("models/qwen3-default").to_str().unwrap(), config).unwrap()
}

/// Kinds share prefixes of up to three pages, and repeat themselves enough to be drafted.
fn request(kind: u32) -> Request {
    let prompt = (0..kind % 4 * 16).map(|place| 3 + place % 7 + kind % 3).chain([10 + kind, 3, 4]);
    let sampling = SamplingOptions {
        temperature: Some((kind % 2) as f32),
        seed: Some(kind.into()),
        frequency_penalty: kind.is_multiple_of(5).then_some(0.5),
        logit_bias: [3, 4].into_iter().filter(|_| kind.is_multiple_of(3)).map(|token| (Token(token), 50.0)).collect(),
        logprobs: kind.is_multiple_of(7).then_some(2),
        ..SamplingOptions::default()
    };
    let stop = vec!["e".into(); usize::from(kind.is_multiple_of(11))];
    let prompt = Prompt::Tokens(prompt.map(Token).collect());
    Request {
        sampling,
        stop,
        max_tokens: Some(if kind.is_multiple_of(9) { 40 } else { 1 + kind as usize % 5 }),
        ..Request::new(prompt)
    }
}

fn invalid(random: &mut StdRng) -> Request {
    match random.random_range(0..4) {
        0 => Request::new(Prompt::Tokens(vec![Token(1 << 20)])),
        1 => Request::new(Prompt::Tokens(vec![Token(3); 600])),
        2 => Request { adapter: Some("absent".into()), ..request(1) },
        _ => Request { sampling: SamplingOptions { top_p: Some(2.0), ..Default::default() }, ..request(1) },
    }
}

/// Returns how many requests were answered in full, cancelled and refused as too many.
fn run_round(runtime: &LlmInferenceRuntime, round: usize, expected: &[Vec<Token>], random: &mut StdRng) -> [usize; 3] {
    let (outcomes, received) = mpsc::channel();
    let (mut open, mut counts) = (std::collections::HashMap::new(), [0; 3]);
    let mut settle = |open: &mut std::collections::HashMap<usize, (u32, RequestId)>, (index, outcome)| {
        let (kind, _) = open.remove(&index).expect("a second answer");
        match outcome {
            Ok(Response { token_ids, .. }) => {
                assert_eq!(token_ids, expected[kind as usize], "request {index} of round {round}");
                counts[0] += 1;
            }
            Err(RequestError::Cancelled) => counts[1] += 1,
            Err(error) => panic!("{error}"),
        }
    };
    let session = |random: &mut StdRng| SessionId(format!("{round}-{}", random.random_range(0..30)));
    let mut overloads = 0;
    for index in 0..ROUND_REQUESTS {
        let kind = random.random_range(0..KINDS);
        let request = Request {
            session_id: random.random_bool(0.3).then(|| session(random)),
            cache_salt: random.random_bool(0.1).then(|| format!("{round}-{index}")),
            bypass_cache: random.random_bool(0.05),
            disable_speculation: random.random_bool(0.2),
            ..request(kind)
        };
        match random.random_range(0..20) {
            0 => assert!(runtime.submit(invalid(random)).is_err()),
            // A caller that goes away.
            1 => drop(runtime.submit(request).map(|mut stream| random.random_bool(0.2).then(|| stream.next()))),
            action => {
                let outcomes = outcomes.clone();
                let sink = move |event| {
                    if let Event::Done(outcome) = event {
                        outcomes.send((index, outcome)).unwrap();
                    }
                };
                match runtime.submit_with(request, sink) {
                    Ok(id) => _ = open.insert(index, (kind, id)),
                    Err(RequestError::Overloaded) => {
                        overloads += 1;
                        while open.len() > 4 {
                            settle(&mut open, received.recv().unwrap());
                        }
                    }
                    Err(error) => panic!("{error}"),
                }
                match (action, open.get(&index.saturating_sub(random.random_range(0..30)))) {
                    (2 | 3, Some(&(_, id))) => runtime.cancel(id),
                    (4, _) => _ = runtime.kill_session(&session(random)),
                    _ => {}
                }
            }
        }
    }
    drop(outcomes);
    received.into_iter().for_each(|outcome| settle(&mut open, outcome));
    assert!(open.is_empty(), "requests without an answer: {open:?}");
    counts[2] = overloads;
    counts
}

#[test]
fn every_request_is_answered_once_and_nothing_leaks() {
    let plain = load(RuntimeConfig {
        context_cache: ContextCacheConfig { enabled: false, ..ContextCacheConfig::default() },
        ..RuntimeConfig::default()
    });
    let expected: Vec<_> = (0..KINDS).map(|kind| plain.handle_request(request(kind)).unwrap().token_ids).collect();
    drop(plain);

    let runtime = load(RuntimeConfig {
        max_num_seqs: NonZeroUsize::new(8),
        max_model_len: NonZeroUsize::new(96),
        kv_cache_tokens: NonZeroUsize::new(PAGES * 16),
        max_num_batched_tokens: NonZeroUsize::new(24),
        max_queued_requests: NonZeroUsize::new(16),
        drafting: Some(SpecDecodeDraftingConfig {
            adaptive: false,
            ..SpecDecodeDraftingConfig::new(DraftSource::Ngram)
        }),
        context_cache: ContextCacheConfig { max_sessions: 20, ..ContextCacheConfig::default() },
        ..RuntimeConfig::default()
    });
    let (mut random, mut totals, mut heaps) = (StdRng::seed_from_u64(6), [0; 3], Vec::with_capacity(ROUNDS));
    for round in 0..ROUNDS {
        let counts = run_round(&runtime, round, &expected, &mut random);
        totals = std::array::from_fn(|index| totals[index] + counts[index]);
        heaps.push(HEAP.0.load(Relaxed));
    }
    assert!(totals[0] > 5000 && totals[1] > 100 && totals[2] > 0, "{totals:?}");
    // One leaked word for each request would add 64,000 bytes.
    let [early, late] = [&heaps[2..6], &heaps[ROUNDS - 4..]].map(|heaps| *heaps.iter().max().unwrap());
    assert!(late - early < 48_000, "the heap grows: {heaps:?}");

    // The last callers who went away are not waited for.
    let snapshots = std::iter::repeat_with(|| runtime.metrics()).inspect(|_| sleep(Duration::from_millis(5)));
    let idle = snapshots.take(10_000).find(|now| now.requests.running + now.requests.waiting == 0);
    let Metrics { context_cache: cache, requests, generation, speculation, .. } = idle.unwrap();
    assert_eq!((cache.used_pages, cache.free_pages + cache.cached_pages), (0, PAGES as u64));
    let exercised = [cache.hit_tokens, cache.evicted_pages, generation.preemptions, speculation.iterations];
    assert!(!exercised.contains(&0) && requests.sessions <= 20, "{exercised:?}, {requests:?}");
    runtime.shutdown().unwrap();
}
