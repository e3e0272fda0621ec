//! Causal attention over a paged KV cache, for prefill and decode alike.
//!
//! The query heads that share a KV head are rows of one tile, so a page is read once for all of them. A query attends
//! to fixed spans of positions one by one and merges them in order, which gives the same bits whether one thread walks
//! the spans or several share them, and however the sequence was cut into steps.

mod cache;
mod group;
mod plan;
mod rope;
mod softmax;
#[cfg(test)]
mod tests;

use std::io;

use cache::Cache;
pub use cache::PAGE_TOKENS;
use group::{Context, Workspace};
use plan::{Plan, Run, Sequence};
use rope::Rotations;

use super::disjoint::Disjoint;
use super::simd::{prefetch_all, with_simd};
use super::{Cpu, Floats, Operand, RmsNorm};

/// The heads that attention is built for.
pub struct Heads {
    /// Layers.
    pub layers: usize,
    /// For each KV head, how many query heads read it.
    pub query_groups: Vec<usize>,
    /// Radians per position for each pair of elements `i` and `i + head_dim / 2`. It has `head_dim / 2` values.
    pub frequencies: Vec<f32>,
    /// Multiplies the rotation's cosine and sine.
    pub rope_scale: f32,
}

/// The tokens that a step feeds one sequence.
pub struct Chunk<'a> {
    /// The position of the first.
    pub start: usize,
    /// How many.
    pub tokens: usize,
    /// The sequence's pages, up to that of the last token.
    pub pages: &'a [u32],
    /// Whether the last one is among [`Rows::Sampled`].
    pub samples: bool,
}

/// Which tokens get a row of output. The keys and values of all are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// Every token.
    All,
    /// The last token of each chunk that samples.
    Sampled,
}

/// One layer's attention.
pub struct Layer<'a> {
    /// Its number.
    pub index: usize,
    /// The norms of query heads and of key heads, applied before the rotation.
    pub head_norms: Option<[RmsNorm<'a>; 2]>,
    /// If set, a query sees only this many positions, its own included.
    pub window: Option<usize>,
    /// The rows to compute.
    pub rows: Rows,
}

/// A KV cache, and the step that is being added to it.
pub struct PagedAttention {
    cache: Cache,
    query_groups: Vec<usize>,
    head_dim: usize,
    rotations: Rotations,
    sequences: Vec<Sequence>,
    positions: Vec<u32>,
    /// The step's page tables, with each page named by its first cell.
    tables: Vec<u32>,
    runs: Vec<Run>,
    plan: Plan,
    partials: Floats,
    scratch: Vec<Scratch>,
}

#[derive(Default)]
#[repr(align(128))]
struct Scratch {
    work: Workspace,
    partials: Floats,
    key: Floats,
    bytes: Vec<u8>,
}

impl PagedAttention {
    /// Reserves `pages` pages. Memory is backed only around those in use, so low numbers should be used first.
    pub fn new(cpu: &Cpu, heads: Heads, pages: usize) -> io::Result<Self> {
        let head_dim = 2 * heads.frequencies.len();
        Ok(Self {
            cache: Cache::new(cpu.dtype, pages, heads.layers, heads.query_groups.len(), head_dim)?,
            query_groups: heads.query_groups,
            head_dim,
            rotations: Rotations::new(heads.frequencies, heads.rope_scale),
            sequences: Vec::new(),
            positions: Vec::new(),
            tables: Vec::new(),
            runs: Vec::new(),
            plan: Plan::default(),
            partials: Floats::default(),
            scratch: Vec::new(),
        })
    }

