//! Finds a model's chat template and renders it as transformers does.

use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::{Value as Json, json};

use super::chat::Content;
use super::files::{TokenizerConfig, read_object, read_text};
use super::format::ReplyFormat;
use super::tojson::tojson;
use super::{Chat, TextError};

/// Of a model's named templates, the one for any chat and the one for a chat with tools.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A model's compiled templates, with its special tokens as their globals.
pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    content: Content,
    pub(super) format: ReplyFormat,
}

impl ChatTemplate {
    pub(super) fn from_folder(folder: &Path, config: &TokenizerConfig) -> Result<Self, TextError> {
        let broken = |error: Error| TextError::BrokenTemplate(error.to_string());
        let mut environment = environment().map_err(broken)?;
        for (name, text) in config.named_tokens() {
            environment.add_global(name.to_owned(), text);
        }
        let sources = sources(folder, config).map_err(|error| match error {
            TextError::File { path, reason } => TextError::BrokenTemplate(format!("{}: {reason}", path.display())),
            other => other,
        })?;
        let format = ReplyFormat::of_templates(sources.iter().map(|(_, source)| source.as_str()));
        for (name, source) in sources {
            let source = without_generation_tags(&source.replace("\r\n", "\n"));
            environment.add_template_owned(name, source).map_err(broken)?;
        }
        let mut template = Self { environment, content: Content::Either, format };
        template.content = template.content_taken();
        Ok(template)
    }

    /// Tries both shapes of content. A template that takes only strings fails on parts, or drops or prints them.
    fn content_taken(&self) -> Content {
        const TEXT: &str = "SomeText";
        const OTHER: &str = "OtherField";
        let takes = |content: Json| {
            let text = self.render(&Chat::new(vec![json!({"role": "user", "content": content})]));
            text.is_ok_and(|text| text.contains(TEXT) && !text.contains(OTHER))
        };
        match (takes(TEXT.into()), takes(json!([{"type": "text", "text": TEXT, "other": OTHER}]))) {
            (true, true) => Content::Either,
            (false, true) => Content::Parts,
            (_, false) => Content::String,
        }
    }

    pub(super) fn render(&self, chat: &Chat) -> Result<String, TextError> {
        let variables = chat.variables(self.content)?;
        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| !variables["tools"].is_null());
        let template =
            for_tools.or_else(|| self.environment.get_template(DEFAULT).ok()).ok_or(TextError::NoTemplate)?;
        check_roles(chat, template.source())?;
        template.render(Serde(variables)).map_err(|error| TextError::Render(error.to_string()))
    }
}

/// Refuses a role that neither OpenAI nor the template names, as many templates would drop its message in silence.
fn check_roles(chat: &Chat, source: &str) -> Result<(), TextError> {
    const COMMON: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
    let is_named = |role: &str| ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{role}{quote}")));
    let is_word = |role: &str| role.starts_with(char::is_alphabetic);
    let mut roles = chat.messages.iter().map(|message| message["role"].as_str().unwrap_or_default()).enumerate();
    match roles.find(|(_, role)| !(COMMON.contains(role) || (is_word(role) && is_named(role)))) {
        Some((index, role)) => Err(TextError::InvalidChat(format!(
            "messages[{index}] has the role {:?}, which this model does not know; use one of {}",
            role.chars().take(40).collect::<String>(),
            COMMON.join(", ")
        ))),
        None => Ok(()),
    }
}

/// The named templates of the first place that has any.
fn sources(folder: &Path, config: &TokenizerConfig) -> Result<Vec<(&'static str, String)>, TextError> {
    let mut sources = Vec::new();
    for (name, file) in [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")] {
        sources.extend(read_text(&folder.join(file))?.map(|source| (name, source)));
    }
    if !sources.is_empty() {
        return Ok(sources);
    }
    let file = read_object(&folder.join("chat_template.json"))?.unwrap_or_default();
    match file.get("chat_template").or(config.chat_template()) {
        None | Some(Json::Null) => Err(TextError::NoTemplate),
        Some(Json::String(source)) => Ok(vec![(DEFAULT, source.clone())]),
        Some(Json::Array(list)) => {
            let named =
                |name| Some((name, list.iter().find(|item| item["name"] == name)?["template"].as_str()?.into()));
            Ok([DEFAULT, TOOL_USE].into_iter().filter_map(named).collect())
        }
        Some(_) => Err(TextError::BrokenTemplate("`chat_template` is neither a string nor a list".into())),
    }
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
    });
    // In Python `None` can't be iterated, and strings and dictionaries pass for sequences.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    Ok(environment)
}

/// An error for a template's filter or function to return.
pub(super) fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// `{% generation %}` marks the assistant's text for training. It renders its body in a scope, as `{% with %}` does.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => part.replacen("generation", "with", 1),
            _ => part.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
