//! What a caller asks for, and the checks that it passes before any rank sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::answer::{Answer, Sink};
use super::{RequestError, RequestId};
use crate::Token;
use crate::model::{GenerationDefaults, ModelConfig};
use crate::sampling::SamplingParams;
use crate::scheduler::Sequence;
use crate::text::{Chat, Detokenizer, Tokenizer};

/// The most stop strings in one request.
const MOST_STOPS: usize = 256;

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

/// Sampling options as a request gives them; [`SamplingParams`] explains each. The model's `generation_config.json`
/// fills in those that are `None`, and an unset seed is random.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct SamplingOptions {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub seed: Option<u64>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub logit_bias: Vec<(Token, f32)>,
    pub min_tokens: Option<u32>,
    pub logprobs: Option<u32>,
}

impl SamplingOptions {
    /// These options, with a model's defaults in the gaps.
    pub fn resolve(self, model: &GenerationDefaults) -> SamplingParams {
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
}

impl Request {
    /// A request with the model's defaults.
    pub fn new(prompt: Prompt) -> Self {
        let sampling = SamplingOptions::default();
        Self { prompt, sampling, max_tokens: None, stop: Vec::new(), stop_token_ids: Vec::new(), ignore_eos: false }
    }
}

/// Turns requests into sequences that cannot harm a step. It runs on the callers' threads.
pub(super) struct Intake {
    tokenizer: Option<Arc<Tokenizer>>,
    defaults: GenerationDefaults,
    vocab: usize,
    max_len: usize,
    next_id: AtomicU64,
}

impl Intake {
    pub fn new(model: &ModelConfig, tokenizer: Option<Arc<Tokenizer>>, max_len: usize) -> Self {
        Self { tokenizer, defaults: model.generation.clone(), vocab: model.vocab, max_len, next_id: AtomicU64::new(0) }
    }

    pub fn tokenize(&self, prompt: &Prompt) -> Result<Vec<Token>, RequestError> {
        match (prompt, &self.tokenizer) {
            (Prompt::Tokens(tokens), _) => Ok(tokens.clone()),
            (Prompt::Text(text), Some(tokenizer)) => Ok(tokenizer.encode(text)?),
            (Prompt::Chat(chat), Some(tokenizer)) => Ok(tokenizer.encode_chat(chat)?),
            (_, None) => {
                Err(RequestError::Invalid("a model with random weights takes prompts as token ids only".into()))
            }
        }
    }

    pub fn accept(&self, request: Request, sink: Sink) -> Result<(Sequence, Answer), RequestError> {
        let submitted = Instant::now();
        let tokens = self.tokenize(&request.prompt)?;
        self.check(&request, &tokens)?;
        let mut stop_tokens = request.stop_token_ids;
        stop_tokens.extend(self.defaults.end_tokens.iter().filter(|_| !request.ignore_eos));
        let params = request.sampling.resolve(&self.defaults);
        params.validate(self.vocab, &stop_tokens)?;

        // A reply is a text of its own; a completion continues the prompt's.
        let context = if matches!(request.prompt, Prompt::Chat(_)) { &[] } else { &tokens[..] };
        let detokenizer = (self.tokenizer.clone()).map(|tokenizer| {
            Detokenizer::new(tokenizer, context, &request.stop).with_min_tokens(params.min_tokens as usize)
        });
        let prompt_len = tokens.len();
        let max_len = prompt_len.saturating_add(request.max_tokens.unwrap_or(usize::MAX)).min(self.max_len);
        let id = RequestId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let sequence = Sequence { id, tokens, prompt_len, max_len, stop_tokens, params };
        Ok((sequence, Answer::new(prompt_len, detokenizer, submitted, sink)))
    }

    fn check(&self, request: &Request, tokens: &[Token]) -> Result<(), RequestError> {
        let invalid = |problem: String| Err(RequestError::Invalid(problem));
        if tokens.is_empty() {
            invalid("the prompt is empty".into())
        } else if tokens.len() >= self.max_len {
            Err(RequestError::PromptTooLong { tokens: tokens.len(), limit: self.max_len })
        } else if let Some(token) = tokens.iter().find(|token| token.index() >= self.vocab) {
            invalid(format!("the prompt has token id {}, but the model's ids end at {}", token.0, self.vocab - 1))
        } else if request.max_tokens == Some(0) {
            invalid("max_tokens must be at least 1".into())
        } else if request.stop.len() > MOST_STOPS {
            invalid(format!("a request can have at most {MOST_STOPS} stop strings, not {}", request.stop.len()))
        } else {
            Ok(())
        }
    }
}
