//! Reads the JSON of a tool call.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::text::format::{CALL, CALL_END, PYTHON_TAG, ToolFormat};

/// A function that the model wants called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// A JSON object, as the model wrote it.
    pub arguments: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
    #[serde(rename = "type")]
    _kind: Option<IgnoredAny>,
}

impl ToolCall {
    /// The call that `text` spells, with its markup, if it is well formed. The closing tag may be missing.
    pub(super) fn read(text: &str, format: ToolFormat) -> Option<Self> {
        let json = match format {
            ToolFormat::Hermes => text.strip_suffix(CALL_END).unwrap_or(text).strip_prefix(CALL)?,
            ToolFormat::Llama3 => text.strip_prefix(PYTHON_TAG).unwrap_or(text),
        };
        let Written { name, arguments, .. } = object(json)?;
        let arguments = match arguments {
            // Some models quote the object, as OpenAI's API does.
            Some(raw) => serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().to_owned()),
            None if format == ToolFormat::Hermes => "{}".into(),
            // With no tags around it, an object that only has a name is an answer.
            None => return None,
        };
        object::<IgnoredAny>(&arguments)?;
        (!name.is_empty()).then_some(Self { name, arguments })
    }
}

fn object<'a, T: Deserialize<'a>>(json: &'a str) -> Option<T> {
    json.trim_start().starts_with('{').then(|| serde_json::from_str(json).ok())?
}

/// Follows JSON far enough to tell where a call ends.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    /// Reads `last`, the last character of `text`, and returns whether it ends the call.
    pub(super) fn ends(&mut self, text: &str, last: char, format: ToolFormat) -> bool {
        let escaped = std::mem::take(&mut self.escaped);
        match last {
            // No JSON string spans lines, so a stray quote costs one call and not those after it.
            '\n' => self.in_string = false,
            '"' if !escaped => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = last == '\\' && !escaped,
            '>' if format == ToolFormat::Hermes => return text.ends_with(CALL_END),
            '{' => self.depth += 1,
            '}' => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0 && format == ToolFormat::Llama3;
            }
            _ => {}
        }
        false
    }
}
