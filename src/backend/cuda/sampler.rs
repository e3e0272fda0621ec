//! Sampling from logits on the GPU, with no trip to the host.

use std::ops::Range;

use rankwise_kernels::cuda::{DevicePtr, Stream};
use rankwise_kernels::sampler::Rule;
use rankwise_kernels::sampler::gpu::{BIASES, Batch, GpuSampler, Purpose, Use};
pub use rankwise_kernels::sampler::gpu::{Plan as SamplerPlan, SampleRow};

use super::{DeviceCollectives, STEPS_IN_FLIGHT};
use crate::backend::{MAX_DRAFTS, Result};
use crate::sampling::{
    Logprobs, MAX_HELD_TOKENS, MAX_LOGIT_BIASES, Mask, Pick, Picking, Sampled, SequenceSampling, SlotState,
};
use crate::{Slot, Token};

const _: () = assert!(MAX_LOGIT_BIASES + MAX_HELD_TOKENS <= BIASES);

/// One rank's sampler. It picks the same tokens as a [`HostSampler`](crate::sampling::HostSampler).
pub struct DeviceSampler {
    gpu: GpuSampler,
    vocab: Range<usize>,
    rules: Vec<Rule>,
    max_picks: usize,
}

impl DeviceSampler {
    /// Loads and allocates for `max_seqs` slots and calls of `max_picks` rows, on a rank that holds the logits of the
    /// tokens in `vocab`.
    pub fn new(
        stream: &Stream,
        vocab: Range<usize>,
        n_ranks: usize,
        max_seqs: usize,
        max_picks: usize,
    ) -> Result<Self> {
        let outcomes = STEPS_IN_FLIGHT * (max_seqs + max_picks);
        let gpu = GpuSampler::new(stream, vocab.clone(), n_ranks, [max_seqs, max_picks, outcomes])?;
        Ok(Self { gpu, vocab, rules: vec![Rule::default(); max_seqs], max_picks })
    }

    /// Queues giving `slot` to a sequence whose options have been validated. It does not wait for the device, and
    /// must not be captured in a graph.
    pub fn admit(&mut self, stream: &Stream, slot: Slot, sequence: &SequenceSampling) -> Result<()> {
        let SlotState { rule, biases, mentions } = SlotState::new(sequence, &self.vocab);
        self.rules[slot.index()] = rule;
        Ok(self.gpu.admit(stream, slot.index(), &rule, &biases, &mentions)?)
    }

    /// Loads what trials, scores, masks and [`accept`](Self::accept) need. Not during a graph's capture.
    pub fn load_picks(&mut self, stream: &Stream) -> Result<()> {
        Ok(self.gpu.load_picks(stream, MAX_DRAFTS)?)
    }

    /// Whether that has been done.
    pub fn has_picks(&self) -> bool {
        self.gpu.has_picks()
    }

