//! A rule, such as a grammar, that says which tokens may come next.

use crate::Token;

/// Follows one answer, token by token.
pub trait Constraint: Send {
    /// The tokens that may follow the answer so far and then `ahead`, as the bits of a [`Mask`](super::Mask). There are
    /// none if `ahead` itself breaks the rule. Once the answer is complete, they are the tokens that end it.
    fn allowed(&mut self, ahead: &[Token]) -> Vec<u32>;

    /// Adds a token that was allowed to the answer.
    fn advance(&mut self, token: Token);
}
