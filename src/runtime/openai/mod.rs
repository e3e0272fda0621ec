//! Reads the body of an OpenAI chat or completion request, with vLLM's extra fields and our own.

mod fields;
mod images;
mod structure;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

pub(crate) use self::fields::Fields;
use super::error::invalid;
use super::{Prompt, Request, RequestError, SamplingOptions};
use crate::text::Chat;
use crate::{SessionId, Token};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of token ids")]
enum RawPrompt {
    Text(String),
    Tokens(Vec<Token>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false or a number of alternatives")]
enum WantedLogprobs {
    Whether(bool),
    Alternatives(u32),
}

impl Request {
    /// The request that an OpenAI body describes. What the body leaves unset comes from `defaults`, whose prompt
    /// and images are not used. A field that would change the answer and is not supported is an error. `model` is
    /// left to the caller, who knows which names are adapters.
    pub fn from_openai(body: Map<String, Value>, defaults: &Self) -> Result<Self, RequestError> {
        let mut fields = Fields(body);
        let request = fields.request(defaults)?;
        fields.refuse_rest().map(|()| request)
    }
}

impl Fields {
    /// Takes the fields that a [`Request`] can hold.
    pub fn request(&mut self, defaults: &Request) -> Result<Request, RequestError> {
        let mut prompt = self.prompt()?;
        let (images, grammar) = match &mut prompt {
            Prompt::Chat(chat) => (images::extract(&mut chat.messages)?, self.grammar(&mut chat.tools)?),
            _ => (Vec::new(), self.grammar(&mut Vec::new())?),
        };
        let mut sampling = self.sampling(&defaults.sampling)?;
        let echoes =
            sampling.logprobs.is_some() && !matches!(prompt, Prompt::Chat(_)) && self.take("echo")? == Some(true);
        let prompt_alternatives = self.take("prompt_logprobs")?;
        sampling.logprobs = sampling.logprobs.max(prompt_alternatives);
        Ok(Request {
            prompt,
            sampling,
            max_tokens: self.take("max_completion_tokens")?.or(self.take("max_tokens")?).or(defaults.max_tokens),
            stop: match self.take("stop")? {
                Some(Stops::One(stop)) => vec![stop],
                Some(Stops::Many(stops)) => stops,
                None => defaults.stop.clone(),
            },
            stop_token_ids: self.take("stop_token_ids")?.unwrap_or_else(|| defaults.stop_token_ids.clone()),
            ignore_eos: self.take("ignore_eos")?.unwrap_or(defaults.ignore_eos),
            images,
            adapter: defaults.adapter.clone(),
            grammar: grammar.or_else(|| defaults.grammar.clone()),
            keep_special_tokens: !self.take("skip_special_tokens")?.unwrap_or(!defaults.keep_special_tokens),
            session_id: self.take("session_id")?.map(SessionId).or_else(|| defaults.session_id.clone()),
            cache_salt: self.take("cache_salt")?.or_else(|| defaults.cache_salt.clone()),
            bypass_cache: self.take("bypass_cache")?.unwrap_or(defaults.bypass_cache),
            save_system_prompt_kv_cache: self
                .take("save_system_prompt_kv_cache")?
                .unwrap_or(defaults.save_system_prompt_kv_cache),
            disable_speculation: self.take("disable_speculation")?.unwrap_or(defaults.disable_speculation),
            prompt_logprobs: echoes || prompt_alternatives.is_some() || defaults.prompt_logprobs,
            hidden_states: self.take("hidden_states")?.unwrap_or_else(|| defaults.hidden_states.clone()),
        })
    }

    pub fn prompt(&mut self) -> Result<Prompt, RequestError> {
        match (self.take("messages")?, self.take("prompt")?) {
            (Some(messages), None) => Ok(Prompt::Chat(Chat {
                tools: self.take("tools")?.unwrap_or_default(),
                add_generation_prompt: self.take("add_generation_prompt")?.unwrap_or(true),
                template_kwargs: self.take("chat_template_kwargs")?.unwrap_or_default(),
                ..Chat::new(messages)
            })),
            (None, Some(RawPrompt::Text(text))) => Ok(Prompt::Text(text)),
            (None, Some(RawPrompt::Tokens(tokens))) => Ok(Prompt::Tokens(tokens)),
            _ => Err(invalid("a request needs either `messages` or `prompt`")),
        }
    }

    fn sampling(&mut self, defaults: &SamplingOptions) -> Result<SamplingOptions, RequestError> {
        let logprobs = match (self.take("logprobs")?, self.take("top_logprobs")?) {
            (Some(WantedLogprobs::Whether(false)), _) => None,
            (None, None | Some(0)) => defaults.logprobs,
            (_, Some(count)) | (Some(WantedLogprobs::Alternatives(count)), None) => Some(count),
            (Some(WantedLogprobs::Whether(true)), None) => Some(0),
        };
        let bias: Option<BTreeMap<Token, f32>> = self.take("logit_bias")?;
        Ok(SamplingOptions {
            temperature: self.take("temperature")?.or(defaults.temperature),
            // vLLM's -1 keeps all tokens, as 0 does.
            top_k: self.take::<i64>("top_k")?.map(|k| k.clamp(0, u32::MAX.into()) as u32).or(defaults.top_k),
            top_p: self.take("top_p")?.or(defaults.top_p),
            min_p: self.take("min_p")?.or(defaults.min_p),
            seed: self.take::<i128>("seed")?.map(|seed| seed as u64).or(defaults.seed),
            repetition_penalty: self.take("repetition_penalty")?.or(defaults.repetition_penalty),
            presence_penalty: self.take("presence_penalty")?.or(defaults.presence_penalty),
            frequency_penalty: self.take("frequency_penalty")?.or(defaults.frequency_penalty),
            logit_bias: bias.map_or_else(|| defaults.logit_bias.clone(), Vec::from_iter),
            min_tokens: self.take("min_tokens")?.or(defaults.min_tokens),
            logprobs,
        })
    }
}
