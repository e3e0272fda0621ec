//! What a scheduler is built with.

use serde::{Deserialize, Serialize};

use crate::backend::{Limits, MAX_DRAFTS};
use crate::sampling::MAX_LOGPROBS;

/// The size of the KV cache.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Capacity {
    /// Pages. They hold at least one sequence of the greatest length. A draft model has as many of its own.
    pub pages: usize,
    /// The tokens in a page.
    pub page_tokens: usize,
    /// The most pages to keep for later requests while no sequence uses them. 0 turns the context cache off.
    pub cached_pages: usize,
}

/// What a replica's ranks can do.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Terms {
    /// The bounds of a step, for the draft model too.
    pub limits: Limits,
    /// The KV cache.
    pub capacity: Capacity,
    /// Pipeline stages. With several, a sequence cannot be fed a token that the leader has not seen.
    pub stages: usize,
    /// The most steps that may be submitted and not collected. At least `stages`.
    pub steps_in_flight: usize,
}

/// Which model runs a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Model {
    /// The one that answers.
    Target,
    /// The one that drafts. It has its own slots and pages, numbered as the target's, no adapters and one stage.
    Draft,
}

/// Where drafts come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DraftSource {
    /// What followed the latest tokens earlier in the sequence.
    Ngram,
    /// A smaller model with the same tokenizer: a folder or a Hugging Face id.
    Model(String),
}

/// Speculative decoding. The answers are those of plain decoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecDecodeDraftingConfig {
    /// Where drafts come from.
    pub source: DraftSource,
    /// The most guesses at one token. 1 drafts a chain, and more a tree.
    pub drafting_top_k: usize,
    /// The most tokens to guess ahead.
    pub drafting_step: usize,
    /// The most tokens of one sequence to verify in a step, its last known token included.
    pub verify_size: usize,
    /// Whether to draft only as much as is likely to save time. If not, drafts are as long as the limits allow.
    pub adaptive: bool,
}

impl SpecDecodeDraftingConfig {
    /// The defaults for a source.
    pub fn new(source: DraftSource) -> Self {
        Self { source, drafting_top_k: 1, drafting_step: 7, verify_size: 8, adaptive: true }
    }

    /// Says which value is out of range, if any.
    pub fn check(&self) -> Result<(), String> {
        let ranges = [
            ("drafting_top_k", self.drafting_top_k, 1..=MAX_DRAFTS.min(MAX_LOGPROBS)),
            ("drafting_step", self.drafting_step, 1..=MAX_DRAFTS),
            ("verify_size", self.verify_size, 2..=MAX_DRAFTS + 1),
        ];
        match ranges.iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => {
                Err(format!("{name} is {value}, but must be from {} to {}", range.start(), range.end()))
            }
            None if self.source == DraftSource::Model(String::new()) => {
                Err("the draft model's name is empty; give a folder or a Hugging Face id".into())
            }
            None => Ok(()),
        }
    }
}
