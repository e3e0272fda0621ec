//! The checks that a request passes before any rank sees it. They run on the callers' threads.

use std::sync::Arc;
use std::time::Instant;

use super::answer::Answer;
use super::error::invalid;
use super::front::Job;
use super::images::ImageStore;
use super::{Prompt, Request, RequestError};
use crate::model::ModelConfig;
use crate::model::vision::{Image, ImageError};
use crate::scheduler::{Reuse, Sequence};
use crate::text::{Chat, Detokenizer, Grammar, Grammars, Tokenizer};
use crate::{Adapter, Token};

/// The most stop strings in one request.
const MOST_STOPS: usize = 256;
/// The most bytes in a session's id or a cache salt, both of which outlive their request.
const MOST_NAME_BYTES: usize = 1024;
/// No prompt that fits averages more bytes a token, so a longer one is refused without being tokenized.
const MOST_TOKEN_BYTES: usize = 256;

/// Turns requests into sequences that cannot harm a step.
pub(super) struct Intake {
    model: ModelConfig,
    /// Absent for a model with random weights.
    text: Option<(Arc<Tokenizer>, Grammars)>,
    adapters: Vec<String>,
    images: Arc<ImageStore>,
    max_len: usize,
}

impl Intake {
    pub fn new(
        model: &ModelConfig,
        tokenizer: Option<Arc<Tokenizer>>,
        adapters: Vec<String>,
        images: Arc<ImageStore>,
        max_len: usize,
    ) -> Self {
        let text = tokenizer.map(|tokenizer| (tokenizer.clone(), Grammars::new(tokenizer, model.vocab)));
        Self { model: model.clone(), text, adapters, images, max_len }
    }

    pub fn tokenizer(&self) -> Option<&Arc<Tokenizer>> {
        self.text.as_ref().map(|(tokenizer, _)| tokenizer)
    }

    fn text(&self) -> Result<&(Arc<Tokenizer>, Grammars), RequestError> {
        self.text.as_ref().ok_or_else(|| invalid("a model with random weights takes prompts as token ids only"))
    }

    /// The tokens that the model sees for a prompt, before pruning.
    pub fn tokenize(&self, prompt: &Prompt, images: &[Arc<[u8]>]) -> Result<Vec<Token>, RequestError> {
        Ok(self.read(prompt, images, usize::MAX)?.0)
    }

    /// A prompt's tokens, and what its images' headers say.
    fn read(
        &self,
        prompt: &Prompt,
        images: &[Arc<[u8]>],
        most_bytes: usize,
    ) -> Result<(Vec<Token>, Vec<Image>), RequestError> {
        let images = match &self.model.vision {
            Some(vision) => vision.inspect(images)?,
            None if images.is_empty() => Vec::new(),
            None => return Err(invalid("this model takes only text; use a vision-language model for images")),
        };
        let expand = |text: String| match &self.model.vision {
            _ if text.len() > most_bytes => Err(invalid(format!(
                "the prompt has {} bytes, far more than the {} tokens that a sequence may have; shorten the prompt",
                text.len(),
                self.max_len
            ))),
            Some(vision) => Ok(vision.expand(&text, &images)?),
            None => Ok(text),
        };
        let tokens = match prompt {
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::Text(text) => self.text()?.0.encode(&expand(text.clone())?)?,
            Prompt::Chat(chat) => self.text()?.0.encode_bare(&expand(self.text()?.0.render_chat(chat)?)?)?,
        };
        Ok((tokens, images))
    }

