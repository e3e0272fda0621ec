//! One sequence, waiting or running.

use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

use crate::backend::{Feed, Input, PageGrant, Sample};
use crate::sampling::{Constraint, SamplingParams, SequenceSampling};
use crate::{Adapter, Page, RequestId, SessionId, Slot, Token};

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
    /// The LoRA adapter.
    pub adapter: Option<Adapter>,
    /// Its dealings with the context cache.
    pub reuse: Reuse,
    /// The parts of the prompt that come from an encoder, in order.
    pub media: Vec<Media>,
    /// The rope position of each prompt token, which the answer's continue. If empty, they are the tokens' places.
    pub positions: Vec<u32>,
    /// The points at which the prompt's hidden states are wanted. See [`Feed::observed`].
    pub observed: Vec<u32>,
    /// Whether the log-probabilities of the prompt's tokens are wanted. `params.logprobs` is then set.
    pub scores_prompt: bool,
    /// Whether drafts may be made for it.
    pub speculates: bool,
    /// What the answer must keep to.
    pub constraint: Option<Box<dyn Constraint>>,
}

/// How a sequence uses the context cache.
#[derive(Clone, Debug, Default)]
pub struct Reuse {
    /// Only sequences with the same salt share pages.
    pub salt: Option<String>,
    /// Whether it neither takes pages from the cache nor leaves any there.
    pub bypass: bool,
    /// The session that keeps its pages when it ends, in place of those kept before.
    pub session: Option<SessionId>,
    /// How many of the prompt's first tokens to pin in the cache.
    pub pinned: usize,
}

/// Prompt tokens whose embeddings are given.
#[derive(Clone, Debug)]
pub struct Media {
    /// Their places.
    pub places: Range<usize>,
    /// A row for each.
    pub values: Arc<[f32]>,
    /// A digest that differs whenever the rows do.
    pub key: [u8; 32],
}

impl Sequence {
    /// A sequence that uses no feature, and has no id yet.
    pub fn new(tokens: Vec<Token>, max_len: usize, stop_tokens: Vec<Token>, params: SamplingParams) -> Self {
        Self {
            id: RequestId::default(),
            prompt_len: tokens.len(),
            tokens,
            max_len,
            stop_tokens,
            params,
            adapter: None,
            reuse: Reuse::default(),
            media: Vec::new(),
            positions: Vec::new(),
            observed: Vec::new(),
            scores_prompt: false,
            speculates: true,
            constraint: None,
        }
    }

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
        Some(Feed::new(self.slot, start as u32, input, if sample { Sample::Next } else { Sample::Nothing }))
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
