//! Jobs of several ranks on GPUs, which share the cards that there are. `scripts/check-multi-gpu` runs these.

mod failures;
#[path = "../generate/harness.rs"]
#[allow(dead_code)]
mod harness;
mod job;
mod plans;
mod resources;
#[path = "../support/mod.rs"]
mod support;
