//! What to run, and where each rank goes.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::Serialize;

use crate::error::During;
use crate::{Error, Outcome, supervisor};

/// The most ranks that one node runs.
pub const MAX_LOCAL_RANKS: usize = 4096;

/// A program to run as ranks.
#[derive(Clone, Debug)]
pub struct Job {
    /// A path, or a name to look for in `PATH`.
    pub program: OsString,
    /// The program's arguments. They reach every rank unchanged and are never logged.
    pub args: Vec<OsString>,
    /// How many ranks to start.
    pub n_ranks: usize,
    /// Variables to set besides those of this process. They are never logged.
    pub env: Vec<(OsString, OsString)>,
    /// The folder for `rank-N.log`. `None` means a new folder under the user's state folder.
    pub log_dir: Option<PathBuf>,
    /// What reaches this process's standard streams.
    pub console: Console,
}

/// How a job uses the launcher's standard streams. Rank 0 always gets the standard input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Console {
    /// Every rank's output is logged, and shown in whole lines tagged by rank.
    Tagged,
    /// Rank 0 stands for the job: it writes to the launcher's streams directly, unlogged, and it alone is asked to
    /// stop on an interrupt. The other ranks' output is only logged.
    Leader,
}

/// Where one rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Placement {
    /// Its number in the job.
    pub rank: usize,
    /// The name of its node.
    pub host: String,
    /// Its number on that node.
    pub local_rank: usize,
}

impl Job {
    /// Where each rank would run, in rank order. Starts nothing.
    pub fn placement(&self) -> Result<Vec<Placement>, Error> {
        if !(1..=MAX_LOCAL_RANKS).contains(&self.n_ranks) {
            return Err(Error::RankCount(self.n_ranks));
        }
        let host = nix::unistd::gethostname().during("read the host name")?.to_string_lossy().into_owned();
        Ok((0..self.n_ranks).map(|rank| Placement { rank, host: host.clone(), local_rank: rank }).collect())
    }

    /// Runs the job until none of its processes is left.
    ///
    /// The running executable must call [`run_agent`](crate::run_agent) when its only argument is
    /// [`AGENT_SUBCOMMAND`](crate::AGENT_SUBCOMMAND). The job takes over the process's signals and orphans, so call
    /// this once, from the main thread, before any other thread starts.
    pub fn run(&self) -> Result<Outcome, Error> {
        supervisor::run(self)
    }
}
