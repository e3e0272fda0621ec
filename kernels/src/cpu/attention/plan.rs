//! Dividing a step's attention into tasks.

use std::ops::Range;

use super::batch::Sequence;
use super::{Layer, PAGE_TOKENS, Rows, Sight};

/// The pages in a *span*. Spans start at multiples of this, and a query's spans are merged in order.
pub(super) const SPAN_PAGES: usize = 8;
const SPAN: usize = SPAN_PAGES * PAGE_TOKENS;
/// The most queries in a group.
const GROUP_QUERIES: usize = 48;
/// With fewer groups than this for each thread, groups are split by span.
const GROUPS_PER_THREAD: usize = 4;
/// The most partials that groups of several tokens may be split into, which bounds their memory.
const MAX_PARTIALS: usize = 1 << 14;

/// Queries that read the same keys and values: some of one sequence's tokens × one KV head's query heads.
pub(super) struct Group {
    pub(super) table: usize,
    pub(super) kv_head: usize,
    heads: Range<usize>,
    /// Numbered token by token, from the token that the next three fields describe.
    queries: Range<usize>,
    row: usize,
    position: usize,
    out_row: usize,
    window: usize,
    /// The place that every query sees up to, at least.
    horizon: usize,
    /// If the group is split, where its partials start: one for each span and query.
    pub(super) partials: Option<usize>,
}

/// One query of a group.
pub(super) struct Query {
    pub(super) row: usize,
    pub(super) out_row: usize,
    pub(super) head: usize,
    pub(super) visible: Range<usize>,
}

impl Group {
    pub(super) fn len(&self) -> usize {
        self.queries.len()
    }

    #[inline]
    pub(super) fn query(&self, index: usize) -> Query {
        let index = self.queries.start + index;
        let (token, head) = (index / self.heads.len(), self.heads.start + index % self.heads.len());
        let end = self.horizon.max(self.position + token + 1);
        Query {
            row: self.row + token,
            out_row: self.out_row + token,
            head,
            visible: end.saturating_sub(self.window)..end,
        }
    }

    /// The pages of a span, by their place in the sequence, that any of `queries` sees.
    #[inline]
    pub(super) fn pages(&self, queries: Range<usize>, span: usize) -> Range<usize> {
        let first = self.query(queries.start).visible.start / PAGE_TOKENS;
        let end = self.query(queries.end - 1).visible.end.div_ceil(PAGE_TOKENS);
        first.max(span * SPAN_PAGES)..end.min((span + 1) * SPAN_PAGES)
    }

    /// The spans that any of the queries sees.
    pub(super) fn spans(&self) -> Range<usize> {
        self.query(0).visible.start / SPAN..self.query(self.len() - 1).visible.end.div_ceil(SPAN)
    }
}

/// One layer's tasks.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) groups: Vec<Group>,
    /// A group and its spans: all of them, or one if it is split.
    tasks: Vec<(usize, Range<usize>)>,
    /// The groups that are split, each with the start of its partials.
    pub(super) split: Vec<(usize, usize)>,
    pub(super) partials: usize,
    pub(super) out_rows: usize,
}

impl Plan {
    pub(super) fn tasks(&self) -> usize {
        self.tasks.len()
    }

    /// A task's group and spans.
    #[inline]
    pub(super) fn task(&self, task: usize) -> (&Group, Range<usize>) {
        let (group, spans) = &self.tasks[task];
        (&self.groups[*group], spans.clone())
    }

    pub(super) fn make(&mut self, sequences: &[Sequence], query_groups: &[usize], layer: &Layer<'_>, threads: usize) {
        self.groups.clear();
        self.out_rows = 0;
        for sequence in sequences {
            let tokens = match layer.rows {
                Rows::All => sequence.rows.len(),
                Rows::Kept => sequence.kept,
            };
            let skipped = sequence.rows.len() - tokens;
            let (window, horizon) = match layer.sight {
                Sight::Causal => (usize::MAX, 0),
                Sight::Window(window) => (window, 0),
                Sight::Whole => (usize::MAX, sequence.start + sequence.rows.len()),
            };
            let mut head = 0;
            for (kv_head, &heads) in query_groups.iter().enumerate() {
                self.groups.extend((0..tokens * heads).step_by(GROUP_QUERIES).map(|first| Group {
                    table: sequence.table,
                    kv_head,
                    heads: head..head + heads,
                    queries: first..(first + GROUP_QUERIES).min(tokens * heads),
                    row: sequence.rows.start + skipped,
                    position: sequence.start + skipped,
                    out_row: self.out_rows,
                    window,
                    horizon,
                    partials: None,
                }));
                head += heads;
            }
            self.out_rows += tokens;
        }

        self.tasks.clear();
        self.split.clear();
        self.partials = 0;
        let scarce = threads > 1 && self.groups.len() < GROUPS_PER_THREAD * threads;
        for (index, group) in self.groups.iter_mut().enumerate() {
            let spans = group.spans();
            let fits = group.len() <= group.heads.len() || self.partials + spans.len() * group.len() <= MAX_PARTIALS;
            if scarce && fits && spans.len() > 1 {
                group.partials = Some(self.partials);
                self.split.push((index, self.partials));
                self.partials += spans.len() * group.len();
                self.tasks.extend(spans.map(|span| (index, span..span + 1)));
            } else {
                self.tasks.push((index, spans));
            }
        }
    }
}