    pub fn accept(&self, request: Request) -> Result<Job, RequestError> {
        let submitted = Instant::now();
        let (tokens, images) =
            self.read(&request.prompt, &request.images, self.max_len.saturating_mul(MOST_TOKEN_BYTES))?;
        self.check(&request, &tokens)?;
        let adapter = request.adapter.as_ref().map(|name| self.adapter(name)).transpose()?;
        let mut stop_tokens = request.stop_token_ids.clone();
        stop_tokens.extend(self.model.generation.end_tokens.iter().filter(|_| !request.ignore_eos));
        let mut params = request.sampling.clone().resolve(&self.model.generation);
        params.logprobs = params.logprobs.or(request.prompt_logprobs.then_some(0));
        params.validate(self.model.vocab, &stop_tokens)?;
        let chat = if let Prompt::Chat(chat) = &request.prompt { Some(chat) } else { None };
        let compile = |grammar: &Grammar| match stop_tokens.is_empty() || params.min_tokens > 0 {
            true => {
                Err(invalid("a grammar decides where the answer ends, so it needs an end token and no `min_tokens`"))
            }
            false => Ok(self.text()?.1.compile_reply(grammar, &stop_tokens, chat)?),
        };
        let constraint = request.grammar.as_ref().map(compile).transpose()?;

        // A reply is a text of its own; a completion continues the prompt's.
        let context = if chat.is_some() { &[] } else { &tokens[..] };
        let detokenizer = self.tokenizer().map(|tokenizer| {
            Detokenizer::new(tokenizer.clone(), context, &request.stop)
                .with_min_tokens(params.min_tokens as usize)
                .with_special_tokens(request.keep_special_tokens)
        });
        let answer = Answer::new(&request, &tokens, detokenizer, submitted);
        let pinned =
            if request.save_system_prompt_kv_cache { self.system_prefix(&request.prompt, &tokens)? } else { 0 };
        let max_len = tokens.len().saturating_add(request.max_tokens.unwrap_or(usize::MAX).max(1)).min(self.max_len);
        let vision = self.model.vision.as_ref().filter(|_| !images.is_empty());
        let salt = request.cache_salt.as_deref();
        let pictures = vision.map(|vision| self.images.prepare(vision, &images, &tokens, salt)).transpose()?;
        let mut observed = request.hidden_states;
        observed.sort_unstable();
        observed.dedup();
        let sequence = Sequence {
            adapter,
            reuse: Reuse {
                salt: request.cache_salt,
                bypass: request.bypass_cache,
                session: request.session_id,
                pinned,
            },
            observed,
            scores_prompt: request.prompt_logprobs,
            speculates: !request.disable_speculation,
            constraint,
            ..Sequence::new(tokens, max_len, stop_tokens, params)
        };
        Ok(Job { sequence, answer, pictures })
    }

    fn adapter(&self, name: &str) -> Result<Adapter, RequestError> {
        let index = self.adapters.iter().position(|loaded| loaded == name);
        index.map(|index| Adapter(index as u32)).ok_or_else(|| RequestError::UnknownAdapter(name.into()))
    }

    /// How many of a prompt's tokens do not depend on what follows its system messages. All, unless it is a chat.
    fn system_prefix(&self, prompt: &Prompt, tokens: &[Token]) -> Result<usize, RequestError> {
        let Prompt::Chat(chat) = prompt else { return Ok(tokens.len()) };
        // Templates may refuse system messages alone, so another question follows them.
        let system = chat.messages.iter().take_while(|message| message["role"] == "system").cloned();
        let messages = system.chain(Chat::from_prompt(None, "\u{2400}").messages).collect();
        let other = self.text()?.0.encode_chat(&Chat { messages, ..chat.clone() })?;
        Ok(tokens.iter().zip(&other).take_while(|(own, other)| own == other).count())
    }

    fn check(&self, request: &Request, tokens: &[Token]) -> Result<(), RequestError> {
        let ModelConfig { vocab, layers, .. } = self.model;
        let names = [request.session_id.as_ref().map(|session| &session.0), request.cache_salt.as_ref()];
        room_to_answer(tokens, self.max_len)?;
        let problem = if tokens.is_empty() {
            "the prompt is empty".into()
        } else if let Some(token) = tokens.iter().find(|token| token.index() >= vocab) {
            format!("the prompt has token id {}, but the model's ids end at {}", token.0, vocab - 1)
        } else if request.max_tokens == Some(0) && !request.prompt_logprobs {
            "max_tokens must be at least 1".into()
        } else if request.prompt_logprobs && !request.images.is_empty() {
            "a prompt with images has no log-probabilities".into()
        } else if request.stop.len() > MOST_STOPS {
            format!("a request can have at most {MOST_STOPS} stop strings, not {}", request.stop.len())
        } else if let Some(point) = request.hidden_states.iter().find(|&&point| point as usize > layers) {
            format!("the model's hidden states are numbered from 0 to {layers}, so there is no {point}")
        } else if names.into_iter().flatten().any(|name| name.is_empty() || name.len() > MOST_NAME_BYTES) {
            format!("`session_id` and `cache_salt` must have from 1 to {MOST_NAME_BYTES} bytes")
        } else {
            return Ok(());
        };
        Err(invalid(problem))
    }
}

impl From<ImageError> for RequestError {
    fn from(error: ImageError) -> Self {
        invalid(error.to_string())
    }
}

/// The tokens that a prompt leaves of a sequence's `limit`. It must leave some.
pub(crate) fn room_to_answer(prompt: &[Token], limit: usize) -> Result<usize, RequestError> {
    let tokens = prompt.len();
    if tokens < limit { Ok(limit - tokens) } else { Err(RequestError::PromptTooLong { tokens, limit }) }
}
