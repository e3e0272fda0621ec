//! What the slots remember between steps, and the rows of the current step.

use std::iter::repeat_n;
use std::ops::Range;

use rankwise_kernels::cpu::Chunk;

use crate::backend::{Admission, Feed, Input, PageGrant, Step};
use crate::sampling::{Pick, Picking, Sampled};
use crate::{Adapter, Slot, Token};

#[derive(Default)]
pub(super) struct Batch {
    slots: Vec<SlotState>,
    feeds: Vec<FeedRows>,
    /// Each row's token.
    pub(super) tokens: Vec<Token>,
    /// Each row's position.
    pub(super) positions: Vec<u32>,
    /// The parents of all feeds' drafts.
    parents: Vec<Option<u32>>,
    /// What to do with each row of logits.
    pub(super) picks: Vec<Pick>,
    /// The row of each pick.
    pub(super) picked_rows: Vec<usize>,
}

#[derive(Clone)]
struct SlotState {
    pages: Vec<u32>,
    adapter: Option<Adapter>,
    last_sampled: Token,
}

/// Where one feed lies among the step's rows.
pub(super) struct FeedRows {
    pub(super) slot: Slot,
    /// The rows that it still has.
    pub(super) rows: Range<usize>,
    /// How many of its last rows are needed once the last layer has stored its keys and values.
    kept: usize,
    pub(super) input_len: usize,
    pub(super) observed: Vec<u32>,
    parents: Range<usize>,
    picks: Range<usize>,
}

impl Batch {
    pub(super) fn new(slots: usize) -> Self {
        let empty = SlotState { pages: Vec::new(), adapter: None, last_sampled: Token(0) };
        Self { slots: vec![empty; slots], ..Self::default() }
    }

    /// A slot's page table.
    pub(super) fn pages(&self, slot: Slot) -> &[u32] {
        &self.slots[slot.index()].pages
    }

    pub(super) fn feeds(&self) -> &[FeedRows] {
        &self.feeds
    }

    /// Applies a step's admissions and grants to the slots, and lays out its rows.
    pub(super) fn begin(&mut self, step: &Step) {
        for &Admission { slot, adapter, .. } in &step.admitted {
            self.slots[slot.index()].pages.clear();
            self.slots[slot.index()].adapter = adapter;
        }
        for &PageGrant { slot, index, page } in &step.pages {
            let (pages, index) = (&mut self.slots[slot.index()].pages, index as usize);
            pages.resize(pages.len().max(index + 1), u32::MAX);
            pages[index] = page.0;
        }
        self.feeds.clear();
        self.tokens.clear();
        self.positions.clear();
        self.parents.clear();
        self.picks.clear();
        self.picked_rows.clear();
        step.feeds.iter().for_each(|feed| self.add(feed));
    }

    fn add(&mut self, feed: &Feed) {
        let (row, parent, pick) = (self.tokens.len(), self.parents.len(), self.picks.len());
        match &feed.input {
            Input::Given(tokens) => self.tokens.extend(tokens),
            Input::LastSampled => self.tokens.push(self.slots[feed.slot.index()].last_sampled),
        }
        self.tokens.extend(feed.drafts().iter().map(|draft| draft.token));
        self.positions.extend(feed.row_positions());
        self.parents.extend(feed.drafts().iter().map(|draft| draft.parent));
        for (picked, pick) in feed.picks() {
            self.picked_rows.push(row + picked);
            self.picks.push(pick);
        }
        let end = self.tokens.len();
        let first_kept = if feed.observed.is_empty() { self.picked_rows.get(pick).copied() } else { Some(row) };
        self.feeds.push(FeedRows {
            slot: feed.slot,
            rows: row..end,
            kept: end - first_kept.unwrap_or(end),
            input_len: feed.input_len(),
            observed: feed.observed.clone(),
            parents: parent..self.parents.len(),
            picks: pick..self.picks.len(),
        });
    }

    /// The step's feeds, as attention takes them.
    pub(super) fn chunks<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = Chunk<'a>> {
        step.feeds.iter().zip(&self.feeds).map(|(feed, rows)| Chunk {
            start: feed.start as usize,
            tokens: feed.tokens(),
            pages: self.pages(feed.slot),
            kept: rows.kept,
            parents: &self.parents[rows.parents.clone()],
        })
    }

    /// Closes up the rows of `residual` that are kept, and returns their number.
    pub(super) fn drop_rows(&mut self, residual: &mut [f32], width: usize) -> usize {
        let mut end = 0;
        for feed in &mut self.feeds {
            let first = feed.rows.end - feed.kept;
            residual.copy_within(first * width..feed.rows.end * width, end * width);
            self.picked_rows[feed.picks.clone()].iter_mut().for_each(|row| *row -= first - end);
            feed.rows = end..end + feed.kept;
            end += feed.kept;
        }
        end
    }

    /// Sets `rows` to the adapter of each row, or to nothing if none has one.
    pub(super) fn row_adapters(&self, rows: &mut Vec<Option<usize>>) {
        self.adapters(rows, |feed| feed.rows.len());
    }

    /// The same for each pick.
    pub(super) fn pick_adapters(&self, rows: &mut Vec<Option<usize>>) {
        self.adapters(rows, |feed| feed.picks.len());
    }

    fn adapters(&self, rows: &mut Vec<Option<usize>>, count: impl Fn(&FeedRows) -> usize) {
        let adapter = |feed: &FeedRows| self.slots[feed.slot.index()].adapter.map(Adapter::index);
        rows.clear();
        if self.feeds.iter().any(|feed| adapter(feed).is_some()) {
            rows.extend(self.feeds.iter().flat_map(|feed| repeat_n(adapter(feed), count(feed))));
        }
    }

    /// Keeps each next token as its slot's next input.
    pub(super) fn record(&mut self, outcomes: &[Sampled]) {
        for (pick, outcome) in self.picks.iter().zip(outcomes).filter(|(pick, _)| pick.picking == Picking::Next) {
            self.slots[pick.slot.index()].last_sampled = match outcome {
                Sampled::Token(token, _) => *token,
                Sampled::Failed => Token(0),
            };
        }
    }
}
