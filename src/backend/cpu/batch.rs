//! What the slots remember between steps, and the rows of the current step.

use rankwise_kernels::cpu::Chunk;

use crate::backend::{Admission, Input, PageGrant, Sample, Step};
use crate::sampling::Sampled;
use crate::{Slot, Token};

pub(super) struct Batch {
    slots: Vec<SlotState>,
    /// Each row's token.
    pub(super) tokens: Vec<Token>,
    /// The last row of each feed that samples.
    pub(super) sampled_rows: Vec<usize>,
    /// The slot of each of those, and the position that it samples.
    pub(super) sampling: Vec<(Slot, u32)>,
}

#[derive(Clone)]
struct SlotState {
    pages: Vec<u32>,
    last_sampled: Token,
}

impl Batch {
    pub(super) fn new(slots: usize) -> Self {
        let slots = vec![SlotState { pages: Vec::new(), last_sampled: Token(0) }; slots];
        Self { slots, tokens: Vec::new(), sampled_rows: Vec::new(), sampling: Vec::new() }
    }

    /// Applies a step's changes to the slots, and lays out its rows.
    pub(super) fn begin(&mut self, step: &Step) {
        for Admission { slot, .. } in &step.admitted {
            self.slots[slot.index()].pages.clear();
        }
        for &PageGrant { slot, index, page } in &step.pages {
            let (pages, index) = (&mut self.slots[slot.index()].pages, index as usize);
            pages.resize(pages.len().max(index + 1), u32::MAX);
            pages[index] = page.0;
        }
        self.tokens.clear();
        self.sampled_rows.clear();
        self.sampling.clear();
        for feed in &step.feeds {
            match &feed.input {
                Input::Given(tokens) => self.tokens.extend(tokens),
                Input::LastSampled => self.tokens.push(self.slots[feed.slot.index()].last_sampled),
            }
            if feed.sample == Sample::Next {
                self.sampled_rows.push(self.tokens.len() - 1);
                self.sampling.push((feed.slot, feed.end()));
            }
        }
    }

    /// The step's feeds, as attention takes them.
    pub(super) fn chunks<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = Chunk<'a>> {
        step.feeds.iter().map(|feed| Chunk {
            start: feed.start as usize,
            tokens: feed.tokens(),
            pages: &self.slots[feed.slot.index()].pages,
            samples: feed.sample == Sample::Next,
        })
    }

    /// Keeps each sampled token as its slot's next input.
    pub(super) fn record(&mut self, outcomes: &[Sampled]) {
        for ((slot, _), outcome) in self.sampling.iter().zip(outcomes) {
            self.slots[slot.index()].last_sampled = match outcome {
                Sampled::Token(token, _) => *token,
                Sampled::Failed => Token(0),
            };
        }
    }
}
