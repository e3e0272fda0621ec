//! What a sequence asks of the sampler, and what it gets back.

use rankwise_kernels::sampler::mix_seed;
use serde::{Deserialize, Serialize};

use crate::Token;

/// The most alternatives that a position's log-probabilities can list.
pub const MAX_LOGPROBS: usize = 50;

/// How one sequence picks its tokens: its [`SamplingOptions`](crate::runtime::SamplingOptions), with no gaps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct SamplingParams {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(Token, f32)>,
    pub min_tokens: u32,
    pub logprobs: Option<u32>,
}

impl Default for SamplingParams {
    /// The model's own distribution.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            min_tokens: 0,
            logprobs: None,
        }
    }
}

impl SamplingParams {
    /// Whether the tokens so far change the logits.
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

/// The seed of choice or file line `index` under `base`. Its noise is unrelated to that of any other pair.
pub fn derive_seed(base: u64, index: u64) -> u64 {
    // Positions take the low indices of a seed's stream.
    mix_seed(base, !index)
}

/// What a sampler needs to take a sequence up, at its start or after a preemption.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceSampling {
    /// The sequence's options.
    pub params: SamplingParams,
    /// The tokens that `min_tokens` holds back.
    pub stop_tokens: Vec<Token>,
    /// The prompt's length, which is the position of the answer's first token.
    pub prompt_len: u32,
    /// The prompt and the answer so far. Empty unless the options have penalties.
    pub history: Vec<Token>,
}

/// The log-probabilities at one position, from the model's logits before any bias, penalty or temperature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    /// That of the token picked.
    pub logprob: f32,
    /// The most likely tokens, most likely first.
    pub top: Vec<(Token, f32)>,
}

/// The outcome of sampling one position. It is the same on every rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sampled {
    /// The token picked, with log-probabilities if they were asked for.
    Token(Token, Option<Logprobs>),
    /// The logits held a NaN or allowed no token. The slot's next input is token 0.
    Failed,
}
