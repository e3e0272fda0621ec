//! What a sampler is to do with one row of logits.

use serde::{Deserialize, Serialize};

use crate::{Slot, Token};

/// One row of logits. Several may belong to one slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pick {
    /// The sequence.
    pub slot: Slot,
    /// The index in the sequence of the token that the logits predict. It selects the noise.
    pub position: u32,
    /// What is wanted.
    pub picking: Picking,
}

/// The uses of a row of logits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Picking {
    /// Samples a token, and counts it in the slot's penalties.
    Next,
    /// Samples the token that would come if these had joined the answer, and changes nothing.
    Trial(Vec<Token>),
    /// Reports this token with its log-probabilities, whatever the slot's other options, and changes nothing.
    Score(Token),
}

/// The tokens that one pick may choose from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mask {
    /// The pick's index in its step.
    pub pick: u32,
    /// Bit `t % 32` of word `t / 32` allows token `t` of the whole vocabulary. Tokens past the end are forbidden.
    pub allowed: Vec<u32>,
}
