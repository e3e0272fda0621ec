//! Runs llguidance's compiler within its own limits.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};

use crate::text::TextError;

/// The most symbols that a grammar may expand to, and the most states that its lexer may reach. They bound the memory
/// of one request and of one cached grammar.
const MOST_SYMBOLS: usize = 200_000;
const MOST_LEXER_STATES: usize = 100_000;

pub(super) fn factory(tokens: &TokEnv) -> Result<ParserFactory, TextError> {
    let mut factory = ParserFactory::new_simple(tokens).map_err(refusal)?;
    let limits = factory.quiet().limits_mut();
    (limits.max_grammar_size, limits.max_lexer_states) = (MOST_SYMBOLS, MOST_LEXER_STATES);
    limits.verbose_errors = false;
    Ok(factory)
}

/// A matcher that has read nothing, and has a token to start with.
pub(super) fn compile(factory: &ParserFactory, source: TopLevelGrammar, stack: usize) -> Result<Matcher, TextError> {
    let compile = || {
        let mut matcher = Matcher::new(Ok(factory.create_parser(source).map_err(refusal)?));
        matcher.compute_mask_or_eos().map_err(refusal)?;
        Ok(matcher)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(stack).spawn_scoped(scope, compile);
        thread.map_err(refusal)?.join().map_err(|_| refusal("its compiler failed"))?
    })
}

/// llguidance's messages quote the grammar, at any length, and name its own settings.
pub(super) fn refusal(reason: impl std::fmt::Display) -> TextError {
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
