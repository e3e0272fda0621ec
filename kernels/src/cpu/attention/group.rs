//! The attention of one group of queries: scores, weights and weighted values, a span at a time.

use std::ops::Range;

use super::cache::Cache;
use super::plan::{Group, Plan, Query, SPAN_PAGES};
use super::rope::Rotations;
use super::{Layer, PAGE_TOKENS, softmax};
use crate::cpu::memory::Floats;
use crate::cpu::operand::{Operand, Tile, Writer};
use crate::cpu::simd::{LANES, Lanes, Simd, prefetch_all};
use crate::cpu::tile::{self, Ahead, Strips};
use crate::cpu::{Arithmetic, block};

/// What every task of a layer reads.
pub(super) struct Context<'a> {
    pub(super) arithmetic: Arithmetic,
    pub(super) layer: &'a Layer<'a>,
    pub(super) plan: &'a Plan,
    pub(super) cache: &'a Cache,
    pub(super) rotations: &'a Rotations,
    pub(super) tables: &'a [u32],
    pub(super) qkv: &'a [f32],
    pub(super) qkv_width: usize,
    pub(super) head_dim: usize,
}

/// One thread's working memory.
#[derive(Default)]
pub(super) struct Workspace {
    head: Floats,
    queries: Operand,
    tile: TileWorkspace,
    /// The pieces of the cache to prefetch during the current span.
    ahead: Vec<usize>,
    /// The layer and the task whose first span has been prefetched.
    prefetched: Option<(usize, usize)>,
}

#[derive(Default)]
struct TileWorkspace {
    scores: Floats,
    weights: Operand,
    later: Floats,
}

/// Splits off the pieces that a product of `segments` segments will prefetch.
#[inline(always)]
fn take<'a>(pieces: &mut &'a [usize], segments: usize) -> Ahead<'a> {
    let starts = pieces.split_off(..segments).unwrap_or_default();
    Ahead { starts, pace: if starts.is_empty() { 0 } else { LANES } }
}

