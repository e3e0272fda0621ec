//! Sampling from logits on the GPU, with no trip to the host.

use std::ops::Range;

use rankwise_kernels::cuda::{DevicePtr, Stream};
use rankwise_kernels::sampler::Rule;
use rankwise_kernels::sampler::gpu::{BIASES, Batch, GpuSampler};
pub use rankwise_kernels::sampler::gpu::{Plan as SamplerPlan, SampleRow};

use super::{DeviceCollectives, STEPS_IN_FLIGHT};
use crate::backend::Result;
use crate::sampling::{Logprobs, MAX_HELD_TOKENS, MAX_LOGIT_BIASES, Sampled, SequenceSampling, SlotState};
use crate::{Slot, Token};

const _: () = assert!(MAX_LOGIT_BIASES + MAX_HELD_TOKENS <= BIASES);

/// One rank's sampler. It picks the same tokens as a [`HostSampler`](crate::sampling::HostSampler).
pub struct DeviceSampler {
    gpu: GpuSampler,
    vocab: Range<usize>,
    rules: Vec<Rule>,
}

impl DeviceSampler {
    /// Loads and allocates everything for `max_seqs` slots, on a rank that holds the logits of the tokens in `vocab`.
    pub fn new(stream: &Stream, vocab: Range<usize>, n_ranks: usize, max_seqs: usize) -> Result<Self> {
        let gpu = GpuSampler::new(stream, vocab.clone(), n_ranks, max_seqs, STEPS_IN_FLIGHT * max_seqs)?;
        Ok(Self { gpu, vocab, rules: vec![Rule::default(); max_seqs] })
    }

    /// Queues giving `slot` to a sequence whose options have been validated. It does not wait for the device, and
    /// must not be captured in a graph.
    pub fn admit(&mut self, stream: &Stream, slot: Slot, sequence: &SequenceSampling) -> Result<()> {
        let SlotState { rule, biases, mentions } = SlotState::new(sequence, &self.vocab);
        self.rules[slot.index()] = rule;
        Ok(self.gpu.admit(stream, slot.index(), &rule, &biases, &mentions)?)
    }

    /// The kernels that rows of these slots need. Greedy rows and those with a top-k up to 64 need the default,
    /// whatever their biases and penalties, unless they ask for log-probabilities.
    pub fn plan(&self, slots: impl Iterator<Item = Slot>) -> SamplerPlan {
        slots.fold(SamplerPlan::default(), |plan, slot| plan.with(&self.rules[slot.index()]))
    }

    /// Queues picking a token for each row, which may overwrite the logits. A graph can capture it. *Collective.*
    ///
    /// # Safety
    /// `rows` must hold `n_rows` rows, at most `max_seqs`, written before the step's first kernel. But for padding,
    /// they must name distinct admitted slots that `plan` was made for, and outcomes below
    /// `STEPS_IN_FLIGHT × max_seqs`. `logits` must hold this rank's vocabulary for each, `row_stride` apart.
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
    use crate::sampling::conformance::{self, Subject, conformance_tests, mixed_batches, run};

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
            let sampler = DeviceSampler::new(&stream, vocab, comm.n_ranks(), max_seqs + 1).unwrap();
            Self { sampler, stream, collectives: HostStaged(comm), calls: 0 }
        }

        fn admit(&mut self, slot: Slot, sequence: &SequenceSampling) {
            self.sampler.admit(&self.stream, slot, sequence).unwrap();
        }

        fn sample(&mut self, rows: &[(Slot, u32)], logits: &[f32]) -> Vec<Sampled> {
            self.calls += 1;
            let Self { sampler, stream, collectives, calls } = self;
            let (width, slots) = (sampler.vocab.len(), sampler.rules.len());
            let stride = width.next_multiple_of(4) + *calls % 2;
            let first_outcome = *calls % STEPS_IN_FLIGHT * slots;

            let mut table = vec![SampleRow { slot: u32::MAX, position: u32::MAX, outcome: u32::MAX }];
            let mut padded = vec![f32::NAN; rows.len() * stride + width];
            for (index, &(Slot(slot), position)) in rows.iter().enumerate() {
                table.push(SampleRow { slot, position, outcome: (first_outcome + index) as u32 });
                padded[(index + 1) * stride..][..width].copy_from_slice(&logits[index * width..][..width]);
            }
            let table = Buffer::from_slice(stream, &table).unwrap();
            let logits = Buffer::from_slice(stream, &padded).unwrap();

            let plan = sampler.plan(rows.iter().map(|row| row.0));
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
            for ((slot, _), outcome) in rows.iter().zip(&outcomes) {
                let next_input = if let Sampled::Token(token, _) = outcome { token.0 } else { 0 };
                assert_eq!(last_tokens[slot.index()], next_input);
            }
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
    fn long_rows_agree_with_the_host_to_the_bit() {
        assert_same_bits_as_the_host(270_001, &mixed_batches(270_001, 6, 10));
    }
}
