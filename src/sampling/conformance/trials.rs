//! Batches with masks, and with several picks for a slot.

use rand::prelude::*;

use super::{Batch, Subject, assert_matches, one_of, random_logits, random_sequence, reference, run};
use crate::sampling::{Mask, Pick, Picking};
use crate::{Slot, Token};

fn random_mask(rng: &mut StdRng, vocab: usize, pick: usize) -> Mask {
    let words = one_of(rng, &[0, vocab / 64, vocab.div_ceil(32), vocab.div_ceil(32), vocab.div_ceil(32)]);
    let density = one_of(rng, &[0.01, 0.5, 0.99]);
    let mut word = || (0..32).fold(0, |word, bit| word | u32::from(rng.random_bool(density)) << bit);
    Mask { pick: pick as u32, allowed: (0..words).map(|_| word()).collect() }
}

/// Seeded batches of scores, trials and next tokens, some of them masked. Each of `rounds` refills the slots and takes
/// three steps. Paths and acceptances are made of a slot's likeliest tokens, so that their penalties decide.
pub fn trial_batches(vocab: usize, slots: u32, rounds: usize) -> Vec<Batch> {
    let rng = &mut StdRng::seed_from_u64(vocab as u64);
    let mut batches = Vec::new();
    for round in 0..rounds {
        let mut steps: [Batch; 3] = Default::default();
        for slot in (0..slots).map(Slot) {
            let (mut sequence, logits) =
                (random_sequence(rng, vocab, round % 5, round % 2 == 1), random_logits(rng, vocab));
            let mut likely: Vec<_> = (0..vocab as u32).map(Token).collect();
            likely.sort_by(|a, b| logits[b.index()].total_cmp(&logits[a.index()]));
            likely.truncate(3);
            sequence.stop_tokens[0] = likely[0];
            let path = |rng: &mut StdRng, len| (0..len).map(|_| one_of(rng, &likely)).collect::<Vec<_>>();
            let mut end = sequence.history.len();
            let (has_scores, mut had_trials) = (sequence.params.logprobs.is_some(), false);
            steps[0].admitted.push((slot, sequence));
            for batch in &mut steps {
                if had_trials {
                    let len = rng.random_range(1..4);
                    batch.accepted.push((slot, path(rng, len)));
                    end += len;
                }
                let scores = if has_scores { rng.random_range(0..3) } else { 0 };
                let mut picks: Vec<_> =
                    (1..=scores).map(|at| (at, Picking::Score(Token(rng.random_range(0..vocab as u32))))).collect();
                had_trials = rng.random_bool(0.7);
                if had_trials {
                    picks.extend([0, 1, 2, 5].map(|len| (end + len, Picking::Trial(path(rng, len)))));
                } else {
                    picks.push((end, Picking::Next));
                    end += 1;
                }
                for (position, picking) in picks {
                    if !matches!(picking, Picking::Score(_)) && round % 3 > 0 && rng.random() {
                        batch.masks.push(random_mask(rng, vocab, batch.picks.len()));
                    }
                    batch.picks.push(Pick { slot, position: position as u32, picking });
                    batch.logits.push(logits.clone());
                }
                batch.masks.shuffle(rng);
            }
        }
        batches.extend(steps);
    }
    batches
}

pub fn masks_trials_and_scores_match_a_sort<S: Subject>() {
    for (vocab, slots, rounds) in [(5, 8, 6), (300, 10, 15), (4500, 2, 5)] {
        let batches = trial_batches(vocab, slots, rounds);
        let whole = run::<S>(&[0, vocab], &batches);
        assert_matches(&whole, &reference::run(&batches));
        // Shards that start inside a word of the mask.
        assert!(run::<S>(&[0, vocab / 3, vocab - 2, vocab], &batches) == whole, "{vocab} tokens");
    }
}
