//! The unit of work that the leader broadcasts: what changed since the last step.

use serde::{Deserialize, Serialize};

use crate::sampling::SequenceSampling;
use crate::{Page, Slot, Token};

/// One forward pass and its sampling. Prefill and decode are the same thing: a step feeds each sequence some tokens.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Sequences that take a slot with this step. Whatever the slot held is forgotten.
    pub admitted: Vec<(Slot, SequenceSampling)>,
    /// Page-table entries to set, after the admissions. They cover the tokens fed, and name each entry once.
    pub pages: Vec<PageGrant>,
    /// At least one feed, and at most one for each slot.
    pub feeds: Vec<Feed>,
}

/// One entry of a slot's page table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageGrant {
    /// The sequence.
    pub slot: Slot,
    /// The page's place in the sequence: it holds the positions from `index × PAGE_TOKENS`.
    pub index: u32,
    /// The page. Its old contents are arbitrary, NaN included.
    pub page: Page,
}

/// The next tokens of one sequence.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feed {
    /// The sequence.
    pub slot: Slot,
    /// The position of the first token. All before it are in the cache.
    pub start: u32,
    /// The tokens.
    pub input: Input,
    /// Whether to sample the token that follows them.
    pub sample: bool,
}

/// Where a feed's tokens come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    /// One or more tokens that the leader knows.
    Given(Vec<Token>),
    /// The token that this slot sampled last, which the leader may not have seen yet.
    LastSampled,
}

impl Feed {
    /// How many tokens are fed.
    pub fn tokens(&self) -> usize {
        match &self.input {
            Input::Given(tokens) => tokens.len(),
            Input::LastSampled => 1,
        }
    }

    /// The position after the last token fed: that of the token sampled.
    pub fn end(&self) -> u32 {
        self.start + self.tokens() as u32
    }
}

impl Step {
    /// How many tokens are fed in all.
    pub fn tokens(&self) -> usize {
        self.feeds.iter().map(Feed::tokens).sum()
    }
}
