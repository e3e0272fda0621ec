//! Follows one answer, and the drafts ahead of it, through a grammar.

use std::collections::VecDeque;

use llguidance::Matcher;

use crate::Token;
use crate::sampling::Constraint;

/// A matcher that fails stays failed and allows no token, which ends its request and no other.
pub(super) struct Follower {
    matcher: Matcher,
    /// A plain clone shares its lexer, and with it a lock, a budget and any failure. The copy is put off until the
    /// answer starts, so that waiting requests cost little.
    shares_lexer: bool,
    /// The model's vocabulary size, and the matcher's id for the end of the answer.
    vocab: usize,
    end_tokens: Vec<Token>,
    /// What the matcher has read past the answer. It stays there, as the next question tends to extend it.
    ahead: VecDeque<Token>,
}

impl Follower {
    pub(super) fn new(matcher: Matcher, vocab: usize, end_tokens: &[Token]) -> Self {
        let end_tokens = end_tokens.iter().copied().filter(|token| token.index() < vocab).collect();
        Self { matcher, shares_lexer: true, vocab, end_tokens, ahead: VecDeque::new() }
    }

    /// Moves the matcher to the end of `ahead`, unless that breaks the grammar.
    fn seek(&mut self, ahead: &[Token]) -> Option<()> {
        if std::mem::take(&mut self.shares_lexer) {
            self.matcher = self.matcher.deep_clone();
        }
        let shared = self.ahead.iter().zip(ahead).take_while(|(read, wanted)| read == wanted).count();
        if shared < self.ahead.len() {
            self.matcher.rollback(self.ahead.len() - shared).ok()?;
            // llguidance keys its last mask by depth, which another branch may reach in another state.
            self.matcher.invalidate_bias_cache();
            self.ahead.truncate(shared);
        }
        for &token in &ahead[shared..] {
            let is_text = token.index() < self.vocab && !self.end_tokens.contains(&token);
            if !is_text || self.matcher.try_consume_tokens(&[token.0]).ok()? == 0 {
                return None;
            }
            self.ahead.push_back(token);
        }
        Some(())
    }

    fn mask(&mut self) -> Option<Vec<u32>> {
        let mut mask = self.matcher.compute_mask_or_eos().ok()?;
        let is_complete = mask.is_allowed(self.vocab as u32);
        mask.set(self.vocab, false);
        self.end_tokens.iter().for_each(|token| mask.set(token.index(), is_complete));
        Some(mask.as_slice()[..self.vocab.div_ceil(32)].to_vec())
    }
}

impl Constraint for Follower {
    fn allowed(&mut self, ahead: &[Token]) -> Vec<u32> {
        self.seek(ahead).and_then(|()| self.mask()).unwrap_or_default()
    }

    fn advance(&mut self, token: Token) {
        if self.ahead.front() == Some(&token) || self.seek(&[token]).is_some() {
            self.ahead.pop_front();
        } else {
            self.matcher = Matcher::new(Err(anyhow::anyhow!("the answer has ended or left its grammar")));
        }
    }
}

/// Follows two grammars until the answer has left one. As one grammar they would share a lexer, which never backs up,
/// and a call in bare JSON starts as an answer in JSON does.
pub(super) struct Either(pub(super) Follower, pub(super) Box<dyn Constraint>);

impl Constraint for Either {
    fn allowed(&mut self, ahead: &[Token]) -> Vec<u32> {
        let (mut union, other) = (self.0.allowed(ahead), self.1.allowed(ahead));
        union.resize(union.len().max(other.len()), 0);
        union.iter_mut().zip(other).for_each(|(word, other)| *word |= other);
        union
    }

    fn advance(&mut self, token: Token) {
        self.0.advance(token);
        self.1.advance(token);
    }
}
