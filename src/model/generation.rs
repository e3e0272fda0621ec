//! How a model's authors say that it should generate.

use std::path::Path;

use super::config::Architecture;
use super::error::Result;
use super::settings::Settings;
use crate::Token;
use crate::sampling::SamplingParams;

/// The end tokens and sampling options in a model's files. `None` is an option that the files leave open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationDefaults {
    /// Any of these ends an answer. They are sorted, distinct and within the vocabulary.
    pub end_tokens: Vec<Token>,
    /// 0 if the model sets `do_sample` to false, whatever temperature it names.
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<u32>,
    /// The probability mass to keep.
    pub top_p: Option<f32>,
    /// The least probability to keep, as a fraction of the greatest.
    pub min_p: Option<f32>,
    /// The penalty on tokens already seen.
    pub repetition_penalty: Option<f32>,
}

impl GenerationDefaults {
    pub(super) fn read(folder: &Path, config: &Settings, architecture: Architecture, vocab: usize) -> Result<Self> {
        let own_file = Settings::read_optional(&folder.join("generation_config.json"))?;
        // Older models keep these options in config.json.
        let json = own_file.as_ref().unwrap_or(config);

        let mut ids = [end_ids(config)?, end_ids(json)?].concat();
        let assumes_an_end = matches!(architecture, Architecture::Llama | Architecture::Mistral);
        if ids.is_empty() && assumes_an_end && !config.has("eos_token_id") {
            ids.push(2);
        }
        ids.retain(|id| (0..vocab as i64).contains(id));
        ids.sort_unstable();
        ids.dedup();

        let defaults = Self {
            end_tokens: ids.into_iter().map(|id| Token(id as u32)).collect(),
            temperature: match json.get("do_sample")? {
                Some(false) => Some(0.0),
                Some(true) => json.get("temperature")?.or(Some(1.0)),
                None => json.get("temperature")?,
            },
            top_k: json.get::<i32>("top_k")?.map(|k| k.max(0) as u32),
            top_p: json.get("top_p")?,
            min_p: json.get("min_p")?,
            repetition_penalty: json.get("repetition_penalty")?,
        };
        defaults
            .over(SamplingParams::default())
            .validate(vocab, &[])
            .map_err(|error| json.invalid(error.to_string()))?;
        Ok(defaults)
    }

    /// `base`, with the options that the model sets in place of its own.
    pub(crate) fn over(&self, base: SamplingParams) -> SamplingParams {
        SamplingParams {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_k: self.top_k.unwrap_or(base.top_k),
            top_p: self.top_p.unwrap_or(base.top_p),
            min_p: self.min_p.unwrap_or(base.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(base.repetition_penalty),
            ..base
        }
    }
}

/// `eos_token_id` is one id or a list.
fn end_ids(json: &Settings) -> Result<Vec<i64>> {
    match json.get::<i64>("eos_token_id") {
        Ok(id) => Ok(Vec::from_iter(id)),
        Err(_) => json.require("eos_token_id", Settings::get),
    }
}
