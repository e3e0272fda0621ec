//! Grammars that an answer must match, compiled and followed by llguidance.

mod compiler;
mod follower;
mod source;
#[cfg(test)]
mod tests;
mod trial;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex, OnceLock};

use hashlink::LruCache;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use self::compiler::refusal;
use self::follower::{Either, Follower};
use self::source::Setting;
pub use self::trial::isolate_grammars;
use super::format::Reasoning;
use super::{Chat, TextError, Tokenizer};
use crate::Token;
use crate::sampling::Constraint;
use crate::sync::lock;

/// The largest grammar, as compact JSON.
const MOST_BYTES: usize = 256 << 10;
/// How many compiled grammars are kept.
const CACHED: usize = 32;
/// The most grammars that are compiled at once.
const LANES: usize = 4;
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
    /// Any text, but a call that it begins is valid. It holds the tools, as for [`Grammar::ToolCalls`].
    TextWithToolCalls(Vec<Value>),
}

/// Compiles grammars for one tokenizer.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocab: usize,
    factory: OnceLock<Result<ParserFactory, TextError>>,
    /// Matchers that have read nothing, by their source.
    compiled: Mutex<LruCache<String, Matcher>>,
    /// A source always takes the same one, so requests that come together compile it once.
    lanes: [Mutex<()>; LANES],
}

impl Grammars {
    /// Does no work until the first grammar. `vocab` is the model's.
    pub fn new(tokenizer: Arc<Tokenizer>, vocab: usize) -> Self {
        let compiled = Mutex::new(LruCache::new(CACHED));
        Self { tokenizer, vocab, factory: OnceLock::new(), compiled, lanes: Default::default() }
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
        let follower = Follower::new(self.matcher(source)?, self.vocab, end_tokens);
        Ok(match grammar {
            Grammar::ToolCallsOr { answer, .. } => {
                Box::new(Either(follower, self.compile_reply(answer, end_tokens, chat)?))
            }
            _ => Box::new(follower),
        })
    }

    fn matcher(&self, source: TopLevelGrammar) -> Result<Matcher, TextError> {
        let key = serde_json::to_string(&source).map_err(refusal)?;
        if key.len() > MOST_BYTES {
            return Err(refusal(format!("it has {} bytes, and the most is {MOST_BYTES}; simplify it", key.len())));
        }
        let cached = || lock(&self.compiled).get(&key).cloned();
        if let Some(fresh) = cached() {
            return Ok(fresh);
        }
        let _lane = lock(&self.lanes[BuildHasherDefault::<DefaultHasher>::new().hash_one(&key) as usize % LANES]);
        if let Some(fresh) = cached() {
            return Ok(fresh);
        }
        trial::run(&key)?;
        let factory = self.factory.get_or_init(|| self.factory()).as_ref().map_err(Clone::clone)?;
        let fresh = compiler::compile(factory, source, COMPILER_STACK_BYTES)?;
        lock(&self.compiled).insert(key, fresh.clone());
        Ok(fresh)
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
        compiler::factory(&tokens)
    }
}
