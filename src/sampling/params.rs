//! What a sequence asks of the sampler, and what it gets back.

use rankwise_kernels::sampler::mix_seed;
use serde::{Deserialize, Serialize};

use crate::Token;

/// The most alternatives that a position's log-probabilities can list.
pub const MAX_LOGPROBS: usize = 50;

/// How one sequence picks its tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplingParams {
    /// Divides the logits. 0 picks the most likely token.
    pub temperature: f32,
    /// Keeps this many of the most likely tokens. 0 keeps all.
    pub top_k: u32,
    /// Then keeps the fewest tokens whose probability, renormalized, reaches this.
    pub top_p: f32,
    /// Then drops tokens less likely than this fraction of the most likely one.
    pub min_p: f32,
    /// Fixes the noise, and with it the tokens.
    pub seed: u64,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the answer.
    pub repetition_penalty: f32,
    /// Subtracted from the logit of each token that is in the answer.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time that it is in the answer.
    pub frequency_penalty: f32,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(Token, f32)>,
    /// No stop token is picked until the answer has this many tokens.
    pub min_tokens: u32,
    /// Reports each token's log-probability, with this many alternatives.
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
