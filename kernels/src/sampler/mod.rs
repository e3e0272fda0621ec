//! The arithmetic of sampling, and its passes over a rank's logits.
//!
//! Tokens are ordered by logit, and every filter keeps a prefix of that order. The token picked is the kept one with
//! the best score: its logit over the temperature, plus Gumbel noise. It is found in one of two ways.
//!
//! - With top-k up to [`SHORTLIST`], the ranks merge their best tokens and the rule runs on that list.
//! - Otherwise the winner must be a *contender*: a token that outscores all those ahead of it. A row has about a
//!   dozen. One pass finds them, and a second sums the tokens and the mass ahead of each, which tells the kept ones.

pub mod cpu;
pub mod gpu;
mod math;
mod rule;

pub use math::{Key, Noise, log_probability, mix_seed};
pub use rule::{Bias, CONTENDERS, Contender, Mentions, Passes, Prefix, RADIX_BINS, RADIX_ROUNDS, Rule, SHORTLIST};
