//! The CPU backend: a step runs inside `submit`, on the rank's thread pool, and ranks add up over their `HostComm`.
//!
//! Within one plan, a sequence's logits are bit-identical whatever the batch, the chunking, the thread count or the
//! drafts.

mod batch;
mod encoder;
mod linear;
mod machine;
mod operations;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use rankwise_kernels::cpu::{
    self as kernels, Adapters, Capacity, Cpu, Floats, Heads, KernelSet, Operand, PagedAttention,
};

use self::batch::Batch;
use self::machine::Seat;
use super::{BackendError, Geometry, Groups, Limits, Norm, Outcome, Result, Step};
use crate::comm::RedOp;
use crate::sampling::{HostSampler, Mask};

/// One rank's share of the CPU.
pub struct CpuBackend {
    cpu: Cpu,
    groups: Groups,
    geometry: Geometry,
    limits: Limits,
    /// The job's ranks on this machine, this one included.
    neighbours: usize,
    attention: Option<PagedAttention>,
    sampler: HostSampler,
    batch: Batch,
    adapters: Adapters,
    /// The rows of the step that come from an encoder, each run by its first row.
    embedded: Vec<(usize, Vec<f32>)>,
    /// What the current step has given so far.
    outcome: Outcome,
    finished: VecDeque<Outcome>,

    residual: Floats,
    normed: Operand,
    /// The branch after a plain `project_in`: queries, keys and values. An encoder's features end here too.
    projected: Floats,
    /// The branch after `attend` or an activation, and any other operand that is not the normed rows.
    branch: Operand,
    logits: Floats,
}

const NO_CACHE: &str = "the KV cache is allocated before the first step";

impl CpuBackend {
    /// Starts a rank. Every rank of the job calls it together.
    ///
    /// Without `threads`, it takes its part of the cores that its affinity mask and its cgroup's quota allow.
    /// `RANKWISE_CPU_KERNELS` can force the `avx2` or the `portable` kernels.
    pub fn new(geometry: Geometry, limits: Limits, groups: Groups, threads: Option<usize>) -> Result<Self> {
        let set = KernelSet::from_env().map_err(|error| BackendError::Unsupported(error.to_string()))?;
        Self::with_kernels(geometry, limits, groups, threads, set)
    }

    /// Like [`new`](Self::new), with the kernels of one instruction set.
    pub fn with_kernels(
        geometry: Geometry,
        limits: Limits,
        groups: Groups,
        threads: Option<usize>,
        set: KernelSet,
    ) -> Result<Self> {
        let seat = Seat::current();
        let seats = groups.all.all_gather(&seat)?;
        let cpu = Cpu::new(set, geometry.dtype, threads.unwrap_or_else(|| seat.threads(&seats)));
        tracing::debug!("running {set} kernels on {} threads", cpu.pool().threads());
        Ok(Self::on(cpu, geometry, limits, groups, seat.neighbours(&seats).count()))
    }

    fn on(cpu: Cpu, geometry: Geometry, limits: Limits, groups: Groups, neighbours: usize) -> Self {
        Self {
            sampler: HostSampler::new(groups.tensor.clone(), geometry.vocab.clone(), limits.max_seqs, cpu.kernels()),
            attention: None,
            batch: Batch::new(limits.max_seqs),
            adapters: Adapters::default(),
            embedded: Vec::new(),
            outcome: Outcome::default(),
            finished: VecDeque::new(),
            residual: Floats::default(),
            normed: Operand::default(),
            projected: Floats::default(),
            branch: Operand::default(),
            logits: Floats::default(),
            cpu,
            groups,
            geometry,
            limits,
            neighbours,
        }
    }

    /// The most that the arrays of a step grow to.
    fn step_bytes(&self) -> u64 {
        let Geometry { hidden, head_dim, mlp, ref vocab, .. } = self.geometry;
        let row = 2 * hidden + self.geometry.qkv_width() + mlp.max(self.geometry.query_heads() * head_dim);
        // The sampler may copy each row of logits to edit it.
        let logits = if self.groups.samples() { 2 * self.limits.max_picks * vocab.len() } else { 0 };
        ((self.limits.max_step_tokens * row + logits) * size_of::<f32>()) as u64
    }

    fn make_cache(&mut self, heads: Heads, capacity: Capacity) -> Result<()> {
        let attention = PagedAttention::new(&self.cpu, heads, capacity);
        self.attention = Some(attention.map_err(|source| BackendError::HostMemory { what: "the KV cache", source })?);
        Ok(())
    }

    /// Applies a step's changes, and lays out its rows.
    fn begin(&mut self, step: &Step) {
        let attention = self.attention.as_mut().expect(NO_CACHE);
        for accepted in &step.accepted {
            attention.copy_places(&self.cpu, self.batch.pages(accepted.slot), &accepted.moves);
        }
        if self.groups.samples() {
            step.accepted.iter().for_each(|accepted| self.sampler.accept(accepted.slot, &accepted.tokens));
            step.admitted.iter().for_each(|admission| self.sampler.admit(admission.slot, &admission.sampling));
        }
        self.batch.begin(step);
        self.batch.row_adapters(&mut self.adapters.rows);
        attention.begin(&self.cpu, &mut self.batch.chunks(step), &self.batch.positions);
        self.embedded.clear();
        for (feed, rows) in step.feeds.iter().zip(self.batch.feeds()) {
            self.embedded.extend(feed.embedded.iter().map(|it| (rows.rows.start + it.row as usize, it.values.clone())));
        }
    }

    /// Samples, if this is the last stage, and makes the step's outcome ready to collect.
    fn finish(&mut self, masks: &[Mask]) -> Result<()> {
        if self.groups.samples() {
            self.outcome.sampled = self.sampler.sample(&self.batch.picks, masks, &self.logits)?;
            self.batch.record(&self.outcome.sampled);
        }
        self.finished.push_back(std::mem::take(&mut self.outcome));
        Ok(())
    }

    /// Sums the ranks' parts of the residual stream.
    fn reduce(&mut self) -> Result<()> {
        if self.groups.tensor.n_ranks() > 1 && !self.residual.is_empty() {
            self.groups.tensor.all_reduce(&mut self.residual, RedOp::Sum)?;
        }
        Ok(())
    }

    fn norm(&mut self, norm: &Norm<Vec<f32>>) {
        self.cpu.norm(&self.residual, borrow(norm), &mut self.normed);
    }
}

fn borrow(norm: &Norm<Vec<f32>>) -> kernels::Norm<'_> {
    kernels::Norm { weight: &norm.weight, bias: norm.bias.as_deref(), epsilon: norm.epsilon }
}
