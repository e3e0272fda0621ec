//! The CPU backend: a step runs inside `submit`, on the rank's thread pool, and ranks add up over their `HostComm`.
//!
//! Within one plan, a sequence's logits are bit-identical whatever the batch, the chunking or the thread count.

mod batch;
mod machine;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::path::Path;

use rankwise_kernels::cpu::{
    self as kernels, Cpu, Floats, Heads, KernelSet, Layer, Matrix, MatrixSource, Operand, PagedAttention, RmsNorm, Rows,
};

use self::batch::Batch;
use self::machine::Seat;
use super::{
    Activation, Attention, Backend, BackendError, Forward, Geometry, Groups, Limits, LinearWeights, Norm, Outcome,
    Result, Step,
};
use crate::comm::{HostComm, RedOp};
use crate::sampling::{HostSampler, Sampled};

/// One rank's share of the CPU.
pub struct CpuBackend {
    cpu: Cpu,
    comm: HostComm,
    geometry: Geometry,
    limits: Limits,
    /// The group's ranks on this machine, this one included.
    neighbours: usize,
    attention: Option<PagedAttention>,
    sampler: HostSampler,
    batch: Batch,
    finished: VecDeque<Vec<Sampled>>,

    residual: Floats,
    normed: Operand,
    /// The branch after a plain `project_in`: queries, keys and values.
    projected: Floats,
    /// The branch after `attend` or a gated `project_in`.
    branch: Operand,
    logits: Floats,
}

impl CpuBackend {
    /// Starts a rank of the tensor group `comm`. *Collective.*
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
        let (seat, comm) = (Seat::current(), groups.tensor);
        let group = comm.all_gather(&seat)?;
        let cpu = Cpu::new(set, geometry.dtype, threads.unwrap_or_else(|| seat.threads(&group)));
        tracing::debug!("running {set} kernels on {} threads", cpu.pool().threads());
        Ok(Self {
            sampler: HostSampler::new(comm.clone(), geometry.vocab.clone(), limits.max_seqs, set),
            neighbours: seat.neighbours(&group).count(),
            attention: None,
            batch: Batch::new(limits.max_seqs),
            finished: VecDeque::new(),
            residual: Floats::default(),
            normed: Operand::default(),
            projected: Floats::default(),
            branch: Operand::default(),
            logits: Floats::default(),
            cpu,
            comm,
            geometry,
            limits,
        })
    }

    /// The most that the arrays of a step grow to.
    fn step_bytes(&self) -> u64 {
        let Geometry { hidden, head_dim, mlp, ref vocab, .. } = self.geometry;
        let row = 2 * hidden + self.geometry.qkv_width() + mlp.max(self.geometry.query_heads() * head_dim);
        ((self.limits.max_step_tokens * row + self.limits.max_seqs * vocab.len()) * size_of::<f32>()) as u64
    }

    /// Sums the ranks' parts of the residual stream, and norms it.
    fn reduce_and_norm(&mut self, norm: &Norm<Vec<f32>>) -> Result<()> {
        if self.comm.n_ranks() > 1 && !self.residual.is_empty() {
            self.comm.all_reduce(&mut self.residual, RedOp::Sum)?;
        }
        self.cpu.norm(&self.residual, borrow(norm), &mut self.normed);
        Ok(())
    }
}

fn borrow(norm: &Norm<Vec<f32>>) -> RmsNorm<'_> {
    RmsNorm { weight: &norm.weight, epsilon: norm.epsilon }
}

const NO_CACHE: &str = "the KV cache is allocated before the first step";

impl Backend for CpuBackend {
    type Linear = Matrix;
    type Vector = Vec<f32>;

    const PAGE_TOKENS: usize = kernels::PAGE_TOKENS;

    fn sibling(&self, _: Geometry, _: Limits) -> Result<Self> {
        todo!()
    }
    fn constrain(&mut self, _: &[crate::sampling::Mask]) -> Result<()> {
        todo!()
    }
    fn encode(&mut self, _: &super::Patches<'_>, _: &Forward<'_, Self>) -> Result<Vec<f32>> {
        todo!()
    }
    fn receive(&mut self, _: &Norm<Vec<f32>>) -> Result<()> {
        todo!()
    }
    fn embed_patches(&mut self, _: &Matrix, _: &Vec<f32>, _: &Norm<Vec<f32>>) -> Result<()> {
        todo!()
    }
    fn observe(&mut self, _: u32) -> Result<()> {
        Ok(())
    }
    fn send(&mut self) -> Result<()> {
        todo!()
    }
    fn project_features(&mut self, _: &Matrix) -> Result<()> {
        todo!()
    }

