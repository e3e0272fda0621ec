//! Streams the text of one answer and ends it at a stop string.

use std::sync::Arc;

use super::Tokenizer;
use super::pieces::TextDecoder;
use super::stop::StopMatcher;
use crate::Token;

/// The text that has become safe to stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece<'a> {
    /// Whole characters, none of them part of a stop string. Often empty.
    pub text: &'a str,
    /// Whether a stop string has ended the answer. Later tokens then add nothing.
    pub stopped: bool,
}

/// Turns the tokens of one answer into text as they come, with constant work for each.
pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    decoder: TextDecoder,
    stops: Vec<StopMatcher>,
    /// How many more tokens can't end the answer.
    exempt: usize,
    /// The piece last returned, then the text held back because it may start a stop string.
    text: String,
    returned: usize,
    stopped: bool,
}

impl Detokenizer {
    /// Starts an answer that ends before the earliest of `stops`. Empty stop strings are ignored.
    ///
    /// The answer continues the text of `prompt`, so it keeps a leading space. With an empty `prompt` it is a
    /// text of its own, as a chat's reply is, and equals [`Tokenizer::decode`] of its tokens.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[Token], stops: &[String]) -> Self {
        Self {
            decoder: TextDecoder::after(&tokenizer.pieces, prompt),
            tokenizer,
            stops: stops.iter().filter_map(|stop| StopMatcher::new(stop)).collect(),
            exempt: 0,
            text: String::new(),
            returned: 0,
            stopped: false,
        }
    }

    /// Ignores the stop strings that are complete within the first `count` tokens.
    pub fn with_min_tokens(mut self, count: usize) -> Self {
        self.exempt = count;
        self
    }

    /// Whether the text shows special tokens. By default it doesn't.
    pub fn with_special_tokens(mut self, shown: bool) -> Self {
        self.decoder.shows_special = shown;
        self
    }

    /// Adds the answer's next token.
    pub fn push(&mut self, token: Token) -> Piece<'_> {
        self.text.drain(..self.returned);
        if !self.stopped {
            let from = self.text.len();
            self.decoder.push(&self.tokenizer.pieces, token, &mut self.text);
            let stop = self.stops.iter_mut().filter_map(|stop| stop.scan(&self.text, from)).min();
            if self.exempt > 0 {
                self.exempt -= 1;
            } else if let Some(start) = stop {
                self.text.truncate(start);
                self.stops.clear();
                self.stopped = true;
            }
        }
        let held = self.stops.iter().map(StopMatcher::matched).max().unwrap_or(0);
        self.returned = self.text.len() - held;
        Piece { text: &self.text[..self.returned], stopped: self.stopped }
    }

    /// Ends the answer, and returns the text that was held back. That is nothing after a stop string.
    pub fn finish(&mut self) -> String {
        let mut rest = self.text.split_off(self.returned);
        if !self.stopped {
            self.decoder.finish(&mut rest);
        }
        self.stops.clear();
        rest
    }
}
