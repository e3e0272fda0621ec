//! Splits a reply into reasoning, answer and tool calls as it streams.
//!
//! The parser reads a character at a time, so the result can't depend on where the text is cut.

mod call;
#[cfg(test)]
mod tests;

use std::mem::take;

use self::call::Scanner;
pub use self::call::ToolCall;
use super::format::{CALL, PYTHON_TAG, Reasoning, THINK, THINK_END, ToolFormat};

/// The next part of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyPart {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A whole call.
    ToolCall(ToolCall),
}

/// A reply without its markup and the blank lines around that.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// What the model thought before it answered.
    pub reasoning: String,
    /// The answer. A malformed tool call stays here, as it was written.
    pub content: String,
    /// The well-formed calls, in order.
    pub tool_calls: Vec<ToolCall>,
}

impl Extend<ReplyPart> for Reply {
    fn extend<I: IntoIterator<Item = ReplyPart>>(&mut self, parts: I) {
        for part in parts {
            match part {
                ReplyPart::Reasoning(text) => self.reasoning += &text,
                ReplyPart::Content(text) => self.content += &text,
                ReplyPart::ToolCall(call) => self.tool_calls.push(call),
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Only white space so far: reasoning may open.
    Opening,
    Reasoning,
    /// No text of the answer so far: a call without tags may start.
    BeforeText,
    Text,
    Call(ToolFormat, Scanner),
}

/// Parses one reply. [`Tokenizer::reply_parser`](super::Tokenizer::reply_parser) makes one.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    tools: Option<ToolFormat>,
    state: State,
    /// White space that is dropped if only markup follows it.
    blank: String,
    /// What follows `blank` and may be a tag or a call.
    held: String,
    /// Whether the reasoning or the answer, whichever this is, has had any text.
    has_text: bool,
    /// Whether markup has come since the last text.
    after_markup: bool,
    parts: Vec<ReplyPart>,
}

impl ReplyParser {
    pub(super) fn new(reasoning: Reasoning, tools: Option<ToolFormat>) -> Self {
        let state = match reasoning {
            Reasoning::Absent => State::BeforeText,
            Reasoning::Optional => State::Opening,
            Reasoning::Open => State::Reasoning,
        };
        let (blank, held, parts) = Default::default();
        Self { tools, state, blank, held, has_text: false, after_markup: reasoning == Reasoning::Open, parts }
    }

    /// Reads more of the reply, and returns what is now certain.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.read(text);
        take(&mut self.parts)
    }

    /// Ends the reply, and returns what was held back.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        match self.state {
            State::Call(format, _) => self.end_call(format),
            _ => self.release(),
        }
        let blank = take(&mut self.blank);
        if !self.after_markup && !matches!(self.state, State::Reasoning) {
            self.append(&blank);
        }
        take(&mut self.parts)
    }

    /// Parses a whole reply.
    pub fn parse(mut self, text: &str) -> Reply {
        let mut reply = Reply::default();
        self.read(text);
        reply.extend(self.finish());
        reply
    }

    fn read(&mut self, text: &str) {
        text.chars().for_each(|character| self.step(character));
    }

    fn step(&mut self, character: char) {
        match &mut self.state {
            State::Opening if self.held.is_empty() && character.is_whitespace() => self.blank.push(character),
            State::Opening => {
                self.held.push(character);
                if self.held == THINK {
                    self.start_section(State::Reasoning);
                } else if !THINK.starts_with(&self.held) {
                    self.reread_as(State::BeforeText);
                }
            }
            State::Reasoning => {
                if self.completes(THINK_END, character) {
                    self.start_section(State::BeforeText);
                }
            }
            State::BeforeText => self.before_text(character),
            State::Text if self.tools == Some(ToolFormat::Hermes) => {
                if self.completes(CALL, character) {
                    self.state = State::Call(ToolFormat::Hermes, Scanner::default());
                }
            }
            State::Text => self.show(character),
            State::Call(format, scanner) => {
                self.held.push(character);
                let format = *format;
                if scanner.ends(&self.held, character, format) {
                    self.end_call(format);
                }
            }
        }
    }

    fn before_text(&mut self, character: char) {
        let is_llama = self.tools == Some(ToolFormat::Llama3);
        let separates = character.is_whitespace() || character == ';' && self.after_markup;
        if is_llama && separates && self.held.is_empty() {
            self.blank.push(character);
        } else if is_llama && character == '{' && ["", PYTHON_TAG].contains(&&*self.held) {
            self.state = State::Call(ToolFormat::Llama3, Scanner::default());
            self.step(character);
        } else {
            self.held.push(character);
            if !(is_llama && PYTHON_TAG.starts_with(&self.held)) {
                self.reread_as(State::Text);
            }
        }
    }

    fn reread_as(&mut self, state: State) {
        self.state = state;
        let held = take(&mut self.held);
        self.read(&held);
    }

    fn start_section(&mut self, state: State) {
        self.held.clear();
        self.blank.clear();
        (self.state, self.has_text, self.after_markup) = (state, false, true);
    }

    /// Reads a character of text in which `tag` may come. No tag has its first character twice.
    fn completes(&mut self, tag: &str, character: char) -> bool {
        if !tag[self.held.len()..].starts_with(character) {
            self.release();
        }
        match tag[self.held.len()..].starts_with(character) {
            true => self.held.push(character),
            false => self.show(character),
        }
        self.held.len() == tag.len()
    }

    fn end_call(&mut self, format: ToolFormat) {
        if let Some(call) = ToolCall::read(&self.held, format) {
            self.parts.push(ReplyPart::ToolCall(call));
            self.held.clear();
            if !self.has_text {
                self.blank.clear();
            }
            (self.state, self.after_markup) = (State::BeforeText, true);
        } else {
            self.state = State::Text;
            self.release();
        }
    }

    /// What was held is text after all.
    fn release(&mut self) {
        take(&mut self.held).chars().for_each(|character| self.show(character));
    }

    fn show(&mut self, character: char) {
        let markup_may_follow = matches!(self.state, State::Reasoning) || self.tools == Some(ToolFormat::Hermes);
        if character.is_whitespace() && (markup_may_follow || self.after_markup) {
            return self.blank.push(character);
        }
        let blank = take(&mut self.blank);
        // After markup, a text starts with its first line that isn't blank.
        let start = if self.after_markup && !self.has_text { blank.rfind('\n').map_or(0, |at| at + 1) } else { 0 };
        self.append(&blank[start..]);
        self.append(character.encode_utf8(&mut [0; 4]));
        (self.has_text, self.after_markup) = (true, false);
    }

    fn append(&mut self, text: &str) {
        match (self.parts.last_mut(), self.state) {
            _ if text.is_empty() => {}
            (Some(ReplyPart::Reasoning(last)), State::Reasoning) | (Some(ReplyPart::Content(last)), _) => *last += text,
            (_, State::Reasoning) => self.parts.push(ReplyPart::Reasoning(text.into())),
            _ => self.parts.push(ReplyPart::Content(text.into())),
        }
    }
}
