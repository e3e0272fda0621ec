//! `rankwise bench`: the benchmarks.

mod all_reduce;
mod comm;
mod engine;
mod shard;
mod topk;

use std::time::Duration;

use clap::Subcommand;
use rankwise::comm::HostComm;

pub use self::all_reduce::time_on_device;
use super::exit::Status;

/// Measure speed
#[derive(Subcommand)]
pub enum Bench {
    Engine(Box<engine::Engine>),
    Shard(shard::OneShard),
    Comm(Box<comm::Comm>),
    AllReduce(Box<all_reduce::AllReduce>),
    Topk(topk::Topk),
}

impl Bench {
    pub fn run(self) -> anyhow::Result<Status> {
        match self {
            Self::Engine(engine) => engine.run(),
            Self::Shard(shard) => shard.run(),
            Self::Comm(comm) => comm.run(),
            Self::AllReduce(all_reduce) => all_reduce.run(),
            Self::Topk(topk) => topk.run(),
        }
    }
}

/// Runs `work` as each of `n_ranks` threads, and returns the error of the first to fail.
fn on_threads(
    n_ranks: usize,
    timeout: Duration,
    work: impl Fn(&HostComm) -> anyhow::Result<()> + Sync,
) -> anyhow::Result<()> {
    let (comms, work) = (HostComm::try_threads(n_ranks, timeout)?, &work);
    std::thread::scope(|scope| {
        let start = |comm| scope.spawn(move || work(&comm).map_err(|error| (!comm.abort(&error), error)));
        let threads: Vec<_> = comms.into_iter().map(start).collect();
        let endings = threads.into_iter().map(|rank| rank.join().unwrap_or_else(|it| std::panic::resume_unwind(it)));
        endings.filter_map(Result::err).min_by_key(|(is_echo, _)| *is_echo).map_or(Ok(()), |(_, error)| Err(error))
    })
}

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
