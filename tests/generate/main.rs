//! `rankwise generate`, `bench engine` and the runtime, from the outside.

mod adapters;
mod answers;
mod cache;
mod chat;
mod failures;
mod files;
mod gpu;
mod grammar;
mod harness;
mod images;
mod library;
mod plans;
mod reference;
mod resume;
mod speculation;
#[path = "../support/mod.rs"]
mod support;
