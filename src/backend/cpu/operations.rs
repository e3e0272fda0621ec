//! The CPU's implementation of [`Backend`].

use std::path::Path;

use rankwise_kernels::cpu::{self as kernels, Capacity, Heads, Layer, Matrix, Rows, Sight};

use super::{CpuBackend, NO_CACHE, borrow, linear, machine};
use crate::backend::{
    Attention, Backend, BackendError, Forward, Geometry, Groups, Limits, LinearWeights, MAX_DRAFTS, Norm, Observation,
    Outcome, Patches, Result, Role, Step,
};
use crate::sampling::Mask;

impl Backend for CpuBackend {
    type Linear = Matrix;
    type Vector = Vec<f32>;

    const PAGE_TOKENS: usize = kernels::PAGE_TOKENS;

    fn sibling(&self, geometry: Geometry, limits: Limits) -> Result<Self> {
        Ok(Self::on(self.cpu.sibling(geometry.dtype), geometry, limits, Groups::alone(), self.neighbours))
    }

    fn spare_memory(&mut self) -> Result<u64> {
        // Every rank reads the accounts after all have stopped allocating, and before any starts again.
        self.groups.all.sync(false)?;
        let available = machine::available_memory(Path::new("/"));
        self.groups.all.sync(false)?;
        Ok((available? / self.neighbours as u64).saturating_sub(self.step_bytes()))
    }

    fn load_linear(&mut self, weights: &LinearWeights<'_>) -> Result<Matrix> {
        linear::pack(&mut self.cpu, weights).map_err(|source| BackendError::HostMemory { what: "the weights", source })
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn allocate_pages(&mut self, pages: usize) -> Result<()> {
        let Geometry { layers, query_groups, rope, .. } = self.geometry.clone();
        let heads = Heads { layers, query_groups, frequencies: rope.frequencies, rope_scale: rope.scale };
        self.make_cache(heads, Capacity { pages, guesses: self.limits.max_picks, chunk_guesses: MAX_DRAFTS })
    }

    fn submit(&mut self, step: &Step, forward: &Forward<'_, Self>) -> Result<()> {
        self.begin(step);
        forward(self)?;
        if step.masked { Ok(()) } else { self.finish(&[]) }
    }

    fn constrain(&mut self, masks: &[Mask]) -> Result<()> {
        self.finish(masks)
    }

    fn collect(&mut self) -> Result<Outcome> {
        Ok(self.finished.pop_front().expect("a step is submitted, and constrained if masked, before it is collected"))
    }

    fn encode(&mut self, patches: &Patches<'_>, forward: &Forward<'_, Self>) -> Result<Vec<f32>> {
        self.encode_tiles(patches, forward)
    }

    fn embed(&mut self, table: &Matrix, norm: &Norm<Vec<f32>>) -> Result<()> {
        let (hidden, vocab, tokens) = (self.geometry.hidden, &self.geometry.vocab, &self.batch.tokens);
        self.residual.resize(tokens.len() * hidden);
        self.cpu.pool().for_each_chunk(&mut self.residual, hidden, |row, out| match tokens[row].index() {
            token if vocab.contains(&token) => table.read_row(token - vocab.start, out),
            _ => out.fill(0.0),
        });
        self.reduce()?;
        for (row, values) in &self.embedded {
            self.residual[row * hidden..][..values.len()].copy_from_slice(values);
        }
        self.norm(norm);
        Ok(())
    }

    fn receive(&mut self, norm: &Norm<Vec<f32>>) -> Result<()> {
        self.residual.resize(self.batch.tokens.len() * self.geometry.hidden);
        self.groups.pipeline.recv_slice(&mut self.residual, self.groups.pipeline.rank() - 1)?;
        self.norm(norm);
        Ok(())
    }

    fn embed_patches(&mut self, linear: &Matrix, positions: &Vec<f32>, norm: &Norm<Vec<f32>>) -> Result<()> {
        self.residual.resize(self.branch.rows() * self.geometry.hidden);
        self.residual.chunks_mut(positions.len()).for_each(|tile| tile.copy_from_slice(positions));
        self.project_out(linear, norm)
    }

    fn observe(&mut self, point: u32) -> Result<()> {
        if self.groups.tensor.rank() == 0 {
            let hidden = self.geometry.hidden;
            for feed in self.batch.feeds().iter().filter(|feed| feed.observed.contains(&point)) {
                let values = self.residual[feed.rows.start * hidden..][..feed.input_len * hidden].to_vec();
                self.outcome.observations.push(Observation { slot: feed.slot, point, values });
            }
        }
        Ok(())
    }

    fn project_in(&mut self, linear: &Matrix) -> Result<()> {
        if linear.activation() == kernels::Activation::Identity {
            self.cpu.multiply(&self.normed, linear, &mut self.adapters, &mut self.projected);
        } else {
            self.cpu.multiply_activated(&self.normed, linear, &mut self.adapters, &mut self.branch);
        }
        Ok(())
    }

    fn attend(&mut self, attention: &Attention<Vec<f32>>) -> Result<()> {
        let head_norms = attention.head_norms.as_ref().map(|norms| norms.each_ref().map(borrow));
        let mut layer = Layer { index: 0, head_norms, sight: Sight::Whole, rows: Rows::All };
        if self.geometry.role == Role::Decoder {
            (layer.index, layer.sight) = (attention.layer, attention.window.map_or(Sight::Causal, Sight::Window));
            // Once the model's last layer has its keys and values, only the rows that are picked or observed matter.
            if attention.layer + 1 == self.geometry.layers && self.groups.samples() {
                layer.rows = Rows::Kept;
                let rows = self.batch.drop_rows(&mut self.residual, self.geometry.hidden);
                self.residual.resize(rows * self.geometry.hidden);
                self.batch.row_adapters(&mut self.adapters.rows);
            }
        }
        self.attention.as_mut().expect(NO_CACHE).attend(&self.cpu, &layer, &self.projected, &mut self.branch);
        Ok(())
    }

    fn project_out(&mut self, linear: &Matrix, norm: &Norm<Vec<f32>>) -> Result<()> {
        // Only the first rank keeps the old residual, so the sum over ranks is the new one.
        if self.groups.tensor.rank() == 0 {
            self.cpu.multiply_add(&self.branch, linear, &mut self.adapters, &mut self.residual);
        } else {
            self.cpu.multiply(&self.branch, linear, &mut self.adapters, &mut self.residual);
        }
        self.reduce()?;
        self.norm(norm);
        Ok(())
    }

    fn project_logits(&mut self, head: &Matrix) -> Result<()> {
        let (picked, mut input) = (&self.batch.picked_rows, &self.normed);
        if picked.len() < input.rows() {
            self.cpu
                .stage([picked.len(), input.depth()], &mut self.branch, |row, out| input.read_row(picked[row], out));
            self.batch.pick_adapters(&mut self.adapters.rows);
            input = &self.branch;
        }
        self.cpu.multiply(input, head, &mut self.adapters, &mut self.logits);
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        Ok(self.groups.pipeline.send_slice(&self.residual, self.groups.pipeline.rank() + 1)?)
    }

    fn project_features(&mut self, linear: &Matrix) -> Result<()> {
        let (normed, hidden) = (&self.normed, self.geometry.hidden);
        let joined = linear.depth() / hidden;
        self.cpu.stage([normed.rows() / joined, linear.depth()], &mut self.branch, |row, out| {
            out.chunks_mut(hidden).zip(row * joined..).for_each(|(out, row)| normed.read_row(row, out));
        });
        self.cpu.multiply(&self.branch, linear, &mut self.adapters, &mut self.projected);
        Ok(())
    }
}
