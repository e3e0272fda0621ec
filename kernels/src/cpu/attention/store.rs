//! Writing the KV cache: a step's tokens, the spare pages of its branches, and the guesses that were accepted.

use super::cache::Place;
use super::{Layer, PAGE_TOKENS, PagedAttention, Scratch};
use crate::cpu::Cpu;
use crate::cpu::disjoint::Disjoint;
use crate::cpu::simd::{prefetch_all, with_simd};

impl PagedAttention {
    /// Copies keys and values from one place to another, in order and in every layer, in the sequence that has `pages`.
    pub fn copy_places(&mut self, cpu: &Cpu, pages: &[u32], moves: &[(u32, u32)]) {
        let (layout, kv_heads) = (self.cache.layout, self.query_groups.len());
        let words = Disjoint::new(&mut self.cache.words);
        let tasks = if moves.is_empty() { 0 } else { layout.layers * kv_heads };
        cpu.pool.run_with(&mut self.scratch, tasks, |task, scratch| {
            let locate = |place: u32| {
                let page = layout.first_cell(pages[place as usize / PAGE_TOKENS]);
                (layout.cell(page, task / kv_heads, task % kv_heads), place as usize % PAGE_TOKENS)
            };
            for (from, to) in moves.iter().map(|&(from, to)| (locate(from), locate(to))) {
                // SAFETY: no other task has this layer and head, and one cell is borrowed at a time.
                unsafe {
                    layout.read(words.slice(from.0, layout.cell_words()), from.1, &mut scratch.bytes);
                    layout.write(words.slice(to.0, layout.cell_words()), to.1, &scratch.bytes);
                }
            }
        });
    }

    /// Writes the step's keys and values to the cache. The rows of `kv` start with them, `stride` apart.
    pub(super) fn store(&mut self, cpu: &Cpu, layer: &Layer<'_>, kv: &[f32], stride: usize) {
        let (layout, head_dim, kv_heads) = (self.cache.layout, self.head_dim, self.query_groups.len());
        let words = Disjoint::new(&mut self.cache.words);
        let (norm, runs) = (layer.head_norms.map(|[_, key]| key), &self.batch.runs);
        let store = |index: usize, scratch: &mut Scratch| {
            let (run, kv_head) = (&runs[index / kv_heads], index % kv_heads);
            let start = layout.cell(run.to.page, layer.index, kv_head);
            // SAFETY: `begin` checked that no two runs share a page, so no other task has this cell.
            let cell = unsafe { words.slice(start, layout.cell_words()) };
            let head = |row: usize, index: usize| &kv[row * stride + index * head_dim..][..head_dim];
            let heads = run.rows.clone().map(|row| (row, head(row, kv_head), head(row, kv_heads + kv_head)));
            prefetch_all(cell);
            for (_, key, value) in heads.clone() {
                prefetch_all(key);
                prefetch_all(value);
            }
            scratch.key.resize(head_dim);
            for (place, (row, key, value)) in (run.to.index..).zip(heads) {
                with_simd!(cpu.arithmetic.set, |s| self.rotations.apply(s, row, norm, key, &mut scratch.key));
                layout.encode(&mut scratch.key, value, &mut scratch.bytes);
                layout.write(cell, place, &scratch.bytes);
            }
        };
        // Storing one token takes less time than sharing it out.
        let cells = if self.batch.rows == 1 { kv_heads } else { 1 };
        cpu.pool.run_with(&mut self.scratch, runs.len() * kv_heads / cells, |task, scratch| {
            (task * cells..(task + 1) * cells).for_each(|index| store(index, scratch));
        });
    }

    /// Fills the spare pages of the step's branches, once its tokens are stored.
    pub(super) fn graft(&mut self, cpu: &Cpu, layer: usize) {
        let (layout, kv_heads, grafts) = (self.cache.layout, self.query_groups.len(), &self.batch.grafts);
        let (pages, spares) = self.cache.words.split_at_mut(layout.spare_words_start());
        let (pages, spares) = (&*pages, Disjoint::new(spares));
        cpu.pool.run_with(&mut self.scratch, grafts.len() * kv_heads, |task, scratch| {
            let (graft, kv_head) = (&grafts[task / kv_heads], task % kv_heads);
            let source = |page| &pages[layout.cell(page, layer, kv_head)..][..layout.cell_words()];
            let start = layout.cell(graft.page, layer, kv_head) - pages.len();
            // SAFETY: each graft has its own spare page, so no other task has this cell.
            let cell = unsafe { spares.slice(start, layout.cell_words()) };
            if let Some(base) = graft.base {
                cell.copy_from_slice(source(base));
            }
            for &(Place { page, index }, to) in &graft.tokens {
                layout.read(source(page), index, &mut scratch.bytes);
                layout.write(cell, to, &scratch.bytes);
            }
        });
    }
}
