//! Writes a grammar, with what may come before it in a reply, as llguidance takes it.

use std::collections::HashMap;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::Grammar;
use crate::text::format::{CALL, CALL_END, Reasoning, THINK, THINK_END, ToolFormat};

/// The white space between two pieces of JSON. It is bounded, or a sampled answer might write nothing else.
const JSON_SPACE: &str = r"\x20|\n[\x20\t]{0,40}";

/// The lexer's work can grow with the square of a regular expression's length, before any of its own limits applies.
const MOST_PATTERN_BYTES: usize = 8 << 10;
const MOST_LARK_BYTES: usize = 32 << 10;

/// What a grammar needs to know of the model and the prompt.
#[derive(Clone, Copy)]
pub(super) struct Setting {
    pub(super) reasoning: Reasoning,
    pub(super) tools: Option<ToolFormat>,
    /// Whether a space that opens the first token is left out of the text, as in SentencePiece.
    pub(super) drops_first_space: bool,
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
        Grammar::Lark(text) if text.len() > MOST_LARK_BYTES || !terminals_are_short(text) => {
            return Err(format!(
                "a Lark grammar, and each of its terminals written out, can have at most {MOST_LARK_BYTES} bytes"
            ));
        }
        Grammar::Lark(text) => vec![GrammarWithLexer::from_lark(text.clone())],
        Grammar::ToolCalls { tools, parallel } | Grammar::ToolCallsOr { tools, parallel, .. } => {
            tool_calls(tools, *parallel, setting.tools)?
        }
    };
    let space = match grammar {
        _ if !setting.drops_first_space => "",
        Grammar::JsonSchema(_) | Grammar::ToolCalls { .. } | Grammar::ToolCallsOr { .. } => r#"" "?"#,
        // The text may have to start with a space, which must not be the one that is dropped.
        _ => r#"" ""#,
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

/// Terminals are made of terminals, so a few lines can spell a pattern of any length. Names inside strings count too.
fn terminals_are_short(lark: &str) -> bool {
    const MOST_NESTING: usize = 64;
    let words =
        |text| str::split(text, |it: char| !it.is_alphanumeric() && !"_-".contains(it)).filter(|it| !it.is_empty());
    let (mut bodies, mut name) = (HashMap::<_, Vec<_>>::new(), "");
    for line in lark.lines().filter(|line| !line.trim_start().starts_with(['#', '/'])) {
        let head = line.split_once(':').filter(|_| !line.trim_start().starts_with('|'));
        name = head.and_then(|(head, _)| words(head).next()).unwrap_or(name);
        if !name.contains(char::is_lowercase) && !name.is_empty() {
            bodies.entry(name).or_default().push(line);
        }
    }
    let mut lengths = HashMap::new();
    for _ in 0..MOST_NESTING {
        let length = |name: &str, line| {
            let others = words(line).filter(|&word| word != name).filter_map(|word| lengths.get(word));
            str::len(line) + others.sum::<usize>()
        };
        let next: HashMap<_, usize> =
            bodies.iter().map(|(&name, lines)| (name, lines.iter().map(|&line| length(name, line)).sum())).collect();
        if next.values().any(|&length| length > MOST_LARK_BYTES) {
            return false;
        } else if next == lengths {
            return true;
        }
        lengths = next;
    }
    false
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
fn tool_calls(tools: &[Value], parallel: bool, format: Option<ToolFormat>) -> Result<Vec<GrammarWithLexer>, String> {
    let format = format.ok_or("this model's chat template has no tool calls in the Hermes or Llama 3 format")?;
    if tools.is_empty() {
        return Err("a tool call is required, but there are no `tools`".into());
    }
    let (before, key, after) = match format {
        ToolFormat::Hermes => (format!("{CALL}\n"), "arguments", format!("\n{CALL_END}")),
        ToolFormat::Llama3 => (String::new(), "parameters", String::new()),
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
    let more = if parallel && format == ToolFormat::Hermes { r#"("\n" call)*"# } else { "" };
    let (open, close) = (literal(&format!(r#"{before}{{"name": "#)), literal(&format!("}}{after}")));
    let rules = format!("start: call {more}\ncall: {open} ({}) {close}", calls.join(" | "));
    grammars.insert(0, GrammarWithLexer { name: Some("calls".into()), ..GrammarWithLexer::from_lark(rules) });
    Ok(grammars)
}

/// Lark spells strings as JSON does.
fn literal(text: &str) -> String {
    json!(text).to_string()
}
