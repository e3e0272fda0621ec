//! The unit of work that the leader broadcasts, which is what changed since the last one, and its outcome.
//!
//! A token's *place* is its index in its sequence's KV cache. Its *position* is what rope turns it by. They differ
//! only for drafts, and after a pruned image.

use serde::{Deserialize, Serialize};

use crate::sampling::{Pick, Picking, Sampled, SequenceSampling};
use crate::{Adapter, Page, Slot, Token};

/// One forward pass and its sampling. Prefill, decode and verification are the same thing: a step feeds each sequence
/// some tokens, and asks for logits at some of them. Its parts apply in the order of its fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// What became of earlier drafts.
    pub accepted: Vec<Acceptance>,
    /// Sequences that take a slot with this step. Whatever the slot held is forgotten.
    pub admitted: Vec<Admission>,
    /// Page-table entries to set. They cover the tokens fed, and name each entry once.
    pub pages: Vec<PageGrant>,
    /// At least one feed, and at most one for each slot.
    pub feeds: Vec<Feed>,
    /// Whether sampling waits for [`Backend::constrain`](super::Backend::constrain).
    pub masked: bool,
}

/// The result of a slot's last [`Sample::Trials`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acceptance {
    /// The sequence.
    pub slot: Slot,
    /// Tokens that have joined the answer, for the penalties to count.
    pub tokens: Vec<Token>,
    /// Keys and values to copy from one place to a lower one, in order, in every layer. A chain needs none.
    pub moves: Vec<(u32, u32)>,
}

/// A sequence that takes a slot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    /// The slot.
    pub slot: Slot,
    /// How it picks tokens.
    pub sampling: SequenceSampling,
    /// The low-rank deltas that its rows get.
    pub adapter: Option<Adapter>,
}

/// One entry of a slot's page table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageGrant {
    /// The sequence.
    pub slot: Slot,
    /// The entry: the page holds the places from `index × PAGE_TOKENS`.
    pub index: u32,
    /// The page. Slots may share a page that earlier steps have filled. Places not yet fed are arbitrary, NaN included.
    pub page: Page,
}

/// The next tokens of one sequence. Its rows are the input's tokens, then the drafts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feed {
    /// The sequence.
    pub slot: Slot,
    /// The place of the first token. All before it are in the cache; whatever is there from it on is replaced.
    pub start: u32,
    /// The tokens.
    pub input: Input,
    /// What to sample after them.
    pub sample: Sample,
    /// The position of each input token. If empty, positions are places.
    pub positions: Vec<u32>,
    /// Input rows that start from given values rather than from their token's embedding.
    pub embedded: Vec<Embedded>,
    /// For each of the first rows, the token after it, whose log-probability is wanted. The slot has `logprobs` set,
    /// and the row that samples is not among these.
    pub scored: Vec<Token>,
    /// The points at which to report the input rows' residual stream: 0 is after the embedding, `n` after `n` layers.
    pub observed: Vec<u32>,
}

/// Where a feed's tokens come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    /// One or more tokens that the leader knows.
    Given(Vec<Token>),
    /// The token of this slot's last [`Sample::Next`], which the leader may not have seen yet. Not in a pipeline.
    LastSampled,
}

/// What follows a feed's input.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sample {
    /// More of the prompt, in a later step.
    Nothing,
    /// The next token, which the slot remembers and counts in its penalties.
    Next,
    /// The token after the input, and the token after each of at most [`MAX_DRAFTS`] drafts. The slot neither
    /// remembers nor counts them.
    Trials(Vec<Draft>),
}

/// The most drafts in one feed.
pub const MAX_DRAFTS: usize = 63;

/// A guess at a later token. Drafts take the places after the input in order. Each sees the sequence up to the end of
/// the input, its ancestors and itself, as if they were consecutive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Draft {
    /// The guess.
    pub token: Token,
    /// The earlier draft that it follows, or `None` if it follows the input.
    pub parent: Option<u32>,
}

/// Consecutive rows of a feed that come from an encoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Embedded {
    /// The first row, within the feed.
    pub row: u32,
    /// Whole rows of the residual stream.
    pub values: Vec<f32>,
}

/// What a step gives back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// One for each of the step's [picks](Step::picks). Empty in a pipeline's earlier stages.
    pub sampled: Vec<Sampled>,
    /// What the feeds asked to observe in this stage. Only the first rank of a tensor group has them.
    pub observations: Vec<Observation>,
}

/// The residual stream of one feed's input rows at one point.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    /// The feed's sequence.
    pub slot: Slot,
    /// One of its [`observed`](Feed::observed) points.
    pub point: u32,
    /// The rows.
    pub values: Vec<f32>,
}

impl Feed {
    /// A feed of tokens at their own places, which asks for nothing but `sample`.
    pub fn new(slot: Slot, start: u32, input: Input, sample: Sample) -> Self {
        Self { slot, start, input, sample, positions: vec![], embedded: vec![], scored: vec![], observed: vec![] }
    }

    /// How many tokens the input has.
    pub(crate) fn input_len(&self) -> usize {
        match &self.input {
            Input::Given(tokens) => tokens.len(),
            Input::LastSampled => 1,
        }
    }

    /// The drafts after the input.
    pub fn drafts(&self) -> &[Draft] {
        match &self.sample {
            Sample::Trials(drafts) => drafts,
            Sample::Nothing | Sample::Next => &[],
        }
    }

    /// How many rows the feed has.
    pub fn tokens(&self) -> usize {
        self.input_len() + self.drafts().len()
    }

    /// The place after the input: that of the token sampled, and of the first draft.
    pub fn end(&self) -> u32 {
        self.start + self.input_len() as u32
    }

    /// A draft and its ancestors, nearest first.
    pub(crate) fn ancestry(&self, draft: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(draft), |&draft| self.drafts()[draft].parent.map(|parent| parent as usize))
    }

    /// The position of each row.
    pub(crate) fn row_positions(&self) -> impl Iterator<Item = u32> {
        let input = move |row: usize| self.positions.get(row).copied().unwrap_or(self.start + row as u32);
        let last = input(self.input_len() - 1);
        let drafts = (0..self.drafts().len()).map(move |draft| last + self.ancestry(draft).count() as u32);
        (0..self.input_len()).map(input).chain(drafts)
    }

    /// The rows that need logits, in order, each with what to do with them.
    pub fn picks(&self) -> impl Iterator<Item = (usize, Pick)> {
        let pick = move |position, picking| Pick { slot: self.slot, position, picking };
        let scores = (self.scored.iter().enumerate())
            .map(move |(row, &token)| (row, pick(self.start + row as u32 + 1, Picking::Score(token))));
        let next = match self.sample {
            Sample::Nothing => None,
            Sample::Next => Some(Picking::Next),
            Sample::Trials(_) => Some(Picking::Trial(Vec::new())),
        };
        let trials = (0..self.drafts().len()).map(move |draft| {
            let mut path: Vec<_> = self.ancestry(draft).map(|draft| self.drafts()[draft].token).collect();
            path.reverse();
            (self.input_len() + draft, pick(self.end() + path.len() as u32, Picking::Trial(path)))
        });
        scores.chain(next.map(|picking| (self.input_len() - 1, pick(self.end(), picking)))).chain(trials)
    }
}

impl Step {
    /// How many rows there are in all.
    pub fn tokens(&self) -> usize {
        self.feeds.iter().map(Feed::tokens).sum()
    }

    /// The picks of all feeds, in order.
    pub fn picks(&self) -> impl Iterator<Item = Pick> {
        self.feeds.iter().flat_map(Feed::picks).map(|(_, pick)| pick)
    }
}
