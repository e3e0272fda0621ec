//! Writes a grammar, with what may come before it in a reply, as llguidance takes it.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::Grammar;
use crate::text::format::{CALL, CALL_END, Reasoning, THINK, THINK_END, ToolFormat};

/// The white space between two pieces of JSON. It is bounded, or a sampled answer might write nothing else.
const JSON_SPACE: &str = r"\x20|\n[\x20\t]{0,40}";

/// The lexer's work can grow with the square of a regular expression's length, before any of its own limits applies.
const MOST_PATTERN_BYTES: usize = 8 << 10;

/// What a grammar needs to know of the model and the prompt.
#[derive(Clone, Copy)]
pub(super) struct Setting {
    pub(super) reasoning: Reasoning,
    pub(super) tools: Option<ToolFormat>,
    /// Whether a space that opens the first token is left out of the text, as in SentencePiece.
    pub(super) drops_first_space: bool,
}

/// What a reply with tool calls consists of.
enum Calls {
    One,
    Several,
    InText,
}

/// Of [`Grammar::ToolCallsOr`], only the calls.
pub(super) fn translate(grammar: &Grammar, setting: Setting) -> Result<TopLevelGrammar, String> {
    let mut grammars = match grammar {
        Grammar::JsonSchema(schema) => vec![json_schema(schema)?],
        Grammar::Regex(pattern) => vec![GrammarWithLexer::from_regex(short_pattern(pattern)?)],
        Grammar::Choice(choices) if choices.is_empty() => return Err("the list of choices is empty".into()),
        Grammar::Choice(choices) => {
            let choices: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
            vec![GrammarWithLexer::from_lark(format!("start: CHOICE\nCHOICE: {}", choices.join(" | ")))]
        }
        Grammar::ToolCalls { tools, parallel } | Grammar::ToolCallsOr { tools, parallel, .. } => {
            tool_calls(tools, if *parallel { Calls::Several } else { Calls::One }, setting.tools)?
        }
        Grammar::TextWithToolCalls(tools) => tool_calls(tools, Calls::InText, setting.tools)?,
    };
    let space = match grammar {
        _ if !setting.drops_first_space => "",
        // The text may have to start with a space, which must not be the one that is dropped.
        Grammar::Regex(_) | Grammar::Choice(_) => r#"" ""#,
        _ => r#"" "?"#,
    };
    let thought = r"thought /\n{1,2}/?";
    let opening = match setting.reasoning {
        Reasoning::Absent => space.into(),
        Reasoning::Optional => format!("{space} ({} {thought})?", literal(THINK)),
        Reasoning::Open => thought.into(),
    };
    if !opening.is_empty() {
        grammars[0].name = Some("answer".into());
        let rules = format!("start: {opening} @answer\nthought[lazy]: /(?s:.)*/ {}", literal(THINK_END));
        grammars.insert(0, GrammarWithLexer::from_lark(rules));
    }
    Ok(TopLevelGrammar { grammars, max_tokens: None })
}

fn json_schema(schema: &Value) -> Result<GrammarWithLexer, String> {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err("a JSON schema must be an object".into()),
    };
    check_patterns(&schema)?;
    // This replaces any options in the schema, with which llguidance would skip what it can't enforce.
    schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACE});
    Ok(GrammarWithLexer::from_json_schema(schema))
}

fn check_patterns(schema: &Value) -> Result<(), String> {
    let by_name = schema["patternProperties"].as_object().into_iter().flat_map(|fields| fields.keys());
    for pattern in by_name.map(String::as_str).chain(schema["pattern"].as_str()) {
        short_pattern(pattern)?;
    }
    match schema {
        Value::Object(fields) => fields.values().try_for_each(check_patterns),
        Value::Array(items) => items.iter().try_for_each(check_patterns),
        _ => Ok(()),
    }
}

fn short_pattern(pattern: &str) -> Result<&str, String> {
    match pattern.len() {
        ..=MOST_PATTERN_BYTES => Ok(pattern),
        _ => Err(format!("a regular expression can have at most {MOST_PATTERN_BYTES} bytes; simplify it")),
    }
}

/// The rules for calls, then each tool's schema as a grammar of its own, so that its references resolve within it.
fn tool_calls(tools: &[Value], reply: Calls, format: Option<ToolFormat>) -> Result<Vec<GrammarWithLexer>, String> {
    let format = format.ok_or("this model's chat template has no tool calls in the Hermes or Llama 3 format")?;
    if tools.is_empty() {
        return Err("a tool call is required, but there are no `tools`".into());
    }
    let (before, key, after) = match format {
        ToolFormat::Hermes => ("\n", "arguments", format!("\n{CALL_END}")),
        ToolFormat::Llama3 => ("", "parameters", String::new()),
    };
    let (mut grammars, mut calls) = (Vec::new(), Vec::new());
    for (index, tool) in tools.iter().enumerate() {
        let function = tool.get("function").unwrap_or(tool);
        let name = function["name"].as_str().filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| format!("tools[{index}] has no `function.name`"))?;
        let mut schema = match &function["parameters"] {
            Value::Null => json!({"additionalProperties": false}),
            schema @ Value::Object(_) => schema.clone(),
            _ => return Err(format!("the `parameters` of tools[{index}] must be a JSON schema")),
        };
        schema["type"] = "object".into();
        grammars.push(GrammarWithLexer { name: Some(format!("tool{index}")), ..json_schema(&schema)? });
        calls.push(format!("{} @tool{index}", literal(&format!(r#"{}, "{key}": "#, literal(name)))));
    }
    let tag = literal(CALL);
    let start = match (format, reply) {
        (ToolFormat::Hermes, Calls::One) => format!("{tag} call"),
        (ToolFormat::Hermes, Calls::Several) => format!(r#"{tag} call ("\n" {tag} call)*"#),
        (ToolFormat::Hermes, Calls::InText) => format!("(lead call)* TEXT\nlead[lazy]: TEXT {tag}\nTEXT: /(?s:.)*/"),
        (ToolFormat::Llama3, Calls::InText) => r"call | /\s*([^{\s](?s:.)*)?/".into(),
        (ToolFormat::Llama3, _) => "call".into(),
    };
    let (open, close) = (literal(&format!(r#"{before}{{"name": "#)), literal(&format!("}}{after}")));
    let rules = format!("start: {start}\ncall: {open} ({}) {close}", calls.join(" | "));
    grammars.insert(0, GrammarWithLexer { name: Some("calls".into()), ..GrammarWithLexer::from_lark(rules) });
    Ok(grammars)
}

/// Lark spells strings as JSON does.
fn literal(text: &str) -> String {
    json!(text).to_string()
}
