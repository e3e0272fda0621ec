//! Prints one answer as it streams, and its timings.

use std::io::{self, Write};

use anyhow::Context;
use rankwise::runtime::{LlmInferenceRuntime, Prompt, Request, Response};
use rankwise::text::{ReplyParser, ReplyPart};

/// A parser for the answer to `request`, if that is a chat.
pub fn reply_parser(runtime: &LlmInferenceRuntime, request: &Request) -> Option<ReplyParser> {
    let Prompt::Chat(chat) = &request.prompt else { return None };
    Some(runtime.tokenizer()?.reply_parser(chat))
}

/// Writes an answer to standard output. With a parser, its reasoning goes to standard error.
pub struct Printer {
    parser: Option<ReplyParser>,
    is_reasoning: bool,
    answer: String,
}

impl Printer {
    pub fn new(parser: Option<ReplyParser>) -> Self {
        Self { parser, is_reasoning: false, answer: String::new() }
    }

    pub fn push(&mut self, text: String) -> anyhow::Result<()> {
        match &mut self.parser {
            Some(parser) => parser.push(&text).into_iter().try_for_each(|part| self.show(part)),
            None => self.show(ReplyPart::Content(text)),
        }
    }

    /// Ends the line, and returns the answer without its reasoning.
    pub fn finish(mut self) -> anyhow::Result<String> {
        self.parser.take().into_iter().flat_map(|mut parser| parser.finish()).try_for_each(|part| self.show(part))?;
        self.end_reasoning();
        print("\n").map(|()| self.answer)
    }

    fn show(&mut self, part: ReplyPart) -> anyhow::Result<()> {
        match part {
            ReplyPart::Reasoning(text) => {
                self.is_reasoning = true;
                let _ = io::stderr().write_all(text.as_bytes());
            }
            ReplyPart::Content(text) => {
                self.end_reasoning();
                self.answer += &text;
                print(&text)?;
            }
            // The command line offers no tools.
            ReplyPart::ToolCall(_) => {}
        }
        Ok(())
    }

    fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.is_reasoning) {
            let _ = io::stderr().write_all(b"\n\n");
        }
    }
}

pub fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).context("cannot write the answer")
}

pub fn timings(response: &Response, strategy: &str) -> String {
    let Response { prompt_tokens, cached_tokens, time_to_first_token: first, speculation: drafts, .. } = response;
    let tokens = response.token_ids.len();
    let rate = tokens.saturating_sub(1) as f64 / (response.time_to_last_token - *first).as_secs_f64();
    let when = |applies: bool, text: String| if applies { text } else { String::new() };
    format!(
        "{prompt_tokens} prompt tokens{} in {:.1} ms; {tokens} generated{}{}",
        when(*cached_tokens > 0, format!(" ({cached_tokens} cached)")),
        first.as_secs_f64() * 1e3,
        when(tokens > 1, format!(" at {rate:.1} tokens/s")),
        when(
            drafts.drafted_tokens > 0,
            format!("; {} of {} drafts accepted ({strategy})", drafts.accepted_tokens, drafts.drafted_tokens)
        ),
    )
}
