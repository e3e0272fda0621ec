//! The tests that every sampler must pass.

pub mod reference;
mod trials;

use std::ops::Range;

use rand::prelude::*;

pub use self::trials::*;
use super::{Mask, Pick, Picking, Sampled, SamplingParams, SequenceSampling, derive_seed};
use crate::comm::HostComm;
use crate::{Slot, Token};

/// The most picks in one call, which may be more than the slots.
pub const MAX_PICKS: usize = 128;

/// One rank's sampler.
pub trait Subject {
    fn new(comm: HostComm, vocab: Range<usize>, max_seqs: usize) -> Self;
    fn admit(&mut self, slot: Slot, sequence: &SequenceSampling);
    fn accept(&mut self, slot: Slot, tokens: &[Token]);
    fn pick(&mut self, picks: &[Pick], masks: &[Mask], logits: &[f32]) -> Vec<Sampled>;
}

/// Makes the suite's tests for one [`Subject`], each with the given attributes.
macro_rules! conformance_tests {
    ($subject:ty $(, #[$attribute:meta])*) => {
        conformance_tests!(@each $subject, { $(#[$attribute])* },
            mixed_batches_match_a_sort,
            shards_agree_to_the_bit,
            masks_trials_and_scores_match_a_sort,
            frequencies_follow_the_exact_distribution,
            a_row_with_too_many_contenders_fails_alone
        );
    };
    (@each $subject:ty, $attributes:tt, $($name:ident),*) => {
        $(conformance_tests!(@one $subject, $attributes, $name);)*
    };
    (@one $subject:ty, { $(#[$attribute:meta])* }, $name:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            $crate::sampling::conformance::$name::<$subject>();
        }
    };
}
pub(crate) use conformance_tests;

/// Acceptances, admissions, then one call on whole rows of logits.
#[derive(Default)]
pub struct Batch {
    accepted: Vec<(Slot, Vec<Token>)>,
    admitted: Vec<(Slot, SequenceSampling)>,
    picks: Vec<Pick>,
    masks: Vec<Mask>,
    logits: Vec<Vec<f32>>,
}

/// Runs `batches` on a thread for each shard between `bounds`, and returns the outcomes that all agree on.
pub fn run<S: Subject>(bounds: &[usize], batches: &[Batch]) -> Vec<Sampled> {
    let slots = batches.iter().flat_map(|batch| &batch.admitted).map(|it| it.0.index() + 1).max().unwrap();
    let rank = |comm, vocab: Range<usize>| {
        let mut sampler = S::new(comm, vocab.clone(), slots);
        let step = |batch: &Batch| {
            assert!(batch.picks.len() <= MAX_PICKS);
            batch.accepted.iter().for_each(|(slot, tokens)| sampler.accept(*slot, tokens));
            batch.admitted.iter().for_each(|(slot, sequence)| sampler.admit(*slot, sequence));
            let shards: Vec<_> = batch.logits.iter().map(|row| &row[vocab.clone()]).collect();
            sampler.pick(&batch.picks, &batch.masks, &shards.concat())
        };
        batches.iter().flat_map(step).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let comms = HostComm::threads(bounds.len() - 1).into_iter().zip(bounds.windows(2));
        let threads: Vec<_> = comms.map(|(comm, ends)| scope.spawn(move || rank(comm, ends[0]..ends[1]))).collect();
        let mut outcomes: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        outcomes.dedup();
        assert_eq!(outcomes.len(), 1, "the ranks disagree");
        outcomes.remove(0)
    })
}

fn one_of<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

fn next(slot: Slot, position: u32) -> Pick {
    Pick { slot, position, picking: Picking::Next }
}

fn sequence(params: SamplingParams) -> SequenceSampling {
    SequenceSampling { params, stop_tokens: Vec::new(), prompt_len: 0, history: Vec::new() }
}

/// Options whose cost grows with `breadth`, from 0 to 4, so that batches need each set of passes in turn.
fn random_sequence(rng: &mut StdRng, vocab: usize, breadth: usize, logprobs: bool) -> SequenceSampling {
    let small = (one_of(rng, &[1, 2, 7, 50, 64]), one_of(rng, &[1.0, 0.0, 0.37, 0.93]));
    let large = one_of(rng, &[65, 100, 1000, vocab as u32 + 64, 1 << 31]);
    let top_p = one_of(rng, &[0.01, 0.37, 0.93, 0.999]);
    let filters = [small, (0, 1.0), one_of(rng, &[(0, top_p), (large, 1.0)]), (large, top_p), (large, top_p)];
    let (top_k, top_p) = one_of(rng, &filters[..=breadth]);
    let (biased, stops, history) = (one_of(rng, &[0, 0, 3, 1024]), one_of(rng, &[1, 256]), one_of(rng, &[3, 20_000]));
    let mut tokens = |count: usize| -> Vec<_> {
        rand::seq::index::sample(rng, vocab, count.min(vocab)).iter().map(|id| Token(id as u32)).collect()
    };
    let (biased, stop_tokens) = (tokens(biased), tokens(stops));
    let mut params = SamplingParams {
        temperature: one_of(rng, &[0.0, 1e-40, 0.3, 0.7, 1.0, 1.0, 2.5, 1e30]),
        top_k,
        top_p,
        min_p: one_of(rng, &[0.0, 0.0, 0.0, 0.02, 0.4]),
        seed: rng.random(),
        logit_bias: biased.into_iter().map(|token| (token, one_of(rng, &[-100.0, -1.0, 0.5, 4.0]))).collect(),
        min_tokens: one_of(rng, &[0, 0, 3]),
        logprobs: one_of(rng, &[None, Some(0), Some(5), Some(50)]).filter(|_| logprobs),
        ..SamplingParams::default()
    };
    if rng.random() {
        params.repetition_penalty = one_of(rng, &[1.0, 0.5, 1.3]);
        params.presence_penalty = one_of(rng, &[0.0, -2.0, 0.75]);
        params.frequency_penalty = one_of(rng, &[0.0, -0.5, 2.0]);
    }
    params.validate(vocab, &stop_tokens).unwrap();
    let history: Vec<_> = (0..history.min(vocab)).map(|_| Token(rng.random_range(0..vocab as u32))).collect();
    let answered = one_of(rng, &[0, 1, history.len() / 2]);
    SequenceSampling { params, stop_tokens, prompt_len: (history.len() - answered) as u32, history }
}

fn random_logits(rng: &mut StdRng, vocab: usize) -> Vec<f32> {
    let spread = one_of(rng, &[0.01, 1.0, 3.0]);
    let mut row: Vec<f32> = (0..vocab).map(|_| spread * (-rng.random_range(1e-7..1f32).ln() - 3.0)).collect();
    let mut scatter = |row: &mut [f32], count, value| (0..count).for_each(|_| *row.choose_mut(rng).unwrap() = value);
    match row[0].to_bits() % 16 {
        0..3 => row.iter_mut().for_each(|logit| *logit = logit.round()),
        3 => row.fill(-2.5),
        4 => row.iter_mut().enumerate().for_each(|(id, logit)| *logit = id as f32 * spread / 100.0),
        5 => scatter(&mut row, vocab * 2, f32::NEG_INFINITY),
        6 => scatter(&mut row, 3, f32::INFINITY),
        7 => scatter(&mut row, 1, f32::NAN.copysign(spread - 2.0)),
        8 => {
            let allowed = row[0].to_bits() / 16 % 4;
            row.fill(f32::NEG_INFINITY);
            scatter(&mut row, allowed as usize, 1.0);
        }
        _ => {}
    }
    row
}

/// Seeded batches that mix all the options. Each of `rounds` refills the slots, then takes three steps on the same
/// logits, so that the penalties decide the later ones.
pub fn mixed_batches(vocab: usize, slots: u32, rounds: usize) -> Vec<Batch> {
    let rng = &mut StdRng::seed_from_u64(vocab as u64);
    let mut batches = Vec::new();
    for round in 0..rounds {
        let mut running: Vec<_> = (0..slots)
            .map(|slot| (Slot(slot), random_sequence(rng, vocab, round % 5, round % 2 == 1), random_logits(rng, vocab)))
            .collect();
        for step in 0..3 {
            let mut batch = Batch::default();
            running.shuffle(rng);
            for (slot, sequence, logits) in &running[step / 2..] {
                batch.admitted.extend((step == 0).then(|| (*slot, sequence.clone())));
                batch.picks.push(next(*slot, (sequence.history.len() + step) as u32));
                batch.logits.push(logits.clone());
            }
            batches.push(batch);
        }
    }
    batches
}

fn assert_matches(outcomes: &[Sampled], expected: &[Sampled]) {
    assert_eq!(outcomes.len(), expected.len());
    let is_close = |a: f32, b: f32| a == b || (a - b).abs() < 1e-5 * (1.0 + b.abs());
    for (row, pair) in outcomes.iter().zip(expected).enumerate() {
        let agrees = match pair {
            (Sampled::Token(a, Some(ours)), Sampled::Token(b, Some(theirs))) => {
                (a, ours.top.len()) == (b, theirs.top.len())
                    && is_close(ours.logprob, theirs.logprob)
                    && ours.top.iter().zip(&theirs.top).all(|(a, b)| a.0 == b.0 && is_close(a.1, b.1))
            }
            (outcome, expected) => outcome == expected,
        };
        assert!(agrees, "row {row}: {pair:?}");
    }
}

pub fn mixed_batches_match_a_sort<S: Subject>() {
    for (vocab, slots, rounds) in [(1, 4, 5), (5, 12, 10), (300, 24, 20), (4096, 8, 10), (9001, 6, 5)] {
        let batches = mixed_batches(vocab, slots, rounds);
        assert_matches(&run::<S>(&[0, vocab], &batches), &reference::run(&batches));
    }
}

pub fn shards_agree_to_the_bit<S: Subject>() {
    let vocab = 4500;
    let batches = mixed_batches(vocab, 8, 10);
    let whole = run::<S>(&[0, vocab], &batches);
    assert_matches(&whole, &reference::run(&batches));
    // Uneven shards, of which one is empty and one shorter than a top-k.
    let cuts = [4200, 1501, 1501, 17, 3000, 2048, 777];
    for shards in 2..=8 {
        let mut bounds = [&[0, vocab], &cuts[..shards - 1]].concat();
        bounds.sort_unstable();
        assert!(run::<S>(&bounds, &batches) == whole, "{shards} shards");
    }
}

pub fn frequencies_follow_the_exact_distribution<S: Subject>() {
    let (vocab, slots, positions) = (150, 100, 60);
    let logits: Vec<_> = (0..vocab).map(|id| (id * 37 % 101) as f32 / 40.0).collect();
    for (temperature, top_k, top_p, min_p) in
        [(1.0, 0, 1.0, 0.0), (0.8, 50, 0.9, 0.0), (0.6, 0, 0.9, 0.0), (1.5, 100, 0.8, 0.0), (1.0, 120, 1.0, 0.2)]
    {
        let params = SamplingParams { temperature, top_k, top_p, min_p, ..SamplingParams::default() };
        let batch = |position| Batch {
            admitted: (0..if position == 0 { slots } else { 0 })
                .map(|slot| {
                    (Slot(slot), sequence(SamplingParams { seed: derive_seed(7, slot.into()), ..params.clone() }))
                })
                .collect(),
            picks: (0..slots).map(|slot| next(Slot(slot), position)).collect(),
            logits: vec![logits.clone(); slots as usize],
            ..Batch::default()
        };
        let mut seen = vec![0.0; vocab];
        for outcome in run::<S>(&[0, vocab], &(0..positions).map(batch).collect::<Vec<_>>()) {
            let Sampled::Token(token, None) = outcome else { panic!("{outcome:?}") };
            seen[token.index()] += 1.0;
        }

        let kept = reference::kept(&sequence(params.clone()), 0, &logits, None);
        let (draws, mass) = (f64::from(slots * positions), kept.iter().map(|it| it.1.exp()).sum::<f64>());
        let cells = kept.iter().map(|&(token, scaled)| (seen[token as usize], draws * scaled.exp() / mass));
        assert_eq!(cells.clone().map(|it| it.0).sum::<f64>(), draws, "a dropped token was picked: {params:?}");
        let chi_squared: f64 = cells.map(|(seen, expected)| (seen - expected).powi(2) / expected).sum();
        // The Wilson-Hilferty transform makes it normal. Too even a spread is as wrong as too uneven a one.
        let freedom = (kept.len() - 1) as f64;
        let variance = 2.0 / (9.0 * freedom);
        let deviations = ((chi_squared / freedom).cbrt() - 1.0 + variance) / variance.sqrt();
        assert!(deviations.abs() < 3.5, "chi-squared {chi_squared} with {freedom} degrees of freedom: {params:?}");
    }
}

/// Logits made from the noise itself, so that every token outscores all those ahead of it.
pub fn a_row_with_too_many_contenders_fails_alone<S: Subject>() {
    let sequence = sequence(SamplingParams { top_p: 0.77, ..SamplingParams::default() });
    let noise = rankwise_kernels::sampler::Noise::new(sequence.params.seed, 0);
    let row = |contenders| -> Vec<_> {
        (0..200).map(|id| if id < contenders { noise.gumbel(id) * -0.5 } else { f32::NEG_INFINITY }).collect()
    };
    let batches = [Batch {
        admitted: (0..3).map(|slot| (Slot(slot), sequence.clone())).collect(),
        picks: (0..3).map(|slot| next(Slot(slot), 0)).collect(),
        logits: vec![row(65), row(64), row(200)],
        ..Batch::default()
    }];
    let expected = [Sampled::Failed, reference::sample(&sequence, 0, &row(64), None), Sampled::Failed];
    for bounds in [&[0, 200][..], &[0, 40, 200]] {
        assert_eq!(run::<S>(bounds, &batches), expected);
    }
}
