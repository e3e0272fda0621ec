//! Turns one choice's news into JSON. A whole answer is the same as a stream whose news all came at once.

use serde::Serialize;

use super::logprobs::{Columns, PromptLogprobs, Shaped, Speller};
use super::order::{Api, Form, Shown};
use super::relay::News;
use crate::Token;
use crate::runtime::{FinishReason, HiddenStates};
use crate::text::{Detokenizer, ReplyParser, ReplyPart};

/// An entry of `choices`.
#[derive(Default, Serialize)]
pub(super) struct Choice<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message>,
    logprobs: Option<Shaped<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<Token>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hidden_states: Option<HiddenStates>,
    #[serde(flatten)]
    pub prompt: AboutPrompt<'a>,
}

impl Choice<'_> {
    /// Moves a streamed reply's role to a chunk of its own. OpenAI's client counts a first chunk's tokens twice.
    pub fn split_opening(&mut self) -> Option<Self> {
        let role = Some(self.delta.as_mut()?.role.take()?);
        let delta = Some(Message { role, content: Some(String::new()), ..Message::default() });
        Some(Self { index: self.index, delta, prompt: std::mem::take(&mut self.prompt), ..Self::default() })
    }
}

/// As in vLLM, a text completion has these in each choice, and a chat beside its choices.
#[derive(Default, Serialize)]
pub(super) struct AboutPrompt<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [Token]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
}

#[derive(Default, Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    /// Clients know it by one name or the other.
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<serde_json::Value>,
}

/// Where each token starts in a text, in characters.
struct Offsets {
    detokenizer: Detokenizer,
    next: usize,
}

impl Offsets {
    fn advance(&mut self, token: Token) -> usize {
        let start = self.next;
        self.next += self.detokenizer.push(token).text.chars().count();
        start
    }
}

/// What has been written of one choice.
pub(super) struct ChoiceWriter {
    index: usize,
    has_begun: bool,
    parser: Option<ReplyParser>,
    calls: usize,
    offsets: Option<Offsets>,
}

impl ChoiceWriter {
    pub fn new(form: &Form, index: usize) -> Self {
        Self { index, has_begun: false, parser: form.parser.clone(), calls: 0, offsets: None }
    }

    pub fn write<'a>(&mut self, form: &'a Form, mut news: News) -> Choice<'a> {
        let mut choice = Choice { index: self.index, ..Choice::default() };
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let finish = news.end.as_ref().map(|response| response.finish_reason);
        if let Some(whole) = news.end.take().filter(|_| is_first) {
            (news.text, news.tokens, choice.hidden_states) = (whole.text, whole.token_ids, whole.hidden_states);
            (news.logprobs, news.prompt_logprobs) = (whole.logprobs, whole.prompt_logprobs);
        }
        let prompt = form.prompts.get(self.index / form.n).filter(|_| is_first);
        let speller =
            |count: Option<usize>| Some(Speller { alternatives: count?, tokenizer: form.tokenizer.as_ref()? });
        if let Some(Shown { tokens, .. }) = prompt {
            choice.prompt = AboutPrompt {
                prompt_token_ids: form.shows_token_ids.then_some(tokens),
                prompt_logprobs: speller(form.prompt_logprobs).map(|it| it.prompt(tokens, &news.prompt_logprobs)),
            };
        }
        choice.logprobs = speller(form.logprobs).map(|speller| match form.api {
            Api::Chat => speller.chat(&news.tokens, &news.logprobs),
            Api::Text => Shaped::Text(self.columns(form, speller, prompt, &news)),
        });
        match form.api {
            Api::Text => choice.text = Some(prompt.map_or(String::new(), |prompt| prompt.text.clone()) + &news.text),
            Api::Chat => {
                let message = self.message(form, &news.text, finish.is_some());
                let message = Some(Message { role: is_first.then_some("assistant"), ..message });
                *(if form.streams { &mut choice.delta } else { &mut choice.message }) = message;
            }
        }
        choice.token_ids = form.shows_token_ids.then_some(news.tokens);
        choice.finish_reason = finish.map(|reason| match reason {
            FinishReason::Stop if self.calls > 0 => "tool_calls",
            FinishReason::Stop => "stop",
            FinishReason::Length => "length",
        });
        choice
    }

    fn message(&mut self, form: &Form, text: &str, is_last: bool) -> Message {
        let (mut message, mut content) = (Message::default(), String::new());
        let Some(parser) = &mut self.parser else { return message };
        let mut parts = parser.push(text);
        if is_last {
            parts.extend(parser.finish());
        }
        for part in parts {
            match part {
                ReplyPart::Content(text) => content += &text,
                ReplyPart::Reasoning(text) => message.reasoning += &text,
                ReplyPart::ToolCall(_) if self.calls == form.most_calls => {}
                ReplyPart::ToolCall(call) => {
                    let mut call = serde_json::json!({
                        "id": format!("call_{:024x}", rand::random::<u128>() >> 32),
                        "type": "function",
                        "function": {"name": call.name, "arguments": call.arguments},
                    });
                    if form.streams {
                        call["index"] = self.calls.into();
                    }
                    message.tool_calls.push(call);
                    self.calls += 1;
                }
            }
        }
        message.content = Some(content).filter(|content| !content.is_empty() || self.calls == 0);
        Message { reasoning_content: message.reasoning.clone(), ..message }
    }

    /// `prompt` is given with the first news.
    fn columns<'a>(&mut self, form: &Form, speller: Speller<'a>, prompt: Option<&Shown>, news: &News) -> Columns<'a> {
        let mut columns = Columns::default();
        if let Some((Shown { tokens, text }, tokenizer)) = prompt.zip(form.tokenizer.as_ref()) {
            let after = |context, with_special_tokens, next| Offsets {
                detokenizer: Detokenizer::new(tokenizer.clone(), context, &[]).with_special_tokens(with_special_tokens),
                next,
            };
            let length = text.chars().count();
            if form.echo {
                let mut offsets = after(&[], true, 0);
                let starts: Vec<_> = tokens.iter().map(|&token| offsets.advance(token)).collect();
                // The text lacks what the tokenizer put before it, such as BOS.
                let added = offsets.next.saturating_sub(length);
                let positions = [None].into_iter().chain(news.prompt_logprobs.iter().map(Some));
                for ((&token, at), start) in tokens.iter().zip(positions).zip(starts) {
                    speller.add_column(&mut columns, token, at, start.saturating_sub(added));
                }
            }
            self.offsets = Some(after(tokens, form.keeps_special_tokens, length));
        }
        for (&token, at) in news.tokens.iter().zip(&news.logprobs) {
            let offset = self.offsets.as_mut().map_or(0, |offsets| offsets.advance(token));
            speller.add_column(&mut columns, token, Some(at), offset);
        }
        columns
    }
}
