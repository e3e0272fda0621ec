//! A conversation in OpenAI's shape, and its translation into the shape that templates expect.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::TextError;

/// A conversation for the model to continue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chat {
    /// OpenAI messages: each has a `role`, and a `content` that is a string or a list of parts. An assistant's
    /// may be null. A part is `{"type": "text", "text": …}`, or `{"type": "image"}` for the request's next image.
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
    pub(super) fn variables(&self, content: Content) -> Result<Map<String, Value>, TextError> {
        if self.messages.is_empty() {
            return Err(TextError::InvalidChat("`messages` is empty".into()));
        }
        if self.template_kwargs.contains_key("messages") {
            return Err(TextError::InvalidChat("`chat_template_kwargs` can't set `messages`".into()));
        }
        let messages = self.messages.iter().enumerate().map(|(index, message)| {
            for_template(message, content)
                .map_err(|reason| TextError::InvalidChat(format!("messages[{index}] {reason}")))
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

/// The shape in which a template takes a message's content.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    String,
    Parts,
    Either,
}

/// Templates take `tool_calls` only when there are some, and their arguments as objects. They know neither OpenAI's
/// newer name for the system role nor vLLM's for `reasoning_content`.
fn for_template(message: &Value, shape: Content) -> Result<Value, String> {
    let mut fields =
        message.as_object().filter(|_| message["role"].is_string()).ok_or("must be an object with a `role`")?.clone();
    let content = match &message["content"] {
        // Only a reply can lack text, as one that calls tools does.
        Value::Null if message["role"] == "assistant" => shape.of_text(""),
        Value::Null => return Err("has no `content`".into()),
        Value::String(text) => shape.of_text(text),
        Value::Array(parts) => shape.of_parts(parts)?,
        _ => return Err("has a `content` that is not a string, null or a list of parts".into()),
    };
    fields.insert("content".into(), content);
    if message["role"] == "developer" {
        fields.insert("role".into(), "system".into());
    }
    if message["reasoning"].is_string() && message["reasoning_content"].is_null() {
        fields.insert("reasoning_content".into(), message["reasoning"].clone());
    }
    match fields.get_mut("tool_calls") {
        Some(Value::Array(calls)) if !calls.is_empty() => {
            for arguments in calls.iter_mut().filter_map(|call| call.pointer_mut("/function/arguments")) {
                // Arguments that aren't JSON stay as the model wrote them.
                let json = arguments.as_str().map(|json| if json.is_empty() { "{}" } else { json });
                if let Some(Ok(parsed)) = json.map(serde_json::from_str) {
                    *arguments = parsed;
                }
            }
        }
        None | Some(Value::Null | Value::Array(_)) => drop(fields.shift_remove("tool_calls")),
        Some(_) => return Err("has `tool_calls` that are not a list".into()),
    }
    Ok(fields.into())
}

impl Content {
    fn of_text(self, text: &str) -> Value {
        if self == Self::Parts { json!([{"type": "text", "text": text}]) } else { text.into() }
    }

    fn of_parts(self, parts: &[Value]) -> Result<Value, String> {
        let mut texts = Vec::new();
        for part in parts {
            match part["type"].as_str().ok_or("has a content part without a `type`")? {
                "text" => texts.push(part["text"].as_str().ok_or("has a text part without a `text` string")?),
                "image" if self != Self::String => {}
                "image" => return Err("has an image, but this model takes only text".into()),
                kind => return Err(format!("has a content part of type {kind:?}, which this model doesn't take")),
            }
        }
        Ok(if self == Self::String || parts.is_empty() { self.of_text(&texts.join("\n")) } else { parts.into() })
    }
}
