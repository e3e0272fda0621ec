//! Reads what an HTTP request asks for beyond one [`Request`]: several prompts and choices, and the answer's form.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::error::ApiError;
use super::state::Shared;
use super::tokens::read_request;
use crate::Token;
use crate::runtime::{Fields, Prompt, Request, room_to_answer};
use crate::sampling::derive_seed;
use crate::text::{ReplyParser, Tokenizer};

const MOST_N: usize = 128;
/// Prompts times `n`.
const MOST_CHOICES: usize = 1024;
/// Every choice keeps a copy of the stop strings and tokens.
const MOST_STOP_BYTES: usize = 16 << 10;
/// The most numbers in the hidden states of one answer's choices.
const MOST_HIDDEN_VALUES: usize = 1 << 25;
/// The most log-probabilities that one answer's choices may come to. Each takes over 100 bytes as it is written.
const MOST_SCORES: usize = 1 << 24;
/// OpenAI's default for a text completion.
const TEXT_MAX_TOKENS: usize = 16;

/// The two kinds of completion.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Api {
    Chat,
    Text,
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// How the answers to one HTTP request are presented.
pub(super) struct Form {
    pub api: Api,
    pub model: String,
    pub streams: bool,
    /// Whether a stream ends with a chunk of usage.
    pub streams_usage: bool,
    /// The choices for each prompt.
    pub n: usize,
    pub echo: bool,
    /// The number of alternatives to each token of an answer, and of a prompt, if log-probabilities are wanted.
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub shows_token_ids: bool,
    pub keeps_special_tokens: bool,
    pub most_calls: usize,
    /// For a chat.
    pub parser: Option<ReplyParser>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// Each prompt, if answers show anything of it.
    pub prompts: Vec<Shown>,
}

pub(super) struct Shown {
    pub tokens: Vec<Token>,
    /// Empty unless it is echoed.
    pub text: String,
}

/// The form of the answers, and a request for each choice. Each is made when it is needed, since the fields that
/// they have in common may be large.
pub(super) fn read(
    api: Api,
    shared: &Shared,
    mut fields: Fields,
) -> Result<(Form, impl ExactSizeIterator<Item = Request> + use<>), ApiError> {
    let needed = if api == Api::Chat { "messages" } else { "prompt" };
    if fields.0.get(needed).is_none_or(Value::is_null) {
        return Err(ApiError::invalid(format!("`{needed}` is missing")));
    }
    let mut form = Form::take(api, shared, &mut fields)?;
    let later_prompts = later_prompts(&mut fields, form.n)?;
    let is_bare = fields.0.get("add_special_tokens") == Some(&Value::Bool(false));
    let mut common = read_request(shared, &mut fields, (api == Api::Text).then_some(TEXT_MAX_TOKENS))?;
    // Both have been read.
    fields.take::<bool>("parallel_tool_calls")?;
    fields.0.retain(|name, value| name != "best_of" || *value != form.n);
    fields.refuse_rest()?;
    form.settle(shared, &mut common)?;

    let mut prompts = vec![std::mem::replace(&mut common.prompt, Prompt::Tokens(Vec::new()))];
    for prompt in later_prompts {
        prompts.push(match prompt {
            Prompt::Text(text) if is_bare => Prompt::Tokens(shared.tokenizer()?.encode_bare(&text)?),
            prompt => prompt,
        });
    }
    form.note_prompts(shared, &prompts, &common)?;
    let n = form.n;
    let requests = (0..prompts.len() * n).map(move |index| {
        let mut request = Request { prompt: prompts[index / n].clone(), ..common.clone() };
        // A prompt's first choice has the seed that a lone answer would.
        if let later @ 1.. = index % n {
            request.sampling.seed = request.sampling.seed.map(|seed| derive_seed(seed, later as u64));
        }
        request
    });
    Ok((form, requests))
}

/// Leaves the first of a batch of prompts in `fields`, and returns the others.
fn later_prompts(fields: &mut Fields, n: usize) -> Result<Vec<Prompt>, ApiError> {
    let Some(Value::Array(batch)) = fields.0.get_mut("prompt") else { return Ok(Vec::new()) };
    if batch.first().is_none_or(Value::is_number) {
        return Ok(Vec::new());
    } else if batch.len() * n > MOST_CHOICES {
        return Err(ApiError::invalid(format!("the number of prompts times `n` must be at most {MOST_CHOICES}")));
    }
    let (later, first) = (batch.split_off(1), batch.remove(0));
    fields.0["prompt"] = first;
    let read = |prompt| Fields([("prompt".into(), prompt)].into_iter().collect()).prompt();
    Ok(later.into_iter().map(read).collect::<Result<_, _>>()?)
}

