//! Log-probabilities in the shapes of OpenAI's two APIs, and in vLLM's for a prompt.

use std::borrow::Cow;

use serde::{Serialize, Serializer};

use crate::Token;
use crate::sampling::Logprobs;
use crate::text::Tokenizer;

/// What OpenAI sends for an impossible token, since JSON has no infinity.
const LEAST: f32 = -9999.0;

/// A token's text, or if it is part of a character, its bytes as OpenAI spells them.
pub(super) fn spelling(bytes: &[u8]) -> Cow<'_, str> {
    let escaped = || bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", escaped()).into(), Cow::from)
}

/// An object with these members, in order.
pub(super) struct Object<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for Object<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Shaped<'a> {
    Chat { content: Vec<Entry<'a>> },
    Text(Columns<'a>),
}

#[derive(Serialize)]
pub(super) struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

#[derive(Default, Serialize)]
pub(super) struct Columns<'a> {
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Object<Cow<'a, str>, f32>>>,
    text_offset: Vec<usize>,
}

#[derive(Serialize)]
pub(super) struct Ranked<'a> {
    logprob: f32,
    /// Known for the most likely tokens only.
    rank: Option<usize>,
    decoded_token: Cow<'a, str>,
}

pub(super) type PromptLogprobs<'a> = Vec<Option<Object<Token, Ranked<'a>>>>;

/// Writes positions with a number of alternatives each.
#[derive(Clone, Copy)]
pub(super) struct Speller<'a> {
    pub tokenizer: &'a Tokenizer,
    pub alternatives: usize,
}

impl<'a> Speller<'a> {
    pub fn chat(self, tokens: &[Token], positions: &[Logprobs]) -> Shaped<'a> {
        let entry = |(token, logprob): (Token, f32), top_logprobs| {
            let bytes = self.tokenizer.token_bytes(token);
            Entry { token: spelling(bytes), logprob: logprob.max(LEAST), bytes, top_logprobs }
        };
        let content = tokens.iter().zip(positions).map(|(&token, at)| {
            entry((token, at.logprob), Some(self.top(at).iter().map(|&other| entry(other, None)).collect()))
        });
        Shaped::Chat { content: content.collect() }
    }

    /// Adds a token that starts at character `offset`. A prompt's first has no log-probability.
    pub fn add_column(self, columns: &mut Columns<'a>, token: Token, at: Option<&Logprobs>, offset: usize) {
        let top = at.map(|at| {
            let mut top: Vec<(Cow<str>, f32)> = Vec::new();
            for (token, logprob) in self.top_and(token, at) {
                // Ids that the tokenizer lacks are all spelled as nothing, and the likeliest speaks for them.
                let name = self.spell(token);
                if top.iter().all(|(earlier, _)| *earlier != name) {
                    top.push((name, logprob));
                }
            }
            Object(top)
        });
        columns.tokens.push(self.spell(token));
        columns.token_logprobs.push(at.map(|at| at.logprob.max(LEAST)));
        columns.top_logprobs.push(top);
        columns.text_offset.push(offset);
    }

    pub fn prompt(self, tokens: &[Token], positions: &[Logprobs]) -> PromptLogprobs<'a> {
        let later = tokens.iter().skip(1).zip(positions).map(|(&own, at)| {
            let ranked = self.top_and(own, at).map(|(token, logprob)| {
                let rank = at.top.iter().position(|(other, _)| *other == token).map(|index| index + 1);
                (token, Ranked { logprob, rank, decoded_token: self.spell(token) })
            });
            Some(Object(ranked.collect()))
        });
        [None].into_iter().chain(later).collect()
    }

    fn spell(self, token: Token) -> Cow<'a, str> {
        spelling(self.tokenizer.token_bytes(token))
    }

    fn top(self, at: &Logprobs) -> &[(Token, f32)] {
        &at.top[..at.top.len().min(self.alternatives)]
    }

    /// The alternatives, and `token` if it is not among them.
    fn top_and(self, token: Token, at: &Logprobs) -> impl Iterator<Item = (Token, f32)> {
        let top = self.top(at);
        let own = top.iter().all(|(other, _)| *other != token).then_some((token, at.logprob));
        top.iter().copied().chain(own).map(|(token, logprob)| (token, logprob.max(LEAST)))
    }
}
