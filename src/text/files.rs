//! The files that stand beside `tokenizer.json`.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};

use super::TextError;

/// A text file without its byte order mark, or `None` if there is no such file.
pub(super) fn read_text(path: &Path) -> Result<Option<String>, TextError> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(TextError::file(path, error)),
    }
}

/// The JSON object in a file, or `None` if there is no such file.
pub(super) fn read_object(path: &Path) -> Result<Option<Map<String, Value>>, TextError> {
    read_text(path)?.map(|text| serde_json::from_str(&text).map_err(|error| TextError::file(path, error))).transpose()
}

/// `tokenizer_config.json`, with the tokens of `special_tokens_map.json` merged in.
pub(super) struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    pub(super) fn from_folder(folder: &Path) -> Result<Self, TextError> {
        let mut config = read_object(&folder.join("tokenizer_config.json"))?.unwrap_or_default();
        // As in transformers, the map overrides only a config of the old kind, which doesn't list its added tokens.
        let overrides = !config.contains_key("added_tokens_decoder");
        for (name, token) in read_object(&folder.join("special_tokens_map.json"))?.unwrap_or_default() {
            if overrides || !config.contains_key(&name) {
                config.insert(name, token);
            }
        }
        Ok(Self(config))
    }

    /// The `chat_template` entry.
    pub(super) fn chat_template(&self) -> Option<&Value> {
        self.0.get("chat_template")
    }

    /// `bos_token`, `eos_token` and their like, each with its text.
    pub(super) fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let named = self.0.iter().filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| Some((name.as_str(), content(token)?)))
    }

    /// Extends the `added_tokens` of `tokenizer.json` with those that only this config declares.
    pub(super) fn complete_added_tokens(&self, added: &mut Vec<Value>) {
        let declared = self.0.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
        let mut declared: Vec<_> = declared.filter_map(|(id, token)| Some((id.parse::<u32>().ok()?, token))).collect();
        declared.sort_by_key(|&(id, _)| id);
        let declared = declared.into_iter().map(|(_, token)| (token, token["special"] == true));

        let named = self.0.iter().filter(|(name, _)| name.ends_with("_token")).map(|(_, token)| token);
        let listed = ["additional_special_tokens", "extra_special_tokens"]
            .into_iter()
            .filter_map(|key| self.0.get(key)?.as_array())
            .flatten();

        let mut known: HashSet<String> = added.iter().filter_map(content).map(Into::into).collect();
        for (token, special) in declared.chain(named.chain(listed).map(|token| (token, true))) {
            if let Some(content) = content(token).filter(|&content| known.insert(content.into())) {
                // The library numbers added tokens itself: by the vocabulary, or else in this order.
                let mut entry = serde_json::json!({"id": 0, "content": content, "special": special});
                for flag in ["single_word", "lstrip", "rstrip", "normalized"] {
                    entry[flag] = (token[flag] == true).into();
                }
                added.push(entry);
            }
        }
    }
}

/// The text of a token that is saved as a string or as an object.
fn content(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}
