//! What a caller asks for.

use std::sync::Arc;

use crate::model::GenerationDefaults;
use crate::sampling::{SamplingError, SamplingParams};
use crate::text::{Chat, Grammar};
use crate::{SessionId, Token};

/// What the model continues.
#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// A conversation, which goes through the model's chat template.
    Chat(Chat),
    /// Plain text.
    Text(String),
    /// Token ids, fed as they are.
    Tokens(Vec<Token>),
}

/// How a request's tokens are picked. The model's `generation_config.json` fills in the options that are `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingOptions {
    /// Divides the logits. 0 picks the most likely token.
    pub temperature: Option<f32>,
    /// Keeps this many of the most likely tokens. 0 keeps all.
    pub top_k: Option<u32>,
    /// Then keeps the fewest tokens whose probability, renormalized, reaches this.
    pub top_p: Option<f32>,
    /// Then drops tokens less likely than this fraction of the most likely one.
    pub min_p: Option<f32>,
    /// Fixes the noise, and with it the tokens. It is random if unset.
    pub seed: Option<u64>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the answer.
    pub repetition_penalty: Option<f32>,
    /// Subtracted from the logit of each token that is in the answer.
    pub presence_penalty: Option<f32>,
    /// Subtracted from a token's logit for each time that it is in the answer.
    pub frequency_penalty: Option<f32>,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(Token, f32)>,
    /// No stop token is picked until the answer has this many tokens.
    pub min_tokens: Option<u32>,
    /// Reports each token's log-probability, with this many alternatives.
    pub logprobs: Option<u32>,
}

impl SamplingOptions {
    /// Checks what can be checked without a model.
    pub fn check(&self) -> Result<(), SamplingError> {
        self.clone().resolve(&GenerationDefaults::default()).validate(usize::MAX, &[])
    }

    /// These options, with a model's defaults in the gaps.
    pub(crate) fn resolve(self, model: &GenerationDefaults) -> SamplingParams {
        let defaults = model.over(SamplingParams::default());
        SamplingParams {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            seed: self.seed.unwrap_or_else(rand::random),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            logit_bias: self.logit_bias,
            min_tokens: self.min_tokens.unwrap_or(defaults.min_tokens),
            logprobs: self.logprobs,
        }
    }
}

/// One prompt to answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// What to continue.
    pub prompt: Prompt,
    /// How to pick tokens.
    pub sampling: SamplingOptions,
    /// The most tokens to generate. An answer also ends where the context does.
    pub max_tokens: Option<usize>,
    /// The answer ends before the earliest of these strings.
    pub stop: Vec<String>,
    /// Tokens that end the answer, beside the model's own.
    pub stop_token_ids: Vec<Token>,
    /// Whether to go on past the model's end-of-sequence tokens.
    pub ignore_eos: bool,
    /// PNG, JPEG or WebP files: one for each image part of a chat, or each image token of a text, in order.
    pub images: Vec<Arc<[u8]>>,
    /// The name of a LoRA adapter that the runtime has loaded.
    pub adapter: Option<String>,
    /// What the answer must match.
    pub grammar: Option<Grammar>,
    /// Whether the text shows special tokens.
    pub keep_special_tokens: bool,
    /// The session that keeps this request's KV cache and replica for the next.
    pub session_id: Option<SessionId>,
    /// Only requests with the same salt share cached pages.
    pub cache_salt: Option<String>,
    /// Whether to neither use the context cache nor add to it.
    pub bypass_cache: bool,
    /// Whether to pin a chat's leading system messages in the context cache.
    pub save_system_prompt_kv_cache: bool,
    /// Whether to decode without drafts.
    pub disable_speculation: bool,
    /// Whether to report the prompt's log-probabilities, with as many alternatives as the answer's. `max_tokens` may
    /// then be 0.
    pub prompt_logprobs: bool,
    /// The prompt's hidden states to return, numbered as in transformers: 0 is the input embeddings, `n` is the output
    /// of `n` layers, and the last is normed.
    pub hidden_states: Vec<u32>,
}

impl Request {
    /// A request with the model's defaults.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            sampling: SamplingOptions::default(),
            max_tokens: None,
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            images: Vec::new(),
            adapter: None,
            grammar: None,
            keep_special_tokens: false,
            session_id: None,
            cache_salt: None,
            bypass_cache: false,
            save_system_prompt_kv_cache: false,
            disable_speculation: false,
            prompt_logprobs: false,
            hidden_states: Vec::new(),
        }
    }
}