    fn spare_memory(&mut self) -> Result<u64> {
        // Every rank reads the accounts after all have stopped allocating, and before any starts again.
        self.comm.sync(false)?;
        let available = machine::available_memory(Path::new("/"));
        self.comm.sync(false)?;
        Ok((available? / self.neighbours as u64).saturating_sub(self.step_bytes()))
    }

    fn load_linear(&mut self, weights: &LinearWeights<'_>) -> Result<Matrix> {
        let rows: Vec<_> =
            weights.parts.iter().flat_map(|part| (0..part.rows()).map(|row| (part.dtype(), part.row(row)))).collect();
        let gated = match weights.activation {
            Activation::Identity => false,
            Activation::GatedSilu => true,
            Activation::GeluTanh => todo!(),
        };
        let source = MatrixSource { rows: &rows, bias: weights.bias.as_deref(), gated };
        self.cpu.pack(&source).map_err(|source| BackendError::HostMemory { what: "the weights", source })
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        let Geometry { layers, query_groups, rope, .. } = self.geometry.clone();
        let heads = Heads { layers, query_groups, frequencies: rope.frequencies, rope_scale: rope.scale };
        let attention = PagedAttention::new(&self.cpu, heads, pages);
        self.attention = Some(attention.map_err(|source| BackendError::HostMemory { what: "the KV cache", source })?);
        Ok(())
    }

    fn submit(&mut self, step: &Step, forward: &Forward<'_, Self>) -> Result<()> {
        for super::Admission { slot, sampling, .. } in &step.admitted {
            self.sampler.admit(*slot, sampling);
        }
        self.batch.begin(step);
        self.attention.as_mut().expect(NO_CACHE).begin(&self.cpu, &mut self.batch.chunks(step));
        forward(self)?;
        let sampled = self.sampler.sample(&self.batch.sampling, &self.logits)?;
        self.batch.record(&sampled);
        self.finished.push_back(sampled);
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome> {
        Ok(Outcome {
            sampled: self.finished.pop_front().expect("a step is submitted before it is collected"),
            observations: Vec::new(),
        })
    }

    fn embed(&mut self, table: &Matrix, norm: &Norm<Vec<f32>>) -> Result<()> {
        let (hidden, vocab, tokens) = (self.geometry.hidden, &self.geometry.vocab, &self.batch.tokens);
        self.residual.resize(tokens.len() * hidden);
        self.cpu.pool().for_each_chunk(&mut self.residual, hidden, |row, out| match tokens[row].index() {
            token if vocab.contains(&token) => table.read_row(token - vocab.start, out),
            _ => out.fill(0.0),
        });
        self.reduce_and_norm(norm)
    }

    fn project_in(&mut self, linear: &Matrix) -> Result<()> {
        if linear.is_gated() {
            self.cpu.multiply_gated(&self.normed, linear, &mut self.branch);
        } else {
            self.cpu.multiply(&self.normed, linear, &mut self.projected);
        }
        Ok(())
    }

    fn attend(&mut self, attention: &Attention<Vec<f32>>) -> Result<()> {
        // Once the last layer has its keys and values, only the rows that sample matter. The others are dropped here.
        let rows = if attention.layer + 1 == self.geometry.layers { Rows::Sampled } else { Rows::All };
        if rows == Rows::Sampled {
            let hidden = self.geometry.hidden;
            for (to, &from) in self.batch.sampled_rows.iter().enumerate() {
                self.residual.copy_within(from * hidden..(from + 1) * hidden, to * hidden);
            }
            self.residual.resize(self.batch.sampled_rows.len() * hidden);
        }
        let head_norms = attention.head_norms.as_ref().map(|norms| norms.each_ref().map(borrow));
        let layer = Layer { index: attention.layer, head_norms, window: attention.window, rows };
        self.attention.as_mut().expect(NO_CACHE).attend(&self.cpu, &layer, &self.projected, &mut self.branch);
        Ok(())
    }

    fn project_out(&mut self, linear: &Matrix, norm: &Norm<Vec<f32>>) -> Result<()> {
        // Only the first rank keeps the old residual, so the sum over ranks is the new one.
        if self.comm.rank() == 0 {
            self.cpu.multiply_add(&self.branch, linear, &mut self.residual);
        } else {
            self.cpu.multiply(&self.branch, linear, &mut self.residual);
        }
        self.reduce_and_norm(norm)
    }

    fn project_logits(&mut self, head: &Matrix) -> Result<()> {
        self.cpu.multiply(&self.normed, head, &mut self.logits);
        Ok(())
    }
}
