//! The attention of one group of queries: scores, weights and weighted values, a span at a time.

use std::ops::Range;

use super::cache::Cache;
use super::plan::{Group, SPAN};
use super::rope::Rotations;
use super::{Layer, PAGE_TOKENS, softmax};
use crate::cpu::memory::Floats;
use crate::cpu::operand::{Operand, Writer};
use crate::cpu::simd::{LANES, Lanes, Simd, prefetch};
use crate::cpu::tile::{self, Ahead, Strips};
use crate::cpu::{Arithmetic, block};

const SPAN_PAGES: usize = SPAN / PAGE_TOKENS;

/// What every task of a layer reads.
pub(super) struct Context<'a> {
    pub(super) arithmetic: Arithmetic,
    pub(super) layer: &'a Layer<'a>,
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
    scores: Floats,
    weights: Operand,
    span: Floats,
}

impl Context<'_> {
    /// The vectors in a partial.
    pub(super) fn partial_len(&self) -> usize {
        self.head_dim.div_ceil(LANES).next_multiple_of(2) + softmax::TAIL
    }

    /// Sets `partials` to the attention of each of the group's queries over `spans`.
    #[inline(always)]
    pub(super) fn attend<S: Simd>(
        &self,
        s: S,
        group: &Group,
        spans: Range<usize>,
        work: &mut Workspace,
        partials: &mut [Lanes],
    ) {
        let Self { arithmetic, cache, head_dim, .. } = *self;
        let (layout, partial_len) = (cache.layout, self.partial_len());
        let (words, dtype, block) = (&*cache.words, layout.dtype, block::words(layout.dtype));
        let (keys, table) = (layout.cell(self.layer.index, group.kv_head), &self.tables[group.table..]);
        let values = keys + layout.half_cell;
        let last_page = (group.query(group.len() - 1).visible.end.min(spans.end * SPAN) - 1) / PAGE_TOKENS;
        let fetch = |page: usize, start: usize| {
            if page <= last_page {
                let half = &words[table[page] as usize * layout.page_words + start..][..layout.half_cell];
                half.chunks(LANES).for_each(|line| prefetch(line.as_ptr()));
            }
        };
        let first_page = group.query(0).visible.start.max(spans.start * SPAN) / PAGE_TOKENS;
        (first_page..first_page + 2).for_each(|page| fetch(page, keys));

        self.stage_queries(s, group, work);
        partials.chunks_mut(partial_len).for_each(softmax::clear);
        let ahead = Ahead { from: words.as_ptr(), pace: 0 };
        for span in spans {
            for index in 0..work.queries.tiles() {
                let queries = work.queries.tile(index);
                let rows = queries.rows.clone();
                let first = (group.query(rows.start).visible.start / PAGE_TOKENS).max(span * SPAN_PAGES);
                let end = group.query(rows.end - 1).visible.end.div_ceil(PAGE_TOKENS).min((span + 1) * SPAN_PAGES);
                if first >= end {
                    continue;
                }
                let pages = &table[first..end];

                // An odd page out is multiplied twice, and its second result ignored.
                let scores = work.scores.vectors(rows.len() * SPAN_PAGES);
                for (at, pair) in (0..).step_by(2).zip(pages.chunks(2)) {
                    if index == 0 {
                        for page in first + at..first + at + 2 {
                            fetch(page + 2, keys);
                            fetch(page, values);
                        }
                    }
                    let starts = [pair[0], pair[pair.len() - 1]].map(|page| page as usize * layout.page_words + keys);
                    let strips = Strips { words, dtype, starts, stride: block, order: None, ahead };
                    tile::multiply(arithmetic.set, &queries, &strips, &mut scores[at..], SPAN_PAGES);
                }

                let weights = work.weights.rewrite(arithmetic, rows.len(), pages.len() * PAGE_TOKENS);
                let later = work.span.vectors(rows.len() * partial_len);
                for (row, (scores, later)) in
                    scores.chunks_mut(SPAN_PAGES).zip(later.chunks_mut(partial_len)).enumerate()
                {
                    let Range { start, end } = group.query(rows.start + row).visible;
                    let visible = start.saturating_sub(first * PAGE_TOKENS)..end.saturating_sub(first * PAGE_TOKENS);
                    // SAFETY: the operand is this thread's own.
                    let tail = unsafe { softmax::weigh(s, &mut scores[..pages.len()], visible, &weights, row) };
                    later[partial_len - softmax::TAIL..].copy_from_slice(&tail);
                }

                let (weights, blocks) = (work.weights.tile(0), head_dim.div_ceil(LANES));
                for at in (0..blocks).step_by(2) {
                    let starts = [at, (at + 1).min(blocks - 1)].map(|at| values + at * block);
                    let strips = Strips { words, dtype, starts, stride: layout.page_words, order: Some(pages), ahead };
                    tile::multiply(arithmetic.set, &weights, &strips, &mut later[at..], partial_len);
                }

                for (partial, later) in
                    partials[rows.start * partial_len..].chunks_mut(partial_len).zip(later.chunks(partial_len))
                {
                    softmax::merge(s, partial, later);
                }
            }
        }
    }

    #[inline(always)]
    fn stage_queries<S: Simd>(&self, s: S, group: &Group, work: &mut Workspace) {
        let head_dim = self.head_dim;
        let (norm, scale) = (self.layer.head_norms.map(|[query, _]| query), 1.0 / (head_dim as f32).sqrt());
        let queries = work.queries.rewrite(self.arithmetic, group.len(), head_dim);
        work.head.resize(head_dim);
        for index in 0..group.len() {
            let query = group.query(index);
            let head = &self.qkv[query.row * self.qkv_width + query.head * head_dim..][..head_dim];
            self.rotations.apply(s, query.row, norm, head, &mut work.head);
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
