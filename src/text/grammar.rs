//! Grammars that an answer must match.

use std::sync::Arc;

use serde_json::Value;

use super::{TextError, Tokenizer};
use crate::Token;
use crate::sampling::Constraint;

/// What an answer must look like.
#[derive(Clone, Debug, PartialEq)]
pub enum Grammar {
    /// JSON that is valid under this schema.
    JsonSchema(Value),
}

/// Compiles grammars for one tokenizer.
pub(crate) struct Grammars {}

impl Grammars {
    /// Does no work until the first grammar. `vocab` is the model's.
    pub fn new(_tokenizer: Arc<Tokenizer>, _vocab: usize) -> Self {
        Self {}
    }

    /// A constraint for one answer, which any of `end_tokens` may end once it is complete.
    pub fn compile(&self, _grammar: &Grammar, _end_tokens: &[Token]) -> Result<Box<dyn Constraint>, TextError> {
        todo!()
    }
}
