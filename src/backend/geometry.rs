//! The sizes that a backend is built for.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::DType;

/// What a stack of layers does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Runs steps, with causal attention over a KV cache.
    Decoder,
    /// Encodes tiles of `max_len` rows, up to `max_seqs` at once. A row attends to all of its tile. There is no rope,
    /// no vocabulary and nothing to keep between layers, and pages are not allocated.
    Encoder,
}

/// The shape of one rank's shard of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Geometry {
    /// What it does.
    pub role: Role,
    /// The type of weights, of the KV cache and of the inputs of products. Sums and the residual stream are f32.
    pub dtype: DType,
    /// This rank's layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width of one head.
    pub head_dim: usize,
    /// For each of this rank's KV heads, how many of this rank's query heads read it. Both are in order.
    pub query_groups: Vec<usize>,
    /// This rank's MLP columns.
    pub mlp: usize,
    /// This rank's tokens. The ranks' ranges are not empty, and follow each other in rank order.
    pub vocab: Range<usize>,
    /// The rotation of queries and keys.
    pub rope: Rope,
}

impl Geometry {
    /// This rank's query heads.
    pub fn query_heads(&self) -> usize {
        self.query_groups.iter().sum()
    }

    /// This rank's KV heads.
    pub fn kv_heads(&self) -> usize {
        self.query_groups.len()
    }

    /// The width of a row of queries, then keys, then values.
    pub fn qkv_width(&self) -> usize {
        (self.query_heads() + 2 * self.kv_heads()) * self.head_dim
    }

    /// The bytes that one token takes in this rank's KV cache, over all layers.
    pub(crate) fn kv_bytes_per_token(&self) -> usize {
        self.layers * 2 * self.kv_heads() * self.head_dim * self.dtype.size()
    }
}

/// Rotary position embedding: elements `i` and `i + head_dim / 2` turn by `position × frequencies[i]`, an f32 product.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, for each of `head_dim / 2` pairs.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine.
    pub scale: f32,
}

/// The bounds that every step keeps to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Slots, and so the feeds in one step.
    pub max_seqs: usize,
    /// The tokens in one step. At least `max_seqs`.
    pub max_step_tokens: usize,
    /// The rows of logits in one step. From `max_seqs` to `max_step_tokens`.
    pub max_picks: usize,
    /// The tokens in one sequence, with its drafts.
    pub max_len: usize,
}
