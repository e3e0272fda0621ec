//! `rankwise bench`: the benchmarks.

mod comm;
mod engine;
mod topk;

use clap::Subcommand;

use super::exit::Status;

/// Measure speed
#[derive(Subcommand)]
pub enum Bench {
    Engine(Box<engine::Engine>),
    Comm(comm::Comm),
    Topk(topk::Topk),
}

impl Bench {
    pub fn run(self) -> anyhow::Result<Status> {
        match self {
            Self::Engine(engine) => engine.run(),
            Self::Comm(comm) => comm.run(),
            Self::Topk(topk) => topk.run(),
        }
    }
}
