//! The launcher from outside, with shell scripts as ranks.

mod basics;
mod ending;
mod harness;
mod leader;
#[path = "../support/mod.rs"]
mod support;
