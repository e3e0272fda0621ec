//! How a model marks its reasoning and its tool calls, as its chat template shows.

pub(super) const THINK: &str = "<think>";
pub(super) const THINK_END: &str = "</think>";
pub(super) const CALL: &str = "<tool_call>";
pub(super) const CALL_END: &str = "</tool_call>";
/// A special token that Llama 3 may write before a call.
pub(super) const PYTHON_TAG: &str = "<|python_tag|>";

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ToolFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`, anywhere in the answer. Qwen uses it too.
    Hermes,
    /// `{"name": …, "parameters": …}` at the start of the answer.
    Llama3,
}

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reasoning {
    /// The model doesn't reason, or the prompt has closed the tags.
    Absent,
    /// The model may open the tags.
    Optional,
    /// The prompt has opened the tags.
    Open,
}

impl Reasoning {
    /// What follows a prompt of a model that reasons.
    pub(super) fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            prompt if prompt.ends_with(THINK) => Self::Open,
            prompt if prompt.ends_with(THINK_END) => Self::Absent,
            _ => Self::Optional,
        }
    }
}

/// The markup in a model's replies.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ReplyFormat {
    pub(super) reasons: bool,
    pub(super) tools: Option<ToolFormat>,
}

impl ReplyFormat {
    pub(super) fn of_templates<'a>(sources: impl Iterator<Item = &'a str> + Clone) -> Self {
        let has = |text: &str| sources.clone().any(|source| source.contains(text));
        // Some models put XML, not JSON, between Hermes' tags.
        let tools = if has(CALL) && !has("<function=") && !has("<arg_key>") {
            Some(ToolFormat::Hermes)
        } else {
            (has("ipython") && has("parameters")).then_some(ToolFormat::Llama3)
        };
        Self { reasons: has(THINK) || has(THINK_END), tools }
    }

    /// The tags that a reply can't be parsed without. They show in text even where they are special tokens.
    pub(super) fn tags(self) -> Vec<&'static str> {
        let pairs = [(self.reasons, [THINK, THINK_END]), (self.tools == Some(ToolFormat::Hermes), [CALL, CALL_END])];
        pairs.into_iter().filter(|&(used, _)| used).flat_map(|(_, pair)| pair).collect()
    }
}
