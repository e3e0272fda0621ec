//! One sequence, waiting or running.

use serde::Serialize;

use crate::backend::{Feed, Input, PageGrant};
use crate::sampling::{SamplingParams, SequenceSampling};
use crate::{Page, Slot, Token};

/// Names a request within one runtime. Ids are unique and increasing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    /// An end-of-sequence token, a stop token or a stop string.
    Stop,
    /// The request's limit on tokens, or the model's.
    Length,
}

/// A validated request, with its answer so far.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// The request.
    pub id: RequestId,
    /// The prompt, then the answer.
    pub tokens: Vec<Token>,
    /// The length of the prompt: at least 1.
    pub prompt_len: usize,
    /// The length at which the answer is cut: more than `prompt_len`.
    pub max_len: usize,
    /// The tokens that end the answer.
    pub stop_tokens: Vec<Token>,
    /// How tokens are picked.
    pub params: SamplingParams,
}

impl Sequence {
    pub(super) fn sampling(&self) -> SequenceSampling {
        SequenceSampling {
            params: self.params.clone(),
            stop_tokens: self.stop_tokens.clone(),
            prompt_len: self.prompt_len as u32,
            history: if self.params.has_penalties() { self.tokens.clone() } else { Vec::new() },
        }
    }
}

/// A sequence that holds a slot.
pub(super) struct Running {
    pub sequence: Sequence,
    pub slot: Slot,
    pub pages: Vec<Page>,
    /// The positions that planned steps put in the cache.
    fed: usize,
    /// The tokens that steps in flight are sampling.
    unseen: usize,
}

impl Running {
    pub fn new(sequence: Sequence, slot: Slot) -> Self {
        Self { sequence, slot, pages: Vec::new(), fed: 0, unseen: 0 }
    }

    /// The positions to have in the cache before the next token can be sampled. The last of all is never fed.
    fn wanted(&self) -> usize {
        (self.sequence.tokens.len() + self.unseen).min(self.sequence.max_len - 1)
    }

    pub fn pages_short(&self, page_tokens: usize) -> usize {
        self.wanted().div_ceil(page_tokens) - self.pages.len()
    }

    /// Takes the pages that it is short of, which `free` must have.
    pub fn take_pages(&mut self, free: &mut Vec<Page>, page_tokens: usize, grants: &mut Vec<PageGrant>) {
        for page in free.drain(free.len() - self.pages_short(page_tokens)..).rev() {
            grants.push(PageGrant { slot: self.slot, index: self.pages.len() as u32, page });
            self.pages.push(page);
        }
    }

    /// Its next tokens, at most `budget`, unless its last token is already being sampled.
    pub fn feed(&mut self, budget: usize) -> Option<Feed> {
        let (start, wanted) = (self.fed, self.wanted());
        if start == wanted {
            return None;
        }
        self.fed = wanted.min(start + budget);
        let known = self.sequence.tokens.get(start..self.fed);
        let input = known.map_or(Input::LastSampled, |tokens| Input::Given(tokens.to_vec()));
        let sample = self.fed == wanted;
        self.unseen += usize::from(sample);
        Some(Feed { slot: self.slot, start: start as u32, input, sample })
    }

    /// Adds a sampled token, and says whether it was the last.
    pub fn accept(&mut self, token: Token) -> Option<FinishReason> {
        self.unseen -= 1;
        self.sequence.tokens.push(token);
        if self.sequence.stop_tokens.contains(&token) {
            Some(FinishReason::Stop)
        } else {
            (self.sequence.tokens.len() == self.sequence.max_len).then_some(FinishReason::Length)
        }
    }
}
