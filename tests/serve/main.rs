//! `rankwise serve`, from the outside. Every server listens on loopback, on a port that the system picks.

mod answers;
mod clients;
mod guards;
mod harness;
mod lifecycle;
mod soak;
#[path = "../support/mod.rs"]
mod support;
