//! Attention over a paged KV cache, for prefill, decode, trees of guesses and encoders alike.
//!
//! The query heads that share a KV head are rows of one tile, so a page is read once for all of them. A query attends
//! to fixed spans of positions one by one and merges them in order, which gives the same bits whether one thread walks
//! the spans or several share them, and however the sequence was cut into steps.

mod batch;
mod cache;
mod group;
mod plan;
mod rope;
mod softmax;
mod store;
#[cfg(test)]
mod tests;

use std::io;

use batch::Batch;
pub use batch::Chunk;
use cache::Cache;
pub use cache::PAGE_TOKENS;
use group::{Context, Workspace};
use plan::Plan;
use rope::Rotations;

use super::disjoint::Disjoint;
use super::simd::with_simd;
use super::{Cpu, Floats, Norm, Operand};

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

/// The size of a cache.
#[derive(Clone, Copy, Default)]
pub struct Capacity {
    /// Pages. Memory is backed only around those in use, so low numbers should be used first.
    pub pages: usize,
    /// The most tokens that have [parents](Chunk::parents) in one step.
    pub guesses: usize,
    /// The most in one chunk.
    pub chunk_guesses: usize,
}

/// Which tokens get a row of output. The keys and values of all are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    /// Every token.
    All,
    /// Those that their chunks keep.
    Kept,
}

/// The tokens that a query attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    /// Its own and all before it.
    Causal,
    /// The last so many of those.
    Window(usize),
    /// All up to the end of its chunk.
    Whole,
}

/// One layer's attention.
pub struct Layer<'a> {
    /// Its number.
    pub index: usize,
    /// The norms of query heads and of key heads, applied before the rotation.
    pub head_norms: Option<[Norm<'a>; 2]>,
    /// What a query sees.
    pub sight: Sight,
    /// The rows to compute.
    pub rows: Rows,
}

/// A KV cache, and the step that is being added to it.
pub struct PagedAttention {
    cache: Cache,
    query_groups: Vec<usize>,
    head_dim: usize,
    rotations: Rotations,
    batch: Batch,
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
    /// Reserves a cache.
    pub fn new(cpu: &Cpu, heads: Heads, capacity: Capacity) -> io::Result<Self> {
        let spare_pages = capacity.guesses * batch::branch_pages(capacity.chunk_guesses);
        Ok(Self {
            cache: Cache::new(cpu.dtype, &heads, capacity.pages, spare_pages)?,
            query_groups: heads.query_groups,
            head_dim: 2 * heads.frequencies.len(),
            rotations: Rotations::new(heads.frequencies, heads.rope_scale),
            batch: Batch::default(),
            plan: Plan::default(),
            partials: Floats::default(),
            scratch: (0..cpu.pool.threads()).map(|_| Scratch::default()).collect(),
        })
    }

    /// Starts a step whose rows are the tokens of `chunks`, in order. Each is rotated by its entry in `positions`.
    ///
    /// # Panics
    /// If a chunk lacks a page, or two chunks would write to the same one.
    pub fn begin<'a>(&mut self, cpu: &Cpu, chunks: &mut dyn Iterator<Item = Chunk<'a>>, positions: &[u32]) {
        self.batch.clear();
        chunks.for_each(|chunk| self.batch.add(&self.cache.layout, &chunk));
        assert_eq!(positions.len(), self.batch.rows);
        self.batch.runs.sort_unstable_by_key(|run| run.to.page);
        assert!(self.batch.runs.is_sorted_by(|a, b| a.to.page < b.to.page), "a step writes one KV page twice");
        self.rotations.compute(&cpu.pool, positions);
    }

    /// Stores the keys and values of `qkv`, whose rows are queries, keys and values, and writes each query's attention.
    pub fn attend(&mut self, cpu: &Cpu, layer: &Layer<'_>, qkv: &[f32], out: &mut Operand) {
        let query_width = self.query_groups.iter().sum::<usize>() * self.head_dim;
        let qkv_width = query_width + 2 * self.query_groups.len() * self.head_dim;
        assert_eq!(qkv.len(), self.batch.rows * qkv_width);
        self.store(cpu, layer, &qkv[query_width..], qkv_width);
        self.graft(cpu, layer.index);

        self.plan.make(&self.batch.sequences, &self.query_groups, layer, cpu.pool.threads());
        let (cache, rotations, tables, plan) = (&self.cache, &self.rotations, &self.batch.tables, &self.plan);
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
}
