//! The bytes behind each token, and their assembly into UTF-8.
//!
//! The library decodes whole sequences, and its streaming decoder rereads every token since the last whole
//! character. For the tokenizers of language models a token's bytes depend only on whether it opens the text,
//! so we work them out once per token and concatenate.

use std::sync::OnceLock;

use tokenizers::DecodeOptions;
use tokenizers::decoders::Decode;
use tokenizers::pipeline::Model;

use crate::Token;

/// What one token decodes to.
pub(super) struct Entry {
    /// Its bytes after other text.
    pub(super) bytes: Box<[u8]>,
    /// Its bytes at the start of a text, if they differ: SentencePiece drops a leading space there.
    opening: Option<Box<[u8]>>,
    pub(super) special: bool,
}

/// The entries of a vocabulary, each made on first use so that loading doesn't pay for them.
pub(super) struct Pieces {
    tokenizer: tokenizers::Tokenizer,
    entries: Box<[OnceLock<Option<Entry>>]>,
    /// Tokens that count as text even where the tokenizer calls them special.
    tags: Vec<&'static str>,
}

impl Pieces {
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer, tags: Vec<&'static str>) -> Self {
        // Ids may have gaps, so they can outrun the count of tokens.
        let len = tokenizer.get_vocab(true).map(|(_, id)| id as usize + 1).max().unwrap_or(0);
        Self { tokenizer: tokenizer.clone(), entries: (0..len).map(|_| OnceLock::new()).collect(), tags }
    }

    /// Whether a space that opens a text's first token is left out.
    pub(super) fn drops_first_space(&self) -> bool {
        self.spell("\u{2581}a".into()).is_some_and(|(_, opening)| opening.is_some())
    }

    /// The entry of `token`, or `None` for an id that the tokenizer lacks.
    pub(super) fn get(&self, token: Token) -> Option<&Entry> {
        self.entries.get(token.index())?.get_or_init(|| self.entry(token)).as_ref()
    }

    /// The entry of `token`, if it is one that shows in text.
    fn visible(&self, token: Token) -> Option<&Entry> {
        self.get(token).filter(|entry| !entry.special)
    }

    fn entry(&self, Token(id): Token) -> Option<Entry> {
        let name = self.tokenizer.id_to_token(id)?;
        let is_skipped = self.tokenizer.decode_tokens(&[id], &DecodeOptions::default()).is_empty();
        let special = is_skipped && !self.tags.contains(&&*name);
        let (bytes, opening) = if is_skipped { (name.into_bytes(), None) } else { self.spell(name)? };
        Some(Entry { bytes: bytes.into(), opening: opening.map(|text| text.into_bytes().into()), special })
    }

    /// The bytes of the token called `name` after other text, and its text at the start if that differs.
    fn spell(&self, name: String) -> Option<(Vec<u8>, Option<String>)> {
        if matches!(self.tokenizer.get_model(), Model::BPE(bpe) if bpe.is_byte_level()) {
            let bytes: Option<Vec<u8>> = name.chars().map(byte_level_byte).collect();
            return Some((bytes.unwrap_or_else(|| name.into_bytes()), None));
        }
        let Some(decoder) = self.tokenizer.get_decoder() else {
            return Some((format!(" {name}").into_bytes(), Some(name)));
        };
        let alone = decoder.decode(vec![name.clone()]).ok()?;
        if let Some(byte) = fallback_byte(&name).filter(|_| alone == "\u{fffd}") {
            return Some((vec![byte], None));
        }
        const OTHER_TEXT: &str = "a";
        let after = decoder.decode(vec![OTHER_TEXT.into(), name]).ok()?;
        let after = after.strip_prefix(OTHER_TEXT)?;
        Some((after.into(), (alone != after).then_some(alone)))
    }
}

/// The byte behind a character of a byte-level vocabulary. Printable Latin-1 stands for itself, and the other 68
/// bytes are numbered from U+0100.
fn byte_level_byte(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code => (0..=0x20).chain(0x7f..=0xa0).chain([0xad]).nth(code.checked_sub(0x100)? as usize),
    }
}

/// The byte behind a byte-fallback token such as `<0xE2>`.
fn fallback_byte(name: &str) -> Option<u8> {
    u8::from_str_radix(name.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// Joins tokens into text, as `String::from_utf8_lossy` would join their bytes.
#[derive(Default)]
pub(super) struct TextDecoder {
    /// The start of a character that the next token may complete: three bytes at most.
    pending: Vec<u8>,
    started: bool,
    pub(super) shows_special: bool,
}

impl TextDecoder {
    /// A decoder for the text that follows `prompt`.
    pub(super) fn after(pieces: &Pieces, prompt: &[Token]) -> Self {
        // The last three tokens hold all of a character that the prompt leaves unfinished.
        let (earlier, last) = prompt.split_at(prompt.len().saturating_sub(3));
        let started = earlier.iter().rev().any(|&token| pieces.visible(token).is_some());
        let (mut decoder, mut ignored) = (Self { started, ..Self::default() }, String::new());
        for &token in last {
            decoder.push(pieces, token, &mut ignored);
        }
        decoder
    }

    /// Appends to `text` the characters that `token` completes.
    pub(super) fn push(&mut self, pieces: &Pieces, token: Token, text: &mut String) {
        let Some(entry) = pieces.get(token).filter(|entry| self.shows_special || !entry.special) else { return };
        self.pending.extend_from_slice(entry.opening.as_ref().filter(|_| !self.started).unwrap_or(&entry.bytes));
        self.started = true;

        let mut done = 0;
        for chunk in self.pending.utf8_chunks() {
            text.push_str(chunk.valid());
            done += chunk.valid().len();
            match str::from_utf8(&self.pending[done..]) {
                Err(error) if error.error_len().is_some() => text.push(char::REPLACEMENT_CHARACTER),
                _ => break,
            }
            done += chunk.invalid().len();
        }
        self.pending.drain(..done);
    }

    /// Ends the text: an unfinished character becomes U+FFFD.
    pub(super) fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&self.pending));
        self.pending.clear();
    }
}
