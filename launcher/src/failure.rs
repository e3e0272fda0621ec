//! How a job ends, and the words that report it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::{RankStatus, status_table};

/// The exit status of a job that runs out of time, as timeout(1) has it.
const TIMEOUT_STATUS: u8 = 124;

/// How many ranks the report of a timeout lists.
const LISTED_RANKS: usize = 16;

/// How a job ended.
#[derive(Debug)]
pub enum Outcome {
    /// With this exit status and nothing to add: it succeeded, explained itself, or was interrupted.
    Ended(u8),
    /// With a failure that the user has not been told of.
    Failed(Failure),
    /// At its time limit.
    OutOfTime {
        /// The limit.
        limit: Duration,
        /// Where the ranks were.
        ranks: Vec<RankStatus>,
        /// The log folder.
        logs: PathBuf,
    },
}

impl Outcome {
    /// The job's exit status.
    pub fn status(&self) -> u8 {
        match self {
            Self::Ended(status) => *status,
            Self::Failed(failure) => failure.cause.status(),
            Self::OutOfTime { .. } => TIMEOUT_STATUS,
        }
    }

    /// What the user must be told, if anything.
    pub fn report(&self) -> Option<String> {
        match self {
            Self::Ended(_) => None,
            Self::Failed(failure) => Some(failure.to_string()),
            Self::OutOfTime { limit, ranks, logs } => Some(format!(
                "the job has run past its --timeout of {limit:?}\n{}  each rank's place and stacks are in {}",
                status_table(&ranks[..ranks.len().min(LISTED_RANKS)], "  "),
                logs.display()
            )),
        }
    }
}

/// Why a rank ends its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// It exited with this status, not zero, and gave no reason.
    Exited(u8),
    /// It died of this signal.
    Killed(i32),
    /// It met an error, or could not be started. The message says all that the user needs.
    Error {
        /// The job's exit status.
        status: u8,
        /// The cause and the cure.
        message: String,
    },
    /// It panicked with this message.
    Panicked(String),
    /// It failed only because another rank did, which the message names. Any other cause takes precedence.
    LostPeer(String),
    /// It gave up waiting for another rank, which the message names.
    TimedOut(String),
    /// It finished, and this status is its result: there is nothing to report.
    Finished(u8),
    /// It asked for the job to be aborted with this status, as `MPI_Abort` does.
    Aborted(u8),
    /// It exited with status 0 while other ranks were in a PMI-1 barrier.
    Deserted,
    /// It exited with status 0 in the middle of its PMI-1 session, as a program that skips `MPI_Finalize` does.
    Unfinalized,
}

impl Cause {
    /// The exit status of a job that ends for this cause.
    pub fn status(&self) -> u8 {
        match *self {
            Self::Exited(status) | Self::Error { status, .. } | Self::Finished(status) | Self::Aborted(status) => {
                status
            }
            Self::Killed(signal) => 128 + signal as u8,
            Self::Panicked(_) | Self::LostPeer(_) | Self::TimedOut(_) | Self::Deserted | Self::Unfinalized => 1,
        }
    }

    /// Whether running the job again may help. It does not with wrong usage or a program that cannot be run.
    pub(crate) fn is_crash(&self) -> bool {
        !matches!(self, Self::Error { status: 2.., .. } | Self::Finished(_))
    }

    pub(crate) fn is_lost_peer(&self) -> bool {
        matches!(self, Self::LostPeer(_))
    }
}

/// Completes a sentence that starts with the rank.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Killed(number) => match Signal::try_from(*number) {
                Ok(Signal::SIGKILL) => {
                    write!(f, "was killed by SIGKILL (by a user, or by the kernel for lack of memory)")
                }
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
            Self::Error { message, .. } => write!(f, "failed: {message}"),
            Self::Panicked(message) => write!(f, "panicked: {message}"),
            Self::LostPeer(message) => write!(f, "lost a peer: {message}"),
            Self::TimedOut(message) => write!(f, "timed out: {message}"),
            Self::Finished(status) => write!(f, "finished with status {status}"),
            Self::Aborted(status) => write!(f, "aborted the job with status {status}"),
            Self::Deserted => write!(f, "exited with status 0 while other ranks were waiting for it"),
            Self::Unfinalized => {
                write!(f, "exited with status 0 without calling MPI_Finalize or ending its PMI session")
            }
        }
    }
}

/// The first cause of a job's failure. Displays as the report for the user.
#[derive(Debug)]
pub struct Failure {
    /// The rank that failed first.
    pub rank: usize,
    /// Its node.
    pub host: String,
    /// What happened to it.
    pub cause: Cause,
    /// The last lines that it logged.
    pub last_lines: Vec<String>,
    /// Its log file.
    pub log: PathBuf,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, host, cause, last_lines, log } = self;
        match cause {
            Cause::Error { message, .. } => write!(f, "rank {rank} on {host}: {message}"),
            Cause::LostPeer(message) | Cause::TimedOut(message) => {
                write!(f, "{message} (reported by rank {rank} on {host})")
            }
            _ => {
                writeln!(f, "rank {rank} on {host} {cause}")?;
                last_lines.iter().try_for_each(|line| writeln!(f, "  | {line}"))?;
                write!(f, "  its log is {}", log.display())
            }
        }
    }
}
