//! A model's tokenizer and chat template, loaded from its folder.

use std::path::Path;
use std::sync::Mutex;

use tokenizers::EncodeOptions;

use super::files::{TokenizerConfig, read_text};
use super::format::{Reasoning, ReplyFormat};
use super::pieces::{Pieces, TextDecoder};
use super::template::ChatTemplate;
use super::{Chat, ReplyParser, TextError, encoder};
use crate::Token;
use crate::sync::lock;

/// Tokenizing can take 60 bytes of memory for each byte of text, so there is a limit, and long texts take turns.
const MOST_TEXT_BYTES: usize = 8 << 20;
const LONG_TEXT_BYTES: usize = 1 << 20;
static LONG_TEXT_TURN: Mutex<()> = Mutex::new(());

/// Turns prompts and chats into tokens, and tokens into text. Threads share it through an `Arc`.
pub struct Tokenizer {
    encoder: tokenizers::Tokenizer,
    pub(super) pieces: Pieces,
    pub(super) format: ReplyFormat,
    /// A missing or broken template is an error only for those who send a chat.
    template: Result<ChatTemplate, TextError>,
}

impl Tokenizer {
    /// Loads `tokenizer.json`, with the special tokens and the chat template that are saved beside it.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self, TextError> {
        let folder = folder.as_ref();
        let config = TokenizerConfig::from_folder(folder)?;
        let path = folder.join("tokenizer.json");
        let json = read_text(&path)?.ok_or_else(|| TextError::NoTokenizer(folder.into()))?;
        let encoder = encoder::load(&json, &config).map_err(|error| TextError::file(path, error))?;
        let template = ChatTemplate::from_folder(folder, &config);
        let format = template.as_ref().map(|template| template.format).unwrap_or_default();
        Ok(Self { pieces: Pieces::new(&encoder, format.tags()), encoder, format, template })
    }

    /// The tokens of a raw prompt, with those the tokenizer puts around any text, such as BOS.
    pub fn encode(&self, prompt: &str) -> Result<Vec<Token>, TextError> {
        self.encode_with(prompt, &EncodeOptions::default())
    }

    /// The tokens of `text` and no others.
    pub(crate) fn encode_bare(&self, text: &str) -> Result<Vec<Token>, TextError> {
        self.encode_with(text, &EncodeOptions::no_specials())
    }

    /// The tokens of a chat. Only the template writes BOS, so it never appears twice.
    pub(crate) fn encode_chat(&self, chat: &Chat) -> Result<Vec<Token>, TextError> {
        self.encode_bare(&self.render_chat(chat)?)
    }

    /// A chat as the model's template writes it.
    pub(crate) fn render_chat(&self, chat: &Chat) -> Result<String, TextError> {
        self.template.as_ref().map_err(Clone::clone)?.render(chat)
    }

    /// A parser for the reply to `chat`. It looks for tool calls only if the chat has tools.
    pub fn reply_parser(&self, chat: &Chat) -> ReplyParser {
        ReplyParser::new(self.reasoning_after(chat), self.format.tools.filter(|_| !chat.tools.is_empty()))
    }

    /// Whether the chat template has tool calls in a format that [`ReplyParser`] reads.
    pub(crate) fn calls_tools(&self) -> bool {
        self.format.tools.is_some()
    }

    pub(super) fn reasoning_after(&self, chat: &Chat) -> Reasoning {
        let prompt = self.format.reasons.then(|| self.render_chat(chat).ok()).flatten();
        prompt.map_or(Reasoning::Absent, |prompt| Reasoning::after(&prompt))
    }

    /// The text of `tokens`, without special tokens and unknown ids. Invalid UTF-8 becomes U+FFFD.
    pub fn decode(&self, tokens: &[Token]) -> String {
        self.decode_with(tokens, false)
    }

    /// The text of `tokens`, with special tokens spelled out.
    pub(crate) fn decode_with_special_tokens(&self, tokens: &[Token]) -> String {
        self.decode_with(tokens, true)
    }

    fn decode_with(&self, tokens: &[Token], shows_special: bool) -> String {
        let (mut decoder, mut text) = (TextDecoder::default(), String::new());
        decoder.shows_special = shows_special;
        for &token in tokens {
            decoder.push(&self.pieces, token, &mut text);
        }
        decoder.finish(&mut text);
        text
    }

    /// The bytes that a token stands for in the middle of a text, special or not. An unknown id has none.
    pub(crate) fn token_bytes(&self, token: Token) -> &[u8] {
        self.pieces.get(token).map_or(&[], |entry| &entry.bytes)
    }

    /// The token that the vocabulary spells as `name`, such as `<|im_end|>`.
    pub fn token(&self, name: &str) -> Option<Token> {
        self.encoder.token_to_id(name).map(Token)
    }

    fn encode_with(&self, text: &str, options: &EncodeOptions) -> Result<Vec<Token>, TextError> {
        if text.len() > MOST_TEXT_BYTES {
            return Err(TextError::Encode(format!("it is longer than {} MiB; shorten it", MOST_TEXT_BYTES >> 20)));
        }
        let _turn = (text.len() > LONG_TEXT_BYTES).then(|| lock(&LONG_TEXT_TURN));
        let mut tokens = Vec::new();
        self.encoder.encode_into(text, options, &mut tokens).map_err(|error| TextError::Encode(error.to_string()))?;
        Ok(tokens.into_iter().map(|token| Token(token.id())).collect())
    }
}
