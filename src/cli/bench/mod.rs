//! `rankwise bench`: the benchmarks.

mod comm;
mod engine;

use clap::Subcommand;

use super::exit::Status;

/// Measure speed
#[derive(Subcommand)]
pub enum Bench {
    Engine(engine::Engine),
    Comm(comm::Comm),
}

impl Bench {
    pub fn run(self) -> anyhow::Result<Status> {
        match self {
            Self::Engine(engine) => engine.run(),
            Self::Comm(comm) => comm.run(),
        }
    }
}