    /// Queues counting tokens that have joined each slot's answer. It must not be captured in a graph.
    pub fn accept<'a>(&self, stream: &Stream, accepted: impl Iterator<Item = (Slot, &'a [Token])>) -> Result<()> {
        let counted = accepted.filter(|(slot, _)| self.rules[slot.index()].has_penalties != 0);
        let tokens = counted.flat_map(|(slot, tokens)| tokens.iter().map(move |token| (slot.index(), token.0)));
        Ok(self.gpu.accept(stream, tokens)?)
    }

    /// The outcomes that a step with this many picks may use, when it is the one in flight with this `index`. Steps of
    /// at most a pick for each slot have places of their own, so those do not depend on `max_picks`.
    pub fn outcomes(&self, index: usize, picks: usize) -> Range<usize> {
        let slots = self.rules.len();
        let first = if picks <= slots { index * slots } else { STEPS_IN_FLIGHT * slots + index * self.max_picks };
        first..first + picks
    }

    /// Queues what the next call needs to know of its rows, and returns its plan. A row is padding, or a pick with the
    /// index that `masks` know it by. It must not be captured in a graph.
    pub fn prepare(&mut self, stream: &Stream, rows: &[Option<(usize, Pick)>], masks: &[Mask]) -> Result<SamplerPlan> {
        let mut allowed = vec![None; rows.len()];
        masks.iter().for_each(|mask| allowed[mask.pick as usize] = Some(&mask.allowed[..]));
        let (mut plan, mut purposes) = (SamplerPlan::default(), vec![Purpose::default(); rows.len()]);
        for (row, purpose) in rows.iter().zip(&mut purposes) {
            let Some((index, pick)) = row else { continue };
            let kind = match &pick.picking {
                Picking::Next => Use::Next,
                Picking::Trial(path) => Use::Trial(bytemuck::cast_slice(path)),
                Picking::Score(token) => Use::Score(token.0),
            };
            *purpose = Purpose { kind, allowed: allowed[*index] };
            plan = plan.with_purpose(&self.rules[pick.slot.index()], *purpose);
        }
        if plan.needs_purposes() {
            self.gpu.describe(stream, &purposes)?;
        }
        Ok(plan)
    }

    /// The kernels that the next tokens of these slots need. Greedy rows and those with a top-k up to 64 need the
    /// default, whatever their biases and penalties, unless they ask for log-probabilities.
    pub fn plan(&self, slots: impl Iterator<Item = Slot>) -> SamplerPlan {
        slots.fold(SamplerPlan::default(), |plan, slot| plan.with(&self.rules[slot.index()]))
    }

    /// Queues picking a token for each row, which may overwrite the logits. A graph can capture it. *Collective.*
    ///
    /// # Safety
    /// `rows` must hold `n_rows` rows, at most `max_picks`, written before the step's first kernel. But for padding,
    /// they must name [`outcomes`](Self::outcomes), and be those that `plan` was made or last prepared for. `logits`
    /// must hold this rank's vocabulary for each, `row_stride` apart.
    #[expect(clippy::too_many_arguments)]
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        plan: SamplerPlan,
        rows: DevicePtr<SampleRow>,
        n_rows: usize,
        logits: DevicePtr<f32>,
        row_stride: usize,
        collectives: &dyn DeviceCollectives,
    ) -> Result<()> {
        let batch = Batch { rows, n_rows, logits, stride: row_stride, rank: collectives.rank() };
        // SAFETY: the caller vouches for the batch, and the exchanged arrays are the sampler's own.
        unsafe { self.gpu.launch(stream, plan, batch, |all, bytes| collectives.all_gather(stream, all, bytes)) }
    }

    /// Each slot's latest token, which is 0 after a failure.
    pub fn last_tokens(&self) -> DevicePtr<u32> {
        self.gpu.last_tokens()
    }

    /// The outcome of a row, once its step has run.
    pub fn outcome(&self, index: usize) -> Sampled {
        let outcome = self.gpu.outcome(index);
        let Some(token) = outcome.token() else { return Sampled::Failed };
        let logprobs = outcome.logprobs().map(|(logprob, top)| Logprobs {
            logprob,
            top: top.map(|(token, logprob)| (Token(token), logprob)).collect(),
        });
        Sampled::Token(Token(token), logprobs)
    }
}

#[cfg(test)]
mod tests {
    use rankwise_kernels::cuda::{Buffer, Device};

    use super::*;
    use crate::backend::cuda::HostStaged;
    use crate::comm::HostComm;
    use crate::sampling::HostSampler;
    use crate::sampling::conformance::{
        self, MAX_PICKS, Subject, conformance_tests, mixed_batches, run, trial_batches,
    };

    /// Calls the sampler as a backend does, with padding rows, and by turns in a graph and on unaligned rows.
    struct OnDevice {
        sampler: DeviceSampler,
        stream: Stream,
        collectives: HostStaged,
        calls: usize,
    }

    impl Subject for OnDevice {
        fn new(comm: HostComm, vocab: Range<usize>, max_seqs: usize) -> Self {
            let stream = Stream::new(&Device::open(0).unwrap()).unwrap();
            let mut sampler = DeviceSampler::new(&stream, vocab, comm.n_ranks(), max_seqs, MAX_PICKS + 1).unwrap();
            sampler.load_picks(&stream).unwrap();
            Self { sampler, stream, collectives: HostStaged(comm), calls: 0 }
        }

