//! Text to tokens and back: the tokenizer, chat templates, streaming with stop strings, grammars, and the parts
//! of a reply.

mod chat;
mod detokenizer;
mod encoder;
mod error;
mod files;
mod format;
mod grammar;
mod pieces;
mod reply;
mod stop;
mod template;
mod tojson;
mod tokenizer;

#[cfg(test)]
mod tests;

pub use chat::Chat;
pub(crate) use detokenizer::Detokenizer;
pub use error::TextError;
pub(crate) use grammar::Grammars;
pub use grammar::{Grammar, isolate_grammars};
pub use reply::{Reply, ReplyParser, ReplyPart, ToolCall};
pub use tokenizer::Tokenizer;
