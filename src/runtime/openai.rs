//! Reads the body of an OpenAI chat or completion request, with vLLM's extra fields.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Prompt, Request, RequestError, SamplingOptions};
use crate::Token;
use crate::text::Chat;

/// Fields that do not change an answer.
const IGNORED: [&str; 9] =
    ["model", "user", "metadata", "store", "service_tier", "stream", "stream_options", "cache_salt", "session_id"];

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

/// A body's fields that have not been read yet. A null is the same as an absent field.
struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, RequestError> {
        let value = self.0.remove(name).unwrap_or_default();
        crate::json::read(&value).map_err(|error| RequestError::Invalid(format!("`{name}`: {error}")))
    }

    fn prompt(&mut self) -> Result<Prompt, RequestError> {
        match (self.take("messages")?, self.take("prompt")?) {
            (Some(messages), None) => Ok(Prompt::Chat(Chat {
                messages,
                tools: self.take("tools")?.unwrap_or_default(),
                add_generation_prompt: self.take("add_generation_prompt")?.unwrap_or(true),
                template_kwargs: self.take("chat_template_kwargs")?.unwrap_or_default(),
            })),
            (None, Some(RawPrompt::Text(text))) => Ok(Prompt::Text(text)),
            (None, Some(RawPrompt::Tokens(tokens))) => Ok(Prompt::Tokens(tokens)),
            _ => Err(RequestError::Invalid("a request needs either `messages` or `prompt`".into())),
        }
    }

    fn sampling(&mut self, defaults: &SamplingOptions) -> Result<SamplingOptions, RequestError> {
        let logprobs = match (self.take("logprobs")?, self.take("top_logprobs")?) {
            (Some(WantedLogprobs::Whether(false)), _) => None,
            (_, Some(count)) | (Some(WantedLogprobs::Alternatives(count)), None) => Some(count),
            (Some(WantedLogprobs::Whether(true)), None) => Some(0),
            (None, None) => defaults.logprobs,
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

    /// Refuses what is left, unless it asks for what happens anyway.
    fn refuse_rest(self) -> Result<(), RequestError> {
        let is_harmless = |name: &str, value: &Value| match name {
            "n" | "best_of" => value == 1,
            "echo" => value == false,
            "tool_choice" => value == "auto",
            "response_format" => *value == json!({"type": "text"}),
            _ => IGNORED.contains(&name),
        };
        match self.0.iter().find(|(name, value)| !value.is_null() && !is_harmless(name, value)) {
            Some((name, _)) => {
                Err(RequestError::Invalid(format!("the field {name:?} is not supported, or not with this value")))
            }
            None => Ok(()),
        }
    }
}

impl Request {
    /// The request that an OpenAI body describes. What the body leaves unset comes from `defaults`, whose prompt
    /// is not used. A field that would change the answer and is not supported is an error.
    pub fn from_openai(body: Map<String, Value>, defaults: &Self) -> Result<Self, RequestError> {
        let mut fields = Fields(body);
        let request = Self {
            prompt: fields.prompt()?,
            sampling: fields.sampling(&defaults.sampling)?,
            max_tokens: fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?).or(defaults.max_tokens),
            stop: match fields.take("stop")? {
                Some(Stops::One(stop)) => vec![stop],
                Some(Stops::Many(stops)) => stops,
                None => defaults.stop.clone(),
            },
            stop_token_ids: fields.take("stop_token_ids")?.unwrap_or_else(|| defaults.stop_token_ids.clone()),
            ignore_eos: fields.take("ignore_eos")?.unwrap_or(defaults.ignore_eos),
            ..defaults.clone()
        };
        fields.refuse_rest().map(|()| request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(body: Value) -> Result<Request, String> {
        let sampling = SamplingOptions { temperature: Some(0.5), top_k: Some(7), ..Default::default() };
        let defaults = Request { sampling, max_tokens: Some(9), ..Request::new(Prompt::Tokens(vec![])) };
        Request::from_openai(serde_json::from_value(body).unwrap(), &defaults).map_err(|error| error.to_string())
    }

    #[test]
    fn fields_override_defaults_and_nulls_do_not() {
        let request = read(json!({
            "model": "any", "prompt": [3, 4.0], "top_k": -1.0, "temperature": null, "seed": -1, "stop": "x", "n": 1,
            "logit_bias": {"12": -100}, "logprobs": true, "top_logprobs": 3, "suffix": null,
        }))
        .unwrap();
        let sampling = SamplingOptions {
            temperature: Some(0.5),
            top_k: Some(0),
            seed: Some(u64::MAX),
            logit_bias: vec![(Token(12), -100.0)],
            logprobs: Some(3),
            ..Default::default()
        };
        let prompt = Prompt::Tokens(vec![Token(3), Token(4)]);
        assert_eq!(request, Request { sampling, max_tokens: Some(9), stop: vec!["x".into()], ..Request::new(prompt) });
    }

    #[test]
    fn a_bad_or_unsupported_field_is_refused_by_name() {
        for (body, named) in [
            (json!({"prompt": "a", "n": 2}), "\"n\""),
            (json!({"prompt": "a", "temprature": 1}), "\"temprature\""),
            (json!({"prompt": "a", "response_format": {"type": "json_object"}}), "\"response_format\""),
            (json!({"prompt": "a", "max_tokens": -1}), "`max_tokens`"),
            (json!({"prompt": "a", "max_tokens": 2.5}), "`max_tokens`"),
            (json!({"prompt": ["a", "b"]}), "`prompt`"),
            (json!({"prompt": "a", "messages": []}), "either"),
            (json!({}), "either"),
        ] {
            let error = read(body).unwrap_err();
            assert!(error.contains(named), "{error}");
        }
    }
}
