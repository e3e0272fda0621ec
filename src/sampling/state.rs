//! What one rank keeps of a sequence's options and history.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::cast_slice;
use rankwise_kernels::sampler::{Bias, Mentions, Rule};

use super::SequenceSampling;
use crate::Token;

/// A slot's sampling state, cut down to one rank's vocabulary.
#[derive(Clone, Debug, Default)]
pub(crate) struct SlotState {
    pub rule: Rule,
    /// At most one for each column.
    pub biases: Vec<Bias>,
    /// Empty without penalties.
    pub mentions: Mentions,
}

impl SlotState {
    pub fn new(sequence: &SequenceSampling, vocab: &Range<usize>) -> Self {
        let params = &sequence.params;
        let biases = biases(sequence, vocab);
        let is_greedy = params.temperature == 0.0 || params.top_p == 0.0;
        let rule = Rule {
            seed: params.seed,
            inverse_temperature: params.temperature.abs().recip().min(f32::MAX),
            top_k: match params.top_k {
                _ if is_greedy => 1,
                0 => u32::MAX,
                top_k => top_k,
            },
            top_p: if is_greedy { 1.0 } else { params.top_p },
            floor: Rule::floor_of(params.min_p),
            repetition_penalty: params.repetition_penalty,
            presence_penalty: params.presence_penalty,
            frequency_penalty: params.frequency_penalty,
            has_penalties: params.has_penalties().into(),
            biases: biases.len() as u32,
            logprobs: params.logprobs.map_or(0, |alternatives| alternatives + 1),
        };
        let mut mentions = Mentions::default();
        if params.has_penalties() {
            let (prompt, answer) = sequence.history.split_at(sequence.history.len().min(sequence.prompt_len as usize));
            mentions.add_prompt(cast_slice(prompt), vocab);
            mentions.add_answer(cast_slice(answer), vocab);
        }
        Self { rule, biases, mentions }
    }
}

fn column(token: Token, vocab: &Range<usize>) -> Option<u32> {
    vocab.contains(&token.index()).then(|| token.0 - vocab.start as u32)
}

/// The logit biases and the held stop tokens, as one list.
fn biases(sequence: &SequenceSampling, vocab: &Range<usize>) -> Vec<Bias> {
    let params = &sequence.params;
    let mut biases: BTreeMap<_, _> = (params.logit_bias.iter())
        .filter_map(|&(token, add)| column(token, vocab).map(|column| (column, Bias { column, add, held_until: 0 })))
        .collect();
    if params.min_tokens > 0 {
        for column in sequence.stop_tokens.iter().filter_map(|&token| column(token, vocab)) {
            let bias = biases.entry(column).or_insert(Bias { column, ..Bias::default() });
            bias.held_until = sequence.prompt_len.saturating_add(params.min_tokens);
        }
    }
    biases.into_values().collect()
}
