//! What can go wrong with the launcher itself. A failed rank is an [`Outcome`](crate::Outcome).

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

/// A job that could not be started, supervised or found. None of its processes is left running.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no default place for logs.
    #[error("this user has no home folder for the job's logs: set XDG_STATE_HOME or pass --log-dir")]
    NoStateFolder,
    /// A log folder or file could not be created.
    #[error("cannot write logs to {} (choose another folder with --log-dir)", path.display())]
    Logs {
        /// The folder or file.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
    /// No logs go by this name.
    #[error("{0:?} is not a job id, a Slurm job id or a log folder; `rankwise logs --list` shows the jobs")]
    NoSuchJob(String),
    /// A node's agent did not start, or did not last.
    #[error("the node agent on {host} {fault}{said}")]
    Node {
        /// The node.
        host: String,
        /// What happened.
        fault: Fault,
        /// The last lines that ssh, srun or the agent printed, each after a newline.
        said: String,
    },
    /// A system call failed.
    #[error("cannot {action}")]
    System {
        /// What was being attempted.
        action: &'static str,
        /// The system's reason.
        source: io::Error,
    },
}

/// What went wrong with a node. It completes a sentence that starts with the node's agent.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The command that leads to the node failed.
    #[error("was not reached: `{program}` ended with {status}; check that it gets there without a password")]
    Unreachable {
        /// Such as `ssh`.
        program: String,
        /// How it ended.
        status: ExitStatus,
    },
    /// The node has no copy of this executable.
    #[error("cannot start, as rankwise is missing there: install it as {} or in the node's PATH", .0.display())]
    Missing(PathBuf),
    /// The node has another release.
    #[error("is version {theirs}, and this is {ours}: install the same rankwise on every node")]
    Version {
        /// The node's version.
        theirs: String,
        /// The launcher's.
        ours: String,
    },
    /// The job cannot run there, for this reason.
    #[error("{0}")]
    Refused(String),
    /// It ended before its job did.
    #[error("died ({0}), and its ranks with it")]
    Died(ExitStatus),
    /// The connection closed while the job ran.
    #[error("died or was disconnected, which ends its ranks")]
    Disconnected,
    /// Nothing has come from it for this long.
    #[error("has not answered for {0:?}: check the node and its link, or raise --node-timeout")]
    Silent(Duration),
    /// Its stream could not be read.
    #[error("cannot be understood ({0}): make sure that nothing else writes to the login's standard output")]
    Garbled(io::Error),
}

/// Names the action that a system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::System { action, source: source.into() })
    }
}
