//! Sampling from logits in host memory.

use std::ops::Range;

use bytemuck::cast_slice;
use rankwise_kernels::cpu::KernelSet;
use rankwise_kernels::sampler::Mentions;
use rankwise_kernels::sampler::cpu::{self, Shard};
use rankwise_kernels::topk::Selector;

use super::rounds::{self, Row};
use super::{Mask, Pick, Picking, Sampled, SequenceSampling, SlotState};
use crate::comm::{CommError, HostComm};
use crate::{Slot, Token};

/// One rank's sampler. The ranks of `comm` hold consecutive parts of the vocabulary, and make the same calls.
pub struct HostSampler {
    comm: HostComm,
    vocab: Range<usize>,
    slots: Vec<SlotState>,
    kernels: KernelSet,
    selector: Selector,
    /// Copies of the rows that biases, penalties or masks change.
    edited: Vec<Vec<f32>>,
}

impl HostSampler {
    /// A sampler for `max_seqs` slots, on a rank that holds the logits of the tokens in `vocab`. Every set of
    /// `kernels` gives the same bits.
    pub fn new(comm: HostComm, vocab: Range<usize>, max_seqs: usize, kernels: KernelSet) -> Self {
        let slots = vec![SlotState::default(); max_seqs];
        Self { comm, vocab, slots, kernels, selector: Selector::new(kernels), edited: Vec::new() }
    }

    /// Gives `slot` to a sequence whose options have been [validated](super::SamplingParams::validate).
    pub fn admit(&mut self, slot: Slot, sequence: &SequenceSampling) {
        self.slots[slot.index()] = SlotState::new(sequence, &self.vocab);
    }

    /// Counts `tokens`, which trials have added to the answer in `slot`, in its penalties.
    pub fn accept(&mut self, slot: Slot, tokens: &[Token]) {
        let state = &mut self.slots[slot.index()];
        if state.rule.has_penalties != 0 {
            state.mentions.add_answer(cast_slice(tokens), &self.vocab);
        }
    }

    /// Gives the outcome of each of `picks`, within its mask if it has one. *Collective.*
    ///
    /// # Panics
    /// Unless `logits` has this rank's vocabulary for each pick, and each slot has been admitted.
    pub fn sample(&mut self, picks: &[Pick], masks: &[Mask], logits: &[f32]) -> Result<Vec<Sampled>, CommError> {
        let (width, first_token) = (self.vocab.len(), self.vocab.start as u32);
        assert_eq!(logits.len(), picks.len() * width, "one row of logits for each pick");
        self.edited.resize(self.edited.len().max(picks.len()), Vec::new());
        let mut allowed = vec![None; picks.len()];
        masks.iter().for_each(|mask| allowed[mask.pick as usize] = Some(&mask.allowed));
        let mut batch = Vec::with_capacity(picks.len());
        for (index, (&Pick { slot, position, ref picking }, copy)) in picks.iter().zip(&mut self.edited).enumerate() {
            let SlotState { rule, biases, mentions } = &self.slots[slot.index()];
            let raw = Shard { logits: &logits[index * width..][..width], first_token, kernels: self.kernels };
            let mut edited = raw;
            let scored = if let Picking::Score(token) = picking { Some(*token) } else { None };
            if scored.is_none() && (!biases.is_empty() || rule.has_penalties != 0 || allowed[index].is_some()) {
                let mut ahead = Mentions::default();
                if let Picking::Trial(path) = picking
                    && rule.has_penalties != 0
                {
                    ahead.add_answer(cast_slice(path), &self.vocab);
                }
                raw.logits.clone_into(copy);
                cpu::edit(copy, rule, biases, [mentions, &ahead], position);
                if let Some(allowed) = allowed[index] {
                    cpu::mask(self.kernels, copy, self.vocab.start, allowed);
                }
                edited.logits = copy;
            }
            batch.push(Row::new(*rule, position, [raw, edited], scored));
        }
        let outcomes = rounds::settle(&self.comm, &mut self.selector, batch)?;
        for (pick, outcome) in picks.iter().zip(&outcomes) {
            if let (Picking::Next, Sampled::Token(token, _)) = (&pick.picking, outcome) {
                self.accept(pick.slot, &[*token]);
            }
        }
        Ok(outcomes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::conformance::{Subject, conformance_tests};

    /// A sampler for each instruction set of this CPU. They must agree to the bit.
    impl Subject for Vec<HostSampler> {
        fn new(comm: HostComm, vocab: Range<usize>, max_seqs: usize) -> Self {
            let sampler = |set| HostSampler::new(comm.clone(), vocab.clone(), max_seqs, set);
            KernelSet::available().into_iter().map(sampler).collect()
        }

        fn admit(&mut self, slot: Slot, sequence: &SequenceSampling) {
            self.iter_mut().for_each(|sampler| sampler.admit(slot, sequence));
        }

        fn accept(&mut self, slot: Slot, tokens: &[Token]) {
            self.iter_mut().for_each(|sampler| sampler.accept(slot, tokens));
        }

        fn pick(&mut self, picks: &[Pick], masks: &[Mask], logits: &[f32]) -> Vec<Sampled> {
            let outcomes = self[0].sample(picks, masks, logits).unwrap();
            for sampler in &mut self[1..] {
                assert_eq!(sampler.sample(picks, masks, logits).unwrap(), outcomes, "{}", sampler.kernels);
            }
            outcomes
        }
    }

    conformance_tests!(Vec<HostSampler>);
}
