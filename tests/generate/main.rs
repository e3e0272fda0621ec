//! `rankwise generate`, `bench engine` and the runtime, from the outside.

mod answers;
mod failures;
mod harness;
mod library;
mod reference;
mod resume;
#[path = "../support/mod.rs"]
mod support;
