//! The fields that say what an answer must look like: formats, grammars and the choice of a tool.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::runtime::RequestError;
use crate::runtime::error::invalid;
use crate::text::Grammar;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

impl Fields {
    /// The answer's grammar. It removes `tools` if the model may not call them.
    pub(super) fn grammar(&mut self, tools: &mut Vec<Value>) -> Result<Option<Grammar>, RequestError> {
        let format = self.format()?;
        Ok(match (self.forced_calls(tools)?, format) {
            // A format is for the text of a reply, which a call does not have.
            (Some(calls), _) => Some(calls),
            (None, Some(answer)) if !tools.is_empty() => {
                let parallel = self.take("parallel_tool_calls")?.unwrap_or(true);
                Some(Grammar::ToolCallsOr { tools: tools.clone(), parallel, answer: answer.into() })
            }
            (None, format) => format.or_else(|| strict_calls(tools)),
        })
    }

    fn format(&mut self) -> Result<Option<Grammar>, RequestError> {
        let mut grammars = Vec::from_iter(match self.take("response_format")? {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject) => Some(any_object()),
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(Grammar::JsonSchema(json_schema.schema)),
        });
        grammars.extend(self.vllm_grammars("guided_")?);
        if let Some(mut nested) = self.take::<Map<_, _>>("structured_outputs")?.map(Fields) {
            grammars.extend(nested.vllm_grammars("")?);
            grammars.extend(nested.take("json_object")?.filter(|&wanted| wanted).map(|_: bool| any_object()));
            nested.refuse_rest()?;
        }
        match grammars.len() {
            0 | 1 => Ok(grammars.pop()),
            _ => Err(invalid("give only one of `response_format`, `structured_outputs` and the `guided_` fields")),
        }
    }

    fn vllm_grammars(&mut self, prefix: &str) -> Result<impl Iterator<Item = Grammar> + use<>, RequestError> {
        let [json, regex, choice] = ["json", "regex", "choice"].map(|name| [prefix, name].concat());
        let schema = match self.take(&json)? {
            Some(Value::String(text)) => {
                Some(serde_json::from_str(&text).map_err(|error| invalid(format!("`{json}` is not JSON: {error}")))?)
            }
            schema => schema,
        };
        let grammars = [
            schema.map(Grammar::JsonSchema),
            self.take(&regex)?.map(Grammar::Regex),
            self.take(&choice)?.map(Grammar::Choice),
        ];
        Ok(grammars.into_iter().flatten())
    }

    fn forced_calls(&mut self, tools: &mut Vec<Value>) -> Result<Option<Grammar>, RequestError> {
        if let Some(index) = tools.iter().position(|tool| name_of(tool).is_none()) {
            return Err(invalid(format!(
                r#"tools[{index}] must be {{"type": "function", "function": {{"name": ...}}}}"#
            )));
        }
        let choice = self.take("tool_choice")?.unwrap_or(json!("auto"));
        if choice == "none" {
            tools.clear();
        }
        // Without a grammar, only a caller that drops the later calls can honour `parallel_tool_calls`.
        if choice == "auto" && !tools.is_empty() {
            return Ok(None);
        }
        let parallel = self.take("parallel_tool_calls")?.unwrap_or(true);
        match (choice.as_str(), name_of(&choice)) {
            (Some("none" | "auto"), _) => Ok(None),
            (Some("required"), _) if tools.is_empty() => Err(invalid("`tool_choice` \"required\" needs `tools`")),
            (Some("required"), _) => Ok(Some(Grammar::ToolCalls { tools: tools.clone(), parallel })),
            (_, Some(name)) => match tools.iter().find(|tool| name_of(tool) == Some(name)) {
                Some(tool) => Ok(Some(Grammar::ToolCalls { tools: vec![tool.clone()], parallel: false })),
                None => Err(invalid(format!("`tool_choice` names {name:?}, which is not among `tools`"))),
            },
            _ => Err(invalid("`tool_choice` must be \"none\", \"auto\", \"required\" or a named function")),
        }
    }
}

/// If any tool is `strict`, what holds those that are to their schemas.
fn strict_calls(tools: &[Value]) -> Option<Grammar> {
    let is_strict = |tool: &Value| tool["function"]["strict"] == true;
    let held = |tool: &Value| match is_strict(tool) {
        true => tool.clone(),
        false => json!({"function": {"name": name_of(tool), "parameters": {}}}),
    };
    tools.iter().any(is_strict).then(|| Grammar::TextWithToolCalls(tools.iter().map(held).collect()))
}

fn any_object() -> Grammar {
    Grammar::JsonSchema(json!({"type": "object"}))
}

fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str().filter(|_| tool["type"] == "function")
}
