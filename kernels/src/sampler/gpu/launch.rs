//! Which of the sampler's kernels a batch needs, and their order.

use super::kernels::{Call, TALLY_BYTES};
use super::{GROUP, GpuSampler, NOT_LOADED, Purpose, SampleRow, THREADS, TILE, Use};
use crate::cuda::{CudaError, DevicePtr, Kernel, Launch, Stream};
use crate::sampler::{CONTENDERS, Contender, Key, Passes, RADIX_BINS, RADIX_ROUNDS, Rule, SHORTLIST};
use crate::topk::{GpuCall, Lengths, Shape};

/// The kernels that a batch needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Plan {
    passes: Passes,
    logprobs: bool,
    /// Whether rows have a [`Purpose`] other than the default.
    picks: bool,
    follows_copy: bool,
}

impl Plan {
    /// The least plan that also serves a row with this rule.
    pub fn with(self, rule: &Rule) -> Self {
        Self { passes: self.passes.max(rule.passes()), logprobs: self.logprobs || rule.logprobs > 0, ..self }
    }

    /// The least plan that also serves a row with this rule and purpose.
    pub fn with_purpose(self, rule: &Rule, purpose: Purpose<'_>) -> Self {
        let plan = Self { picks: self.picks || purpose.allowed.is_some() || purpose.kind != Use::Next, ..self };
        if let Use::Score(_) = purpose.kind { Self { logprobs: true, ..plan } } else { plan.with(rule) }
    }

    /// The same, for rows that are described after their logits have been queued.
    pub fn after_copy(self) -> Self {
        Self { follows_copy: true, ..self }
    }

    /// Whether the rows must be [described](GpuSampler::describe).
    pub fn needs_purposes(self) -> bool {
        self.picks
    }
}

/// The rows of one call, on one rank.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// At most one for each slot that is to [count](Use::Next) its token.
    pub rows: DevicePtr<SampleRow>,
    /// Their number.
    pub n_rows: usize,
    /// This rank's vocabulary for each. Biases and penalties are applied in place.
    pub logits: DevicePtr<f32>,
    /// Logits from the start of one row to the start of the next.
    pub stride: usize,
    /// This rank's place in the group.
    pub rank: usize,
}

impl GpuSampler {
    /// Queues the sampling of `batch`. With several ranks, `all_gather(all, bytes)` must queue a gather in place of
    /// `bytes` from each.
    ///
    /// # Safety
    /// The batch's memory must be live until the call has run, and its rows must be written before the kernel that
    /// precedes this call starts. They must name admitted slots that `plan` serves, and outcomes that exist and that
    /// nothing reads meanwhile. If the plan needs purposes, the rows must have been described by then too, unless it
    /// comes [after that copy](Plan::after_copy).
    pub unsafe fn launch<E: From<CudaError>>(
        &self,
        stream: &Stream,
        plan: Plan,
        batch: Batch,
        all_gather: impl Fn(DevicePtr<u8>, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let Batch { rows, n_rows, logits, stride, rank } = batch;
        assert!(n_rows <= self.rows && rank < self.call.n_ranks as usize);
        if n_rows == 0 {
            return Ok(());
        }
        let n_lists = if plan.logprobs { 2 * n_rows } else { n_rows };
        let ends_at_shortlist = plan.passes == Passes::Shortlist && !plan.logprobs;
        let call = Call {
            rows,
            logits,
            stride: stride as u64,
            n_rows: n_rows as u32,
            n_lists: n_lists as u32,
            rank: rank as u32,
            ends_at_shortlist: ends_at_shortlist.into(),
            ..self.call
        };
        let kernels = if plan.picks { &self.picks.as_ref().expect(NOT_LOADED).kernels } else { &self.kernels };
        let (tiles, is_alone) = (call.tiles as usize, call.n_ranks == 1);
        let shape = |grid| Launch::new(grid, THREADS).dependent(true);
        let (by_tile, by_row, by_list) = (shape([tiles, n_rows, 1]), shape([n_rows, 1, 1]), shape([n_lists, 1, 1]));
        // SAFETY: the caller vouches for the batch, and the rest of `call` has room for the rows.
        let run = |kernel: &Kernel, launch, call: Call| unsafe { kernel.launch(stream, launch, call) };
        // An exchange may end in something other than a kernel, so what follows it is an ordinary launch.
        let exchange = |all, bytes, launch: Launch| -> Result<Launch, E> {
            if !is_alone {
                all_gather(all, bytes)?;
            }
            Ok(launch.dependent(is_alone))
        };

        run(&kernels.scan, by_tile.dependent(!plan.follows_copy), call)?;
        let groups = GpuCall::new(Shape::new(n_lists, tiles * TILE / GROUP, SHORTLIST), call.maxima, call.groups);
        let groups = GpuCall { lengths: Lengths::PerRow(call.lengths), dependent: true, ..groups };
        // SAFETY: the three arrays have room for two lists for every row.
        unsafe { self.top_k.launch(stream, &groups) }?;
        run(&kernels.shortlist, by_list, call)?;
        if !is_alone {
            let next = exchange(call.shortlists.cast(), n_lists * size_of::<[Key; SHORTLIST]>(), by_list)?;
            run(&kernels.merge_shortlists, next, call)?;
        }
        if plan.passes >= Passes::Race {
            run(&kernels.race, by_tile, call)?;
            run(&kernels.unite_tiles, by_row, call)?;
            if !is_alone {
                let next = exchange(call.contenders.cast(), n_rows * size_of::<[Contender; CONTENDERS]>(), by_row)?;
                run(&kernels.unite_ranks, next, call)?;
            }
        }
        if plan.passes >= Passes::Cutoff {
            for round in 0..RADIX_ROUNDS {
                run(&kernels.histogram, by_tile, Call { round, ..call })?;
                let next = exchange(call.histograms.cast(), n_rows * size_of::<[u32; RADIX_BINS]>(), by_row)?;
                run(&kernels.narrow, next, call)?;
            }
        }
        if plan.passes >= Passes::Tally || plan.logprobs {
            run(&kernels.tally, by_tile, call)?;
            run(&kernels.finish, exchange(call.tallies, n_rows * TALLY_BYTES, by_row)?, call)?;
        } else if !ends_at_shortlist {
            run(&kernels.finish, by_row, call)?;
        }
        Ok(())
    }
}
