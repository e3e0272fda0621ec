//! A conversation in OpenAI's shape, and its translation into the shape that templates expect.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::TextError;

/// A conversation for the model to continue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chat {
    /// OpenAI messages: each has a `role`, and a `content` that is a string or a list of text parts. An
    /// assistant's may be null.
    pub messages: Vec<Value>,
    /// OpenAI tool definitions.
    pub tools: Vec<Value>,
    /// Whether to end with the opening of the assistant's turn.
    pub add_generation_prompt: bool,
    /// More variables for the template, such as `enable_thinking`: a request's `chat_template_kwargs`.
    pub template_kwargs: Map<String, Value>,
}

impl Chat {
    /// A chat that asks for the assistant's reply to `messages`.
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, tools: Vec::new(), add_generation_prompt: true, template_kwargs: Map::new() }
    }

    /// A chat of one user message, after a system message if there is one.
    pub fn from_prompt(system: Option<&str>, user: &str) -> Self {
        let turns = system.map(|system| ("system", system)).into_iter().chain([("user", user)]);
        Self::new(turns.map(|(role, content)| json!({"role": role, "content": content})).collect())
    }

    /// The variables that a template sees.
    pub(super) fn variables(&self) -> Result<Map<String, Value>, TextError> {
        if self.messages.is_empty() {
            return Err(TextError::InvalidChat("`messages` is empty".into()));
        }
        if self.template_kwargs.contains_key("messages") {
            return Err(TextError::InvalidChat("`chat_template_kwargs` can't set `messages`".into()));
        }
        let messages = self.messages.iter().enumerate().map(|(index, message)| {
            for_template(message).map_err(|reason| TextError::InvalidChat(format!("messages[{index}] {reason}")))
        });
        let mut variables = Map::from_iter([
            ("messages".into(), messages.collect::<Result<Value, _>>()?),
            ("tools".into(), (!self.tools.is_empty()).then(|| self.tools.clone()).into()),
            ("documents".into(), Value::Null),
            ("add_generation_prompt".into(), self.add_generation_prompt.into()),
        ]);
        variables.extend(self.template_kwargs.clone());
        Ok(variables)
    }
}

/// Templates take `content` as one string, `tool_calls` only when there are some, and their arguments as objects.
fn for_template(message: &Value) -> Result<Value, String> {
    let mut fields =
        message.as_object().filter(|_| message["role"].is_string()).ok_or("must be an object with a `role`")?.clone();
    let content = match &message["content"] {
        // Only a reply can lack text, as one that calls tools does.
        Value::Null if message["role"] == "assistant" => String::new(),
        Value::Null => return Err("has no `content`".into()),
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(part_text).collect::<Result<Vec<_>, _>>()?.join("\n"),
        _ => return Err("has a `content` that is not a string, null or a list of parts".into()),
    };
    fields.insert("content".into(), content.into());
    match fields.get_mut("tool_calls") {
        Some(Value::Array(calls)) if !calls.is_empty() => {
            for arguments in calls.iter_mut().filter_map(|call| call.pointer_mut("/function/arguments")) {
                // Arguments that aren't JSON stay as the model wrote them.
                if let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str) {
                    *arguments = parsed;
                }
            }
        }
        None | Some(Value::Null | Value::Array(_)) => drop(fields.shift_remove("tool_calls")),
        Some(_) => return Err("has `tool_calls` that are not a list".into()),
    }
    Ok(fields.into())
}

fn part_text(part: &Value) -> Result<&str, String> {
    match part["type"].as_str() {
        Some("text") => part["text"].as_str().ok_or_else(|| "has a text part without a `text` string".into()),
        Some(kind) => Err(format!("has a content part of type {kind:?}, but this model takes only text")),
        None => Err("has a content part without a `type`".into()),
    }
}
