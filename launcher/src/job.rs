//! What to run, where, and for how long.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Error, Host, Layout, Outcome, node, supervisor};

/// How long a node may be silent, unless the user chooses.
pub const DEFAULT_NODE_TIMEOUT: Duration = Duration::from_secs(30);

/// A program to run as ranks.
#[derive(Clone, Debug)]
pub struct Job {
    /// A path, or a name to look for in `PATH`. `None` means each node's own copy of this executable.
    pub program: Option<OsString>,
    /// The program's arguments. They reach every rank unchanged and are never logged.
    pub args: Vec<OsString>,
    /// Which ranks run on which host.
    pub layout: Layout,
    /// How the hosts are reached.
    pub site: Site,
    /// The folder for `rank-N.log`. `None` means a new folder under the user's state folder.
    pub log_dir: Option<PathBuf>,
    /// What reaches this process's standard streams.
    pub console: Console,
    /// How many times the whole job starts again after a crash.
    pub max_restarts: usize,
    /// The limit on the time of all attempts together.
    pub timeout: Option<Duration>,
    /// For a rank 0 that has clients: how long it may take after an interrupt, in place of five seconds. When another
    /// rank fails, it then also gets two seconds to tell them.
    pub drain: Option<Duration>,
}

/// How to reach nodes, and what programs find there.
#[derive(Clone, Debug)]
pub struct Site {
    /// The words of the command that stands for `ssh`. With none, it is `srun` on the nodes of a Slurm allocation.
    pub ssh: Vec<String>,
    /// The network interface between the nodes.
    pub interface: Option<String>,
    /// Variables to set on every node. They are never logged.
    pub env: Vec<(OsString, OsString)>,
    /// How long a node may take to answer, or be silent, before it counts as lost.
    pub node_timeout: Duration,
}

/// How a job uses the launcher's standard streams. Rank 0 always gets the standard input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Console {
    /// Every rank's output is logged, and shown in whole lines tagged by rank.
    Tagged,
    /// Rank 0 stands for the job: what it writes goes to the launcher's streams as it is, unlogged, and it alone is
    /// asked to stop on an interrupt. The other ranks' output is only logged.
    Leader,
}

impl Job {
    /// Runs the job until none of its processes is left.
    ///
    /// The running executable must call [`run_agent`](crate::run_agent) when its only argument is
    /// [`AGENT_SUBCOMMAND`](crate::AGENT_SUBCOMMAND). The job takes over the process's signals and orphans, so call
    /// this once, from the main thread, before any other thread starts.
    pub fn run(&self) -> Result<Outcome, Error> {
        supervisor::run(self)
    }
}

impl Site {
    /// Runs this executable with `args` on all hosts at once, as a rank would be run, and returns what each printed.
    pub fn survey(&self, hosts: &[Host], args: &[&str]) -> Vec<Result<String, Error>> {
        node::survey(self, hosts, args)
    }
}
