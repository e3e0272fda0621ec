//! Grammars that an answer must match, compiled and followed by llguidance.

mod follower;
mod source;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use hashlink::LruCache;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use self::follower::{Either, Follower};
use self::source::Setting;
use super::format::Reasoning;
use super::{Chat, TextError, Tokenizer};
use crate::Token;
use crate::sampling::Constraint;

/// The largest grammar, as compact JSON.
const MOST_BYTES: usize = 256 << 10;
/// The most symbols that a grammar may expand to, and the most states that its lexer may reach. They bound the memory
/// of one request and of one cached grammar.
const MOST_SYMBOLS: usize = 200_000;
const MOST_LEXER_STATES: usize = 100_000;
/// How many compiled grammars are kept.
const CACHED: usize = 32;
/// The compiler recurses along chains of references, which can be as long as `MOST_BYTES` allows.
const COMPILER_STACK_BYTES: usize = 512 << 20;

/// What an answer must look like. A model that reasons may do so first.
#[derive(Clone, Debug, PartialEq)]
pub enum Grammar {
    /// JSON that is valid under this schema.
    JsonSchema(Value),
    /// Text that this regular expression matches as a whole.
    Regex(String),
    /// One of these strings.
    Choice(Vec<String>),
    /// A context-free grammar in llguidance's dialect of Lark.
    Lark(String),
    /// A call in the model's own format, with arguments that are valid under the tool's schema.
    ToolCalls {
        /// The OpenAI definitions of the tools to choose from.
        tools: Vec<Value>,
        /// Whether more calls may follow, where the format has that.
        parallel: bool,
    },
    /// Tool calls, or else an answer.
    ToolCallsOr {
        /// As for [`Grammar::ToolCalls`].
        tools: Vec<Value>,
        /// As for [`Grammar::ToolCalls`].
        parallel: bool,
        /// What an answer without calls must look like.
        answer: Box<Grammar>,
    },
}

/// Compiles grammars for one tokenizer.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocab: usize,
    factory: OnceLock<Result<ParserFactory, TextError>>,
    /// Matchers that have read nothing, by their source.
    compiled: Mutex<LruCache<String, Matcher>>,
}

impl Grammars {
    /// Does no work until the first grammar. `vocab` is the model's.
    pub fn new(tokenizer: Arc<Tokenizer>, vocab: usize) -> Self {
        Self { tokenizer, vocab, factory: OnceLock::new(), compiled: Mutex::new(LruCache::new(CACHED)) }
    }

    /// A constraint for the reply to `chat`, or else for the text that continues a prompt. Any of `end_tokens` may end
    /// it once it is complete, and none comes earlier.
    pub fn compile_reply(
        &self,
        grammar: &Grammar,
        end_tokens: &[Token],
        chat: Option<&Chat>,
    ) -> Result<Box<dyn Constraint>, TextError> {
        let setting = Setting {
            reasoning: chat.map_or(Reasoning::Absent, |chat| self.tokenizer.reasoning_after(chat)),
            tools: self.tokenizer.format.tools,
            drops_first_space: chat.is_some() && self.tokenizer.pieces.drops_first_space(),
        };
        let source = source::translate(grammar, setting).map_err(TextError::Grammar)?;
        let key = serde_json::to_string(&source).map_err(refusal)?;
        if key.len() > MOST_BYTES {
            return Err(refusal(format!("it has {} bytes, and the most is {MOST_BYTES}; simplify it", key.len())));
        }
        let cache = || self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = cache().get(&key).cloned();
        let fresh = match cached {
            Some(fresh) => fresh,
            None => self.build(source).inspect(|fresh| drop(cache().insert(key, fresh.clone())))?,
        };
        // A plain clone shares its lexer, and with it a lock, a budget and any failure.
        let follower = Follower::new(fresh.deep_clone(), self.vocab, end_tokens);
        Ok(match grammar {
            Grammar::ToolCallsOr { answer, .. } => {
                Box::new(Either(follower, self.compile_reply(answer, end_tokens, chat)?))
            }
            _ => Box::new(follower),
        })
    }

    fn build(&self, source: TopLevelGrammar) -> Result<Matcher, TextError> {
        let factory = self.factory.get_or_init(|| self.factory()).as_ref().map_err(Clone::clone)?;
        let compile = || {
            let parser = factory.create_parser(source).map_err(refusal)?;
            if !parser.parser.grammar().lexer_spec().can_rollback() {
                return Err(refusal("rules with `stop` or `max_tokens` are not supported; use `suffix` or `lazy`"));
            }
            let mut matcher = Matcher::new(Ok(parser));
            matcher.compute_mask_or_eos().map_err(refusal)?;
            Ok(matcher)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(refusal)?.join().map_err(|_| refusal("its compiler failed"))?
        })
    }

    /// The trie has the model's tokens, then one that stands for all end tokens, which differ between requests.
    fn factory(&self) -> Result<ParserFactory, TextError> {
        const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        let word = |id| match self.tokenizer.pieces.get(Token(id)) {
            Some(entry) if entry.special => [&[SPECIAL], &*entry.bytes].concat(),
            // The marker is no part of UTF-8, so no text is lost. An empty word is never allowed.
            Some(entry) if !entry.bytes.contains(&SPECIAL) => entry.bytes.to_vec(),
            _ => Vec::new(),
        };
        let end = self.vocab as u32;
        let words: Vec<_> = (0..end).map(word).chain([Vec::new()]).collect();
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(refusal)?;
        let limits = factory.quiet().limits_mut();
        (limits.max_grammar_size, limits.max_lexer_states) = (MOST_SYMBOLS, MOST_LEXER_STATES);
        limits.verbose_errors = false;
        Ok(factory)
    }
}

/// llguidance's messages quote the grammar, at any length, and name its own settings.
fn refusal(reason: impl std::fmt::Display) -> TextError {
    const MOST_MESSAGE_BYTES: usize = 600;
    let reason = format!("{reason:#}").replace("<non-verbose/>", "");
    let reason = reason[..reason.floor_char_boundary(MOST_MESSAGE_BYTES)].trim_end();
    let reworded = [
        ("retriev", "a `$ref` or `$schema` names another document, and none is fetched; put it under `$defs`"),
        ("initial_lexer_fuel", "it is too complex; simplify its patterns"),
        ("NoExtensionBias", "no answer can match it"),
    ];
    TextError::Grammar(
        reworded.into_iter().find(|(sign, _)| reason.contains(sign)).map_or(reason, |(_, ours)| ours).into(),
    )
}