impl Context<'_> {
    /// The vectors in a partial.
    pub(super) fn partial_len(&self) -> usize {
        self.head_dim.div_ceil(LANES).next_multiple_of(2) + softmax::TAIL
    }

    /// Sets `partials` to the attention of each of the task's queries over its spans.
    ///
    /// While it works on a span it prefetches the next, and at the end the first of the following task.
    #[inline(always)]
    pub(super) fn attend<S: Simd>(&self, s: S, task: usize, work: &mut Workspace, partials: &mut [Lanes]) {
        let (group, spans) = self.plan.task(task);
        if work.prefetched != Some((self.layer.index, task)) {
            self.list_span(group, spans.start, &mut work.ahead);
            self.fetch(&work.ahead);
        }
        self.stage_queries(s, group, work);
        let partial_len = self.partial_len();
        partials.chunks_mut(partial_len).for_each(softmax::clear);
        for span in spans.clone() {
            work.ahead.clear();
            if span + 1 < spans.end {
                self.list_span(group, span + 1, &mut work.ahead);
            } else if task + 1 < self.plan.tasks() {
                let (next, spans) = self.plan.task(task + 1);
                self.list_span(next, spans.start, &mut work.ahead);
            }
            let mut ahead = &work.ahead[..];
            for index in 0..work.queries.tiles() {
                let queries = work.queries.tile(index);
                let partials = &mut partials[queries.rows.start * partial_len..];
                self.extend(s, group, &queries, span, &mut ahead, &mut work.tile, partials);
            }
            self.fetch(ahead);
        }
        work.prefetched = Some((self.layer.index, task + 1));
    }

    /// Extends the `partials` of a tile of queries by one span.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "they are borrowed apart from one workspace")]
    fn extend<S: Simd>(
        &self,
        s: S,
        group: &Group,
        queries: &Tile<'_>,
        span: usize,
        ahead: &mut &[usize],
        work: &mut TileWorkspace,
        partials: &mut [Lanes],
    ) {
        let Self { arithmetic, cache, head_dim, .. } = *self;
        let (layout, partial_len, rows) = (cache.layout, self.partial_len(), queries.rows.clone());
        let (words, dtype, block) = (&*cache.words, layout.dtype, block::words(layout.dtype));
        let cell = |page| layout.cell(page, self.layer.index, group.kv_head);
        let seen = group.pages(rows.clone(), span);
        if seen.is_empty() {
            return;
        }
        let (first, pages) = (seen.start * PAGE_TOKENS, &self.tables[group.table..][seen]);

        // An odd page out is multiplied twice, and its second result ignored. So is an odd block of values.
        let scores = work.scores.vectors(rows.len() * SPAN_PAGES);
        for (at, pair) in (0..).step_by(2).zip(pages.chunks(2)) {
            let starts = [pair[0], pair[pair.len() - 1]].map(cell);
            let ahead = take(ahead, queries.segments);
            let strips = Strips { words, dtype, starts, stride: block, order: None, ahead };
            tile::multiply(arithmetic.set, queries, &strips, &mut scores[at..], SPAN_PAGES);
        }

        let weights = work.weights.rewrite(arithmetic, rows.len(), pages.len() * PAGE_TOKENS);
        let later = work.later.vectors(rows.len() * partial_len);
        let places = scores.chunks_mut(SPAN_PAGES).zip(later.chunks_mut(partial_len)).zip(weights.tile_rows(0));
        for (query, ((scores, later), row)) in rows.zip(places) {
            let Range { start, end } = group.query(query).visible;
            let visible = start.saturating_sub(first)..end.saturating_sub(first);
            // SAFETY: the operand is this thread's own.
            let tail = unsafe { softmax::weigh(s, &mut scores[..pages.len()], visible, &weights, row) };
            later[partial_len - softmax::TAIL..].copy_from_slice(&tail);
        }

        let (weights, blocks) = (work.weights.tile(0), head_dim.div_ceil(LANES));
        for at in (0..blocks).step_by(2) {
            let starts = [at, (at + 1).min(blocks - 1)].map(|at| cell(0) + layout.half_cell + at * block);
            let ahead = take(ahead, weights.segments);
            let strips = Strips { words, dtype, starts, stride: layout.cell_words(), order: Some(pages), ahead };
            tile::multiply(arithmetic.set, &weights, &strips, &mut later[at..], partial_len);
        }

        for (partial, later) in partials.chunks_mut(partial_len).zip(later.chunks(partial_len)) {
            softmax::merge(s, partial, later);
        }
    }

    /// Lists what a group reads in a span, in pieces of two blocks: as much as one segment of a product prefetches.
    fn list_span(&self, group: &Group, span: usize, pieces: &mut Vec<usize>) {
        let layout = self.cache.layout;
        pieces.clear();
        for &page in &self.tables[group.table..][group.pages(0..group.len(), span)] {
            let cell = layout.cell(page, self.layer.index, group.kv_head);
            pieces.extend((cell..cell + layout.cell_words()).step_by(2 * block::words(layout.dtype)));
        }
    }

    fn fetch(&self, pieces: &[usize]) {
        let len = 2 * block::words(self.cache.layout.dtype);
        pieces.iter().for_each(|&start| prefetch_all(&self.cache.words[start..][..len]));
    }

    #[inline(always)]
    fn stage_queries<S: Simd>(&self, s: S, group: &Group, work: &mut Workspace) {
        let head_dim = self.head_dim;
        let (norm, scale) = (self.layer.head_norms.map(|[query, _]| query), 1.0 / (head_dim as f32).sqrt());
        let queries = work.queries.rewrite(self.arithmetic, group.len(), head_dim);
        work.head.resize(head_dim);
        let head = |query: &Query| &self.qkv[query.row * self.qkv_width + query.head * head_dim..][..head_dim];
        (0..group.len()).for_each(|index| prefetch_all(head(&group.query(index))));
        for index in 0..group.len() {
            let query = group.query(index);
            self.rotations.apply(s, query.row, norm, head(&query), &mut work.head);
            // SAFETY: the operand is this thread's own.
            unsafe { queries.store_scaled(s, index, 0, &work.head, scale) };
        }
    }

    /// Normalizes the group's `partials`, which cover all its spans, into `out`.
    ///
    /// # Safety
    /// No other thread finishes this group.
    #[inline(always)]
    pub(super) unsafe fn finish<S: Simd>(&self, s: S, group: &Group, partials: &[Lanes], out: &Writer<'_>) {
        for (index, partial) in partials.chunks(self.partial_len()).enumerate() {
            let (query, (values, scale)) = (group.query(index), softmax::result(s, partial));
            // SAFETY: a query belongs to one group, and has these columns of its row to itself.
            unsafe { out.store_scaled(s, query.out_row, query.head * self.head_dim, &values[..self.head_dim], scale) };
        }
    }
}
