//! A JSON body whose fields are taken one by one, so that none goes unnoticed.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::runtime::error::{RequestError, invalid};

/// Fields that do not change an answer.
const IGNORED: [&str; 11] = [
    "model",
    "user",
    "safety_identifier",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "stream",
    "stream_options",
];

/// A body's fields that have not been read yet. A null is the same as an absent field.
pub(crate) struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, RequestError> {
        crate::json::take(&mut self.0, name).map_err(invalid)
    }

    /// Refuses what is left, unless it asks for what happens anyway.
    pub fn refuse_rest(self) -> Result<(), RequestError> {
        let is_harmless = |name: &str, value: &Value| match name {
            "n" | "best_of" | "length_penalty" => value.as_f64() == Some(1.0),
            "priority" => value == 0,
            "suffix" => value == "",
            "bad_words" => value.as_array().is_some_and(Vec::is_empty),
            "modalities" => value.as_array().is_some_and(|kinds| kinds == &["text"]),
            "parallel_tool_calls" => value == true,
            "echo"
            | "use_beam_search"
            | "include_stop_str_in_output"
            | "continue_final_message"
            | "spaces_between_special_tokens"
            | "return_tokens_as_token_ids" => value == false,
            _ => IGNORED.contains(&name),
        };
        match self.0.iter().find(|(name, value)| !value.is_null() && !is_harmless(name, value)) {
            Some((name, _)) => Err(invalid(format!("the field {name:?} is not supported, or not with this value"))),
            None => Ok(()),
        }
    }
}