impl Form {
    fn take(api: Api, shared: &Shared, fields: &mut Fields) -> Result<Self, ApiError> {
        let model = fields.0.get("model").filter(|model| !model.is_null());
        let model = model.map_or(Some(shared.model_name()), Value::as_str).map(String::from);
        let n = fields.take("n")?.unwrap_or(1);
        if !(1..=MOST_N).contains(&n) {
            return Err(ApiError::invalid(format!("`n` must be from 1 to {MOST_N}")));
        }
        let stream_options: StreamOptions = fields.take("stream_options")?.unwrap_or_default();
        let is_serial = fields.0.get("parallel_tool_calls") == Some(&Value::Bool(false));
        Ok(Self {
            api,
            model: model.ok_or_else(|| ApiError::invalid("`model` must be a string"))?,
            streams: fields.take("stream")?.unwrap_or(false),
            streams_usage: stream_options.include_usage == Some(true),
            n,
            echo: api == Api::Text && fields.take("echo")? == Some(true),
            logprobs: None,
            prompt_logprobs: fields.take::<u32>("prompt_logprobs")?.map(|count| count as usize),
            shows_token_ids: fields.take("return_token_ids")?.unwrap_or(false),
            keeps_special_tokens: false,
            most_calls: if is_serial { 1 } else { usize::MAX },
            parser: None,
            tokenizer: shared.loaded()?.tokenizer().cloned(),
            prompts: Vec::new(),
        })
    }

    /// Makes the form and the request agree, and refuses what cannot be presented.
    fn settle(&mut self, shared: &Shared, request: &mut Request) -> Result<(), ApiError> {
        self.logprobs = request.sampling.logprobs.map(|count| count as usize);
        self.keeps_special_tokens = request.keep_special_tokens;
        request.sampling.logprobs = self.logprobs.max(self.prompt_logprobs).map(|count| count as u32);
        // Only a request that scores its prompt may have no answer.
        let echo_scores = self.echo && (self.logprobs.is_some() || request.max_tokens == Some(0));
        request.prompt_logprobs = echo_scores || self.prompt_logprobs.is_some();
        if self.echo || request.sampling.logprobs.is_some() {
            shared.tokenizer()?;
        }
        if let Prompt::Chat(chat) = &request.prompt {
            let tokenizer = shared.tokenizer()?;
            if !chat.tools.is_empty() && !tokenizer.calls_tools() {
                return Err(ApiError::invalid("this model's chat template has no known way to call `tools`"));
            }
            self.parser = Some(tokenizer.reply_parser(chat));
        }
        let stop_bytes = request.stop.iter().map(String::len).sum::<usize>() + size_of_val(&request.stop_token_ids[..]);
        if self.streams && (self.prompt_logprobs.is_some() || !request.hidden_states.is_empty()) {
            Err(ApiError::invalid("`prompt_logprobs` and `hidden_states` cannot be streamed"))
        } else if stop_bytes > MOST_STOP_BYTES {
            Err(ApiError::invalid(format!("`stop` and `stop_token_ids` may have {} KiB in all", MOST_STOP_BYTES >> 10)))
        } else {
            Ok(())
        }
    }

    fn note_prompts(&mut self, shared: &Shared, prompts: &[Prompt], common: &Request) -> Result<(), ApiError> {
        let runtime = shared.loaded()?;
        let is_shown = self.echo || self.shows_token_ids || self.logprobs.max(self.prompt_logprobs).is_some();
        let (mut hidden_values, mut scores) = (0, 0usize);
        for prompt in prompts.iter().filter(|_| is_shown || !common.hidden_states.is_empty()) {
            let request = Request { images: common.images.clone(), ..Request::new(prompt.clone()) };
            let tokens = runtime.prompt_token_ids(&request)?;
            let room = room_to_answer(&tokens, runtime.limits().max_len)?;
            hidden_values += tokens.len() * common.hidden_states.len() * self.n * runtime.model_config().hidden;
            let answer = common.max_tokens.unwrap_or(room).min(room);
            let positions = self.n * (answer + if common.prompt_logprobs { tokens.len() } else { 0 });
            let per_position = common.sampling.logprobs.map_or(0, |alternatives| alternatives as usize + 1);
            scores = scores.saturating_add(positions.saturating_mul(per_position));
            // A reply's log-probabilities do not depend on the prompt's text, as a continuation's offsets do.
            if is_shown && (self.api == Api::Text || self.shows_token_ids || self.prompt_logprobs.is_some()) {
                let text = match prompt {
                    _ if !self.echo => String::new(),
                    Prompt::Text(text) => text.clone(),
                    _ => shared.tokenizer()?.decode_with_special_tokens(&tokens),
                };
                self.prompts.push(Shown { tokens, text });
            }
        }
        let excess = if hidden_values > MOST_HIDDEN_VALUES {
            format!(
                "the hidden states would have more than {MOST_HIDDEN_VALUES} numbers; ask for fewer layers or tokens"
            )
        } else if scores > MOST_SCORES {
            format!("the answer could have over {MOST_SCORES} log-probabilities; lower `max_tokens`, `n` or `logprobs`")
        } else {
            return Ok(());
        };
        Err(ApiError::invalid(excess))
    }
}
