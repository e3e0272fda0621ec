//! What can go wrong in a group.

use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) type Result<T, E = CommError> = std::result::Result<T, E>;

/// Why an operation on a group failed. Failed ranks are named by their rank in the world group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum CommError {
    /// Another rank failed. It, or whatever started it, is the one to report that.
    #[error("rank {rank} {cause}")]
    PeerFailed {
        /// The rank that failed.
        rank: usize,
        /// How it failed.
        cause: Cause,
    },
    /// This rank called [`abort`](super::HostComm::abort), or one of its threads panicked.
    #[error("this rank {0}")]
    Aborted(Cause),
    /// A rank was stopped, was cut off or never reached the call that others wait in.
    #[error("rank {rank} {stall} for {after:?}; if it is only slow, raise --comm-timeout")]
    Timeout {
        /// The stalled rank itself, not one that waits for it.
        rank: usize,
        /// What it failed to do.
        stall: Stall,
        /// The group's timeout.
        after: Duration,
    },
    /// The ranks disagree on a call, on the group's shape or on their version.
    #[error("{0}")]
    Mismatch(String),
    /// An argument, or the environment that the starter set, makes no sense. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// A value could not be serialized or deserialized.
    #[error("a value could not pass between ranks: {0}")]
    Codec(String),
    /// The operating system or the network refused something.
    #[error("{0}")]
    System(String),
}

/// How a rank failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Cause {
    /// It called [`abort`](super::HostComm::abort) with this reason.
    #[error("aborted: {0}")]
    Aborted(String),
    /// It panicked while it held a communicator.
    #[error("panicked")]
    Panicked,
    /// Its process ended without leaving the group.
    #[error("died")]
    Died,
    /// It dropped its communicator or exited while another rank still needed it.
    #[error("left the group while another rank waited for it")]
    Left,
}

/// What a rank failed to do in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Stall {
    /// Nothing was heard from its process.
    #[error("has been stopped or unreachable")]
    Silent,
    /// Its process answers, but it has not made the call that others wait in.
    #[error("has kept other ranks waiting")]
    Absent,
    /// It waits for a rank that, directly or not, waits for it.
    #[error("has been in a cycle of ranks that wait for each other")]
    Deadlocked,
    /// It never connected to rank 0.
    #[error("has not joined the group")]
    NotJoined,
    /// It has not come back from [work on its device](super::HostComm::on_device).
    #[error("has been stalled on its device")]
    Device,
    /// It [waits for its device](super::HostComm::await_device), and the ranks linked to that show no fault.
    #[error("has waited for its device, or for a device or link that it exchanges with,")]
    Linked,
}

impl CommError {
    /// Whether this only echoes the failure of another rank.
    pub fn is_peer_failure(&self) -> bool {
        matches!(self, Self::PeerFailed { .. })
    }

    /// The rank that failed or stalled, if the error names one.
    pub fn failed_rank(&self) -> Option<usize> {
        match self {
            Self::PeerFailed { rank, .. } | Self::Timeout { rank, .. } => Some(*rank),
            _ => None,
        }
    }

    pub(super) fn left(rank: usize) -> Self {
        Self::PeerFailed { rank, cause: Cause::Left }
    }
}

/// Turns an error of the system into [`CommError::System`].
pub(super) trait OrSystem<T> {
    /// `action` completes the words "could not".
    fn or_system(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> OrSystem<T> for Result<T, E> {
    fn or_system(self, action: impl Display) -> Result<T> {
        self.map_err(|error| CommError::System(format!("could not {action}: {error}")))
    }
}
