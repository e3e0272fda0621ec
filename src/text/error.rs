//! What can go wrong between text and tokens.

use std::path::PathBuf;

/// A tokenizer that can't be loaded, a prompt that can't be turned into tokens, or a grammar that can't be kept.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TextError {
    /// The model's folder lacks `tokenizer.json`.
    #[error("{0} has no tokenizer.json; copy the model's own there, or write one with transformers' `save_pretrained`")]
    NoTokenizer(PathBuf),
    /// A file of the tokenizer is unreadable or malformed.
    #[error("cannot load {path}: {reason}; fix the file or download it again")]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A chat was given to a model that has no template for it.
    #[error("this model has no chat template; send a plain prompt instead (`--raw`, or `prompt` in a request)")]
    NoTemplate,
    /// A chat was given to a model whose template can't be read or compiled.
    #[error("this model's chat template is broken ({0}); fix it, or send a plain prompt instead (`--raw`)")]
    BrokenTemplate(String),
    /// The chat doesn't have the shape of OpenAI's messages.
    #[error("invalid chat: {0}")]
    InvalidChat(String),
    /// The template raised an error on this chat.
    #[error("the model's chat template refused these messages: {0}")]
    Render(String),
    /// The tokenizer has no tokens for this text.
    #[error("cannot tokenize the prompt: {0}")]
    Encode(String),
    /// A grammar is malformed, too large, or asks for what can't be enforced.
    #[error("cannot use this schema or grammar: {0}")]
    Grammar(String),
}

impl TextError {
    pub(super) fn file(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }
}
