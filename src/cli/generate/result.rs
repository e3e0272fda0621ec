//! The line of JSON that reports one request.

use std::collections::BTreeMap;

use rankwise::Token;
use rankwise::runtime::{FinishReason, HiddenStates, LlmInferenceRuntime, Request, Response, SpeculationMetrics};
use rankwise::sampling::Logprobs;
use rankwise::text::{Reply, ReplyParser, ToolCall};
use serde::Serialize;
use serde_json::Value;

use super::print::reply_parser;

#[derive(Serialize)]
struct Line<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom_id: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a String>,
    #[serde(flatten)]
    answer: Option<Answer<'a>>,
}

#[derive(Serialize)]
struct Answer<'a> {
    text: &'a str,
    token_ids: &'a [Token],
    prompt_tokens: usize,
    cached_tokens: usize,
    finish_reason: FinishReason,
    #[serde(flatten)]
    parts: Option<Parts>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    logprobs: Vec<Position>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    prompt_logprobs: Vec<Position>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hidden_states: Option<States<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    speculation: Option<&'a SpeculationMetrics>,
}

/// A reply that is more than its text.
#[derive(Serialize)]
struct Parts {
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

#[derive(Serialize)]
struct Position {
    #[serde(flatten)]
    picked: Scored,
    top: Vec<Scored>,
}

#[derive(Serialize)]
struct Scored {
    token_id: Token,
    logprob: f64,
}

#[derive(Serialize)]
struct States<'a> {
    prefill_length: usize,
    input_ids: &'a [Token],
    layers: BTreeMap<u32, Vec<&'a [f32]>>,
}

/// What a result needs to know of its request.
#[derive(Clone, Default)]
pub struct Asked {
    parser: Option<ReplyParser>,
    /// The prompt's tokens, if they are to be scored.
    scored: Vec<Token>,
}

impl Asked {
    pub fn of(runtime: &LlmInferenceRuntime, request: &Request) -> Self {
        // A prompt without tokens is refused when it is submitted.
        let scored = request.prompt_logprobs.then(|| runtime.prompt_token_ids(request).ok()).flatten();
        Self { parser: reply_parser(runtime, request), scored: scored.unwrap_or_default() }
    }
}

/// One request's result, with its newline.
pub fn line(
    index: usize,
    custom_id: Option<Value>,
    Asked { parser, scored }: Asked,
    outcome: Result<&Response, &String>,
) -> serde_json::Result<String> {
    let answer = outcome.ok().map(|response| Answer {
        text: &response.text,
        token_ids: &response.token_ids,
        prompt_tokens: response.prompt_tokens,
        cached_tokens: response.cached_tokens,
        finish_reason: response.finish_reason,
        parts: parser.and_then(|parser| parts(parser, &response.text)),
        logprobs: positions(&response.token_ids, &response.logprobs),
        prompt_logprobs: positions(scored.get(1..).unwrap_or_default(), &response.prompt_logprobs),
        hidden_states: response.hidden_states.as_ref().map(states),
        speculation: Some(&response.speculation).filter(|drafts| drafts.drafted_tokens > 0),
    });
    Ok(serde_json::to_string(&Line { index, custom_id, error: outcome.err(), answer })? + "\n")
}

fn parts(parser: ReplyParser, text: &str) -> Option<Parts> {
    let Reply { reasoning, content, tool_calls } = parser.parse(text);
    (content != text).then_some(Parts { reasoning, content, tool_calls })
}

fn positions(tokens: &[Token], logprobs: &[Logprobs]) -> Vec<Position> {
    let scored = |&(token_id, logprob): &(Token, f32)| Scored { token_id, logprob: logprob.into() };
    let position = |(&token, at): (_, &Logprobs)| Position {
        picked: scored(&(token, at.logprob)),
        top: at.top.iter().map(scored).collect(),
    };
    tokens.iter().zip(logprobs).map(position).collect()
}

fn states(HiddenStates { prefill_length, input_ids, layers }: &HiddenStates) -> States<'_> {
    let rows = layers.iter().map(|(&layer, values)| {
        let width = values.len().checked_div(*prefill_length).unwrap_or(0);
        (layer, values.chunks(width.max(1)).collect())
    });
    States { prefill_length: *prefill_length, input_ids, layers: rows.collect() }
}
