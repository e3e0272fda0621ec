//! What can go wrong with the launcher itself. A failed rank is an [`Outcome`](crate::Outcome).

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;

use crate::MAX_LOCAL_RANKS;

/// A job that could not be started or supervised. None of its processes is left running.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The rank count is out of range.
    #[error("cannot start {0} ranks: a node runs from 1 to {MAX_LOCAL_RANKS}")]
    RankCount(usize),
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
    /// The agent ended before its job did.
    #[error("the node agent on {host} died ({status}), and its ranks with it")]
    AgentDied {
        /// The agent's node.
        host: String,
        /// How it ended.
        status: ExitStatus,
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

/// Names the action that a system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::System { action, source: source.into() })
    }
}
