//! The launcher from outside, with shell scripts as ranks.

mod basics;
mod cluster;
mod ending;
mod harness;
mod hosts;
mod leader;
mod nodes;
mod slurm;
#[path = "../support/mod.rs"]
mod support;
mod watching;
