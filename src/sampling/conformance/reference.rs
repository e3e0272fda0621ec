//! The sampling rule as its definition reads: one whole row, a sort, and `f64`.

use std::collections::HashMap;

use rankwise_kernels::sampler::Noise;

use super::Batch;
use crate::Token;
use crate::sampling::{Logprobs, Mask, Picking, Sampled, SequenceSampling};

/// The tokens above −∞ with their distances below the maximum, best first.
fn sorted(logits: &[f32]) -> Vec<(u32, f64)> {
    let max = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let mut tokens: Vec<_> = (0..).zip(logits.iter().map(|&it| f64::from(it))).filter(|it| it.1 > f64::MIN).collect();
    tokens.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    tokens.into_iter().map(|(token, logit)| (token, if logit == max { 0.0 } else { logit - max })).collect()
}

fn edited(sequence: &SequenceSampling, position: u32, logits: &[f32], mask: Option<&Mask>) -> Vec<f32> {
    let params = &sequence.params;
    let mut logits = logits.to_vec();
    for &(token, bias) in &params.logit_bias {
        logits[token.index()] += bias;
    }
    let mut times = vec![None; logits.len()];
    for (position, token) in (0..).zip(&sequence.history) {
        *times[token.index()].get_or_insert(0.0) += if position < sequence.prompt_len { 0.0 } else { 1.0 };
    }
    for (logit, times) in logits.iter_mut().zip(times) {
        let Some(times) = times else { continue };
        *logit = if *logit > 0.0 { *logit / params.repetition_penalty } else { *logit * params.repetition_penalty };
        if times > 0.0 {
            *logit -= params.frequency_penalty.mul_add(times, params.presence_penalty);
        }
    }
    if position - sequence.prompt_len < params.min_tokens {
        sequence.stop_tokens.iter().for_each(|token| logits[token.index()] = f32::NEG_INFINITY);
    }
    for (token, logit) in logits.iter_mut().enumerate() {
        if mask.is_some_and(|mask| mask.allowed.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0)) {
            *logit = f32::NEG_INFINITY;
        }
    }
    logits
}

/// The tokens that may be picked, with the logarithms of their probabilities up to a constant.
pub fn kept(sequence: &SequenceSampling, position: u32, logits: &[f32], mask: Option<&Mask>) -> Vec<(u32, f64)> {
    let params = &sequence.params;
    let logits = edited(sequence, position, logits, mask);
    let mut tokens = sorted(&logits);
    if params.temperature == 0.0 || logits.contains(&f32::INFINITY) {
        return tokens.into_iter().take(1).collect();
    }
    tokens.iter_mut().for_each(|it| it.1 /= f64::from(params.temperature));
    if params.top_k > 0 {
        tokens.truncate(params.top_k as usize);
    }
    let wanted = f64::from(params.top_p) * tokens.iter().map(|it| it.1.exp()).sum::<f64>();
    let mut mass = 0.0;
    let last = tokens.iter().position(|it| {
        mass += it.1.exp();
        mass >= wanted
    });
    tokens.truncate(last.map_or(usize::MAX, |last| last + 1));
    tokens.retain(|it| it.1.exp() >= f64::from(params.min_p));
    tokens
}

/// The outcome at `position`, for a sequence whose history is up to date.
pub fn sample(sequence: &SequenceSampling, position: u32, logits: &[f32], mask: Option<&Mask>) -> Sampled {
    if logits.iter().any(|it| it.is_nan()) {
        return Sampled::Failed;
    }
    let noise = Noise::new(sequence.params.seed, position);
    let score = |&(token, scaled): &(u32, f64)| (scaled + f64::from(noise.gumbel(token)), !token);
    let winner = kept(sequence, position, logits, mask).iter().map(score).max_by(|a, b| a.partial_cmp(b).unwrap());
    winner.map_or(Sampled::Failed, |it| report(sequence, Token(!it.1), logits))
}

/// `token`, with the log-probabilities that the sequence asks for.
fn report(sequence: &SequenceSampling, token: Token, logits: &[f32]) -> Sampled {
    if logits.iter().any(|it| it.is_nan()) || logits.iter().all(|&it| it == f32::NEG_INFINITY) {
        return Sampled::Failed;
    }
    let logprobs = sequence.params.logprobs.map(|alternatives| {
        let tokens = sorted(logits);
        let normalizer = tokens.iter().map(|it| it.1.exp()).sum::<f64>().ln();
        let mut all = tokens.iter().map(|&(token, below)| (Token(token), (below - normalizer) as f32));
        let top = all.clone().take(alternatives as usize).collect();
        Logprobs { logprob: all.find(|it| it.0 == token).map_or(f32::NEG_INFINITY, |it| it.1), top }
    });
    Sampled::Token(token, logprobs)
}

/// The outcomes of all the picks.
pub fn run(batches: &[Batch]) -> Vec<Sampled> {
    let (mut sequences, mut outcomes) = (HashMap::<_, SequenceSampling>::new(), Vec::new());
    for batch in batches {
        for (slot, tokens) in &batch.accepted {
            sequences.get_mut(slot).unwrap().history.extend(tokens);
        }
        sequences.extend(batch.admitted.iter().cloned());
        for (index, (pick, logits)) in (0..).zip(batch.picks.iter().zip(&batch.logits)) {
            let (sequence, mask) =
                (sequences.get_mut(&pick.slot).unwrap(), batch.masks.iter().find(|it| it.pick == index));
            let outcome = match &pick.picking {
                Picking::Next => sample(sequence, pick.position, logits, mask),
                Picking::Trial(path) => {
                    let history = [&sequence.history[..], path].concat();
                    sample(&SequenceSampling { history, ..sequence.clone() }, pick.position, logits, mask)
                }
                Picking::Score(token) => report(sequence, *token, logits),
            };
            if let (Picking::Next, Sampled::Token(token, _)) = (&pick.picking, &outcome) {
                sequence.history.push(*token);
            }
            outcomes.push(outcome);
        }
    }
    outcomes
}
