//! Text to tokens and back: the tokenizer, chat templates, and streaming with stop strings.

mod chat;
mod detokenizer;
mod error;
mod files;
mod grammar;
mod pieces;
mod stop;
mod template;
mod tojson;
mod tokenizer;

#[cfg(test)]
mod tests;

pub use chat::Chat;
pub use detokenizer::{Detokenizer, Piece};
pub use error::TextError;
pub use grammar::Grammar;
pub(crate) use grammar::Grammars;
pub use tokenizer::Tokenizer;
