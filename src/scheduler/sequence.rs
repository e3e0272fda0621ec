//! A request, as the scheduler takes it.

use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;

use crate::sampling::{Constraint, SamplingParams, SequenceSampling};
use crate::{Adapter, RequestId, SessionId, Token};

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
    /// The points at which the prompt's hidden states are wanted. See [`crate::backend::Feed::observed`].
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

    /// The rope positions of some places, or none if the sequence's positions are its places.
    pub(super) fn positions_at(&self, places: Range<usize>) -> Vec<u32> {
        let Some(&last) = self.positions.last() else { return Vec::new() };
        let continued = |place: usize| last + (place + 1 - self.positions.len()) as u32;
        places.map(|place| self.positions.get(place).copied().unwrap_or_else(|| continued(place))).collect()
    }

    /// The media that have a token among some places.
    pub(super) fn media_at(&self, places: Range<usize>) -> impl Iterator<Item = &Media> {
        let first = self.media.partition_point(|media| media.places.end <= places.start);
        let reached = self.media[first..].iter().take_while(move |media| media.places.start < places.end);
        reached.filter(|media| !media.places.is_empty())
    }

    /// Adds a token to the answer, and says whether it was the last.
    pub(super) fn push(&mut self, token: Token) -> Option<FinishReason> {
        self.tokens.push(token);
        if self.stop_tokens.contains(&token) {
            return Some(FinishReason::Stop);
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.advance(token);
        }
        (self.tokens.len() == self.max_len).then_some(FinishReason::Length)
    }
}
