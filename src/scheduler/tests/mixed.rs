//! Every feature at once, at random.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::device::{Rule, STOP, WIDTH, alone};
use super::*;
use crate::Adapter;

const MAX_LEN: usize = 48;
const REQUESTS: usize = 14;

fn random_leader(random: &mut StdRng) -> Leader {
    let max_seqs = random.random_range(1..6);
    let max_step_tokens = random.random_range(max_seqs..40);
    let max_picks = random.random_range(max_seqs..=max_step_tokens);
    let limits = Limits { max_seqs, max_step_tokens, max_picks, max_len: MAX_LEN };
    let pages = random.random_range(MAX_LEN / PAGE_TOKENS..36);
    let cached_pages = *[0, 5, pages, pages].choose(random).unwrap();
    let capacity = Capacity { pages, page_tokens: PAGE_TOKENS, cached_pages };
    let (stages, steps_in_flight) = *[(1, 1), (1, 2), (1, 3), (2, 2), (3, 3)].choose(random).unwrap();
    let source = [None, Some(DraftSource::Ngram), Some(DraftSource::Model("draft".into()))].choose(random).cloned();
    let drafting = source.flatten().map(|source| SpecDecodeDraftingConfig {
        source,
        drafting_top_k: random.random_range(1..4),
        drafting_step: random.random_range(1..7),
        verify_size: random.random_range(2..12),
        adaptive: random.random(),
    });
    let mut leader = Leader::new(Terms { limits, capacity, stages, steps_in_flight }, drafting);
    leader.draft.errors = random.random_range(0..4);
    leader
}

/// Draws from few values, so that sequences often differ in one thing only.
fn random_sequence(seed: u64, id: usize) -> Sequence {
    let random = &mut StdRng::seed_from_u64(seed << 8 | id as u64);
    let len = random.random_range(1..MAX_LEN - 8);
    let mut sequence = sequence(id as u64, random.random_range(1..3), len, random.random_range(1..=MAX_LEN - len));
    let mut sometimes = || random.random_bool(0.2);
    let Sequence { params, reuse, .. } = &mut sequence;
    params.seed = sometimes().into();
    params.frequency_penalty = sometimes().into();
    reuse.bypass = sometimes();
    reuse.salt = sometimes().then(String::new);
    reuse.session = sometimes().then(|| SessionId("chat".into()));
    reuse.pinned = if sometimes() { len } else { 0 };
    sequence.scores_prompt = sometimes();
    sequence.params.logprobs = (sequence.scores_prompt || sometimes()).then_some(1);
    sequence.observed = if sometimes() { vec![0, 2] } else { vec![] };
    sequence.adapter = sometimes().then_some(Adapter(0));
    sequence.stop_tokens = if sometimes() { vec![] } else { vec![STOP] };
    sequence.speculates = !sometimes();
    sequence.constraint = sometimes().then(|| Box::new(Rule::default()) as _);
    for places in [5..11, 11..14] {
        if places.end <= len && sometimes() {
            let picture = u8::from(sometimes());
            let values = (0..places.len() * WIDTH).map(|index| index as f32 + f32::from(picture)).collect();
            sequence.media.push(Media { places, values, key: [picture; 32] });
        }
    }
    if sometimes() {
        sequence.positions = (0..len as u32).map(|place| if place < 7 { place } else { place + 3 }).collect();
    }
    sequence
}

#[test]
fn answers_and_reports_are_those_of_each_sequence_alone() {
    let (mut totals, mut moves) = (Metrics::default(), 0);
    for seed in 0..400 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut leader = random_leader(random);
        let (mut added, mut ended, mut cancelled) = (0, [false; REQUESTS], [false; REQUESTS]);
        let mut answers: [Vec<Progress>; REQUESTS] = Default::default();
        while added < REQUESTS || !leader.scheduler.is_idle() {
            assert!(leader.steps.len() < 5000, "seed {seed} makes no progress");
            if added < REQUESTS && random.random_bool(0.5) {
                leader.scheduler.add(random_sequence(seed, added));
                added += 1;
                continue;
            } else if added > 0 && random.random_bool(0.02) {
                let id = random.random_range(0..added);
                leader.scheduler.remove(RequestId(id as u64));
                (cancelled[id], ended[id]) = (!ended[id] || cancelled[id], true);
            } else if random.random_bool(0.02) {
                leader.scheduler.end_session(&SessionId("chat".into()));
            }
            for progress in leader.turn() {
                let id = progress.id.0 as usize;
                assert!(!std::mem::replace(&mut ended[id], progress.finish.is_some()), "a token after the end");
                answers[id].push(progress);
            }
        }

        assert_eq!(ended, [true; REQUESTS], "seed {seed}");
        for (id, answer) in answers.iter().enumerate() {
            let (whole, expected) = alone(random_sequence(seed, id));
            let len = if cancelled[id] { answer.len() } else { whole.len() };
            assert!(answer.iter().map(|progress| &progress.sampled).eq(&whole[..len]), "seed {seed}, request {id}");
            assert!(answer.iter().enumerate().all(|(index, progress)| progress.prefilled.is_some() == (index == 0)));
            if let Some(prefilled) = answer.first().and_then(|progress| progress.prefilled.as_deref()) {
                assert_eq!(*prefilled, Prefilled { cached_tokens: prefilled.cached_tokens, ..expected }, "seed {seed}");
            }
        }
        let metrics = leader.scheduler.metrics();
        let drafts = answers.iter().filter_map(|answer| answer.last()).map(|last| last.speculation.accepted_tokens);
        assert_eq!(metrics.speculation.accepted_tokens, drafts.sum::<u64>());
        assert_eq!(metrics.generation.tokens as usize, answers.iter().map(Vec::len).sum::<usize>());
        totals += metrics;
        moves += leader.target.moves;
    }
    let Metrics { generation, context_cache, speculation, .. } = totals;
    let rejected = speculation.drafted_tokens - speculation.accepted_tokens;
    let counts =
        [generation.preemptions, context_cache.hit_tokens, context_cache.evicted_pages, rejected, moves as u64];
    assert!(counts.iter().all(|&count| count > 200), "something was hardly exercised: {counts:?}");
}