    /// Starts a step whose rows are the tokens of `chunks`, in order.
    ///
    /// # Panics
    /// If a chunk lacks a page, or two chunks would write to the same one.
    pub fn begin<'a>(&mut self, cpu: &Cpu, chunks: &mut dyn Iterator<Item = Chunk<'a>>) {
        self.sequences.clear();
        self.positions.clear();
        self.tables.clear();
        self.runs.clear();
        for Chunk { start, tokens, pages, samples } in chunks {
            let (row, end) = (self.positions.len(), start + tokens);

            self.sequences.push(Sequence { rows: row..row + tokens, start, table: self.tables.len(), samples });
            self.positions.extend(start as u32..end as u32);
            let pages = pages[..end.div_ceil(PAGE_TOKENS)].iter().map(|&page| self.cache.layout.first_cell(page));
            self.tables.extend(pages.clone());
            self.runs.extend(pages.enumerate().skip(start / PAGE_TOKENS).map(|(index, page)| {
                let (from, to) = (start.max(index * PAGE_TOKENS), end.min((index + 1) * PAGE_TOKENS));
                Run { rows: row + from - start..row + to - start, page, place: from % PAGE_TOKENS }
            }));
        }
        self.runs.sort_unstable_by_key(|run| run.page);
        assert!(self.runs.is_sorted_by(|a, b| a.page < b.page), "a step writes one KV page twice");
        self.scratch.resize_with(cpu.pool.threads(), Scratch::default);
        self.rotations.compute(&cpu.pool, &self.positions);
    }

    /// Stores the keys and values of `qkv`, whose rows are queries, keys and values, and writes each query's attention.
    pub fn attend(&mut self, cpu: &Cpu, layer: &Layer<'_>, qkv: &[f32], out: &mut Operand) {
        let query_width = self.query_groups.iter().sum::<usize>() * self.head_dim;
        let qkv_width = query_width + 2 * self.query_groups.len() * self.head_dim;
        assert_eq!(qkv.len(), self.positions.len() * qkv_width);
        self.store(cpu, layer, &qkv[query_width..], qkv_width);

        self.plan.make(&self.sequences, &self.query_groups, layer, cpu.pool.threads());
        let (cache, rotations, tables, plan) = (&self.cache, &self.rotations, &self.tables, &self.plan);
        let (arithmetic, head_dim) = (cpu.arithmetic, self.head_dim);
        let context = Context { arithmetic, layer, plan, cache, rotations, tables, qkv, qkv_width, head_dim };
        let out = out.rewrite(arithmetic, plan.out_rows, query_width);
        let partial_len = context.partial_len();
        let shared = Disjoint::new(self.partials.vectors(plan.partials * partial_len));

        cpu.pool.run_with(&mut self.scratch, plan.tasks(), |task, scratch| {
            let (group, spans) = plan.task(task);
            let len = group.len() * partial_len;
            let partials = match group.partials {
                // SAFETY: the plan gave each span of a split group its own partials, and one task.
                Some(at) => unsafe { shared.slice(at * partial_len + (spans.start - group.spans().start) * len, len) },
                None => scratch.partials.vectors(len),
            };
            with_simd!(arithmetic.set, |s| {
                context.attend(s, task, &mut scratch.work, partials);
                if group.partials.is_none() {
                    // SAFETY: a group that is not split has one task.
                    unsafe { context.finish(s, group, partials, &out) };
                }
            });
        });

        cpu.pool.run(plan.split.len(), |task| {
            let (group, at) = (&plan.groups[plan.split[task].0], plan.split[task].1);
            let len = group.len() * partial_len;
            // SAFETY: these are the group's own partials, and it has one task here.
            let (partials, rest) =
                unsafe { shared.slice(at * partial_len, group.spans().len() * len) }.split_at_mut(len);
            with_simd!(arithmetic.set, |s| {
                for span in rest.chunks(len) {
                    for (partial, later) in partials.chunks_mut(partial_len).zip(span.chunks(partial_len)) {
                        softmax::merge(s, partial, later);
                    }
                }
                // SAFETY: the group has one task here, and was not finished above.
                unsafe { context.finish(s, group, partials, &out) };
            });
        });
    }

    /// Writes the step's keys and values to the cache. The rows of `kv` start with them, `stride` apart.
    fn store(&mut self, cpu: &Cpu, layer: &Layer<'_>, kv: &[f32], stride: usize) {
        let (layout, head_dim, kv_heads) = (self.cache.layout, self.head_dim, self.query_groups.len());
        let words = Disjoint::new(&mut self.cache.words);
        let norm = layer.head_norms.map(|[_, key]| key);
        cpu.pool.run_with(&mut self.scratch, self.runs.len() * kv_heads, |task, scratch| {
            let (run, kv_head) = (&self.runs[task / kv_heads], task % kv_heads);
            let start = layout.cell(run.page, layer.index, kv_head);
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
            for (place, (row, key, value)) in (run.place..).zip(heads) {
                with_simd!(cpu.arithmetic.set, |s| self.rotations.apply(s, row, norm, key, &mut scratch.key));
                layout.put(cell, place, &scratch.key, value, &mut scratch.bytes);
            }
        });
    }
}