        fn admit(&mut self, slot: Slot, sequence: &SequenceSampling) {
            self.sampler.admit(&self.stream, slot, sequence).unwrap();
        }

        fn accept(&mut self, slot: Slot, tokens: &[Token]) {
            self.sampler.accept(&self.stream, [(slot, tokens)].into_iter()).unwrap();
        }

        fn pick(&mut self, rows: &[Pick], masks: &[Mask], logits: &[f32]) -> Vec<Sampled> {
            self.calls += 1;
            let Self { sampler, stream, collectives, calls } = self;
            let (width, slots) = (sampler.vocab.len(), sampler.rules.len());
            let stride = width.next_multiple_of(4) + *calls % 2;
            let first_outcome = sampler.outcomes(*calls % STEPS_IN_FLIGHT, rows.len()).start;

            let mut table = vec![SampleRow { slot: u32::MAX, position: u32::MAX, outcome: u32::MAX }];
            let mut padded = vec![f32::NAN; rows.len() * stride + width];
            for (index, &Pick { slot: Slot(slot), position, .. }) in rows.iter().enumerate() {
                table.push(SampleRow { slot, position, outcome: (first_outcome + index) as u32 });
                padded[(index + 1) * stride..][..width].copy_from_slice(&logits[index * width..][..width]);
            }
            let table = Buffer::from_slice(stream, &table).unwrap();
            let logits = Buffer::from_slice(stream, &padded).unwrap();

            let picks: Vec<_> = [None].into_iter().chain(rows.iter().cloned().enumerate().map(Some)).collect();
            let plan = sampler.prepare(stream, &picks, masks).unwrap();
            // SAFETY: there is a token for each slot.
            let mut expected = unsafe { sampler.last_tokens().read(stream, slots) }.unwrap();
            // SAFETY: the buffers outlive the read below, which waits for the stream.
            let last_tokens = unsafe {
                let enqueue =
                    || sampler.enqueue(stream, plan, table.ptr(), table.len(), logits.ptr(), stride, collectives);
                if collectives.can_capture() && *calls % 4 < 2 {
                    stream.capture(enqueue).unwrap().launch(stream).unwrap();
                } else {
                    enqueue().unwrap();
                }
                sampler.last_tokens().read(stream, slots).unwrap()
            };
            let outcomes: Vec<_> = (0..rows.len()).map(|index| sampler.outcome(first_outcome + index)).collect();
            for (pick, outcome) in rows.iter().zip(&outcomes).filter(|(pick, _)| pick.picking == Picking::Next) {
                expected[pick.slot.index()] = if let Sampled::Token(token, _) = outcome { token.0 } else { 0 };
            }
            assert_eq!(last_tokens, expected);
            outcomes
        }
    }

    conformance_tests!(OnDevice, #[ignore = "needs a GPU"]);

    fn assert_same_bits_as_the_host(vocab: usize, batches: &[conformance::Batch]) {
        let on_host = run::<Vec<HostSampler>>(&[0, vocab], batches);
        for bounds in [&[0, vocab][..], &[0, vocab * 7 / 16, vocab]] {
            assert_eq!(run::<OnDevice>(bounds, batches), on_host);
        }
    }

    /// Runs every kernel, in few enough launches for a race checker.
    #[test]
    #[ignore = "needs a GPU"]
    fn first_steps_agree_with_the_host_to_the_bit() {
        assert_same_bits_as_the_host(5000, &mixed_batches(5000, 6, 10).into_iter().step_by(3).collect::<Vec<_>>());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn masks_trials_and_scores_agree_with_the_host_to_the_bit() {
        assert_same_bits_as_the_host(9001, &trial_batches(9001, 4, 10));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn long_rows_agree_with_the_host_to_the_bit() {
        assert_same_bits_as_the_host(270_001, &mixed_batches(270_001, 6, 10));
    }
}
