//! Exit statuses, and the one place where an error reaches the user.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use rankwise_launcher::{HostsError, Outcome};

/// The process's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const FAILURE: Self = Self(1);
    pub const USAGE: Self = Self(2);
    /// A file of requests was finished, but some of its lines were rejected.
    pub const REJECTED: Self = Self(3);
    /// A file of requests was interrupted.
    pub const INTERRUPTED: Self = Self(75);

    /// The status that `error` calls for.
    pub fn of_error(error: &anyhow::Error) -> Self {
        if error.is::<Usage>() { Self::USAGE } else { Self::FAILURE }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        status.0.into()
    }
}

/// Wrong usage that the parser cannot see. It exits with [`Status::USAGE`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

impl From<HostsError> for Usage {
    fn from(error: HostsError) -> Self {
        Self(format!("{:#}", anyhow::Error::from(error)))
    }
}

/// Tells the user of an error, and returns the status to exit with.
pub fn report(error: &anyhow::Error) -> Status {
    // A listing whose reader has seen enough ends as if by SIGPIPE.
    if error.chain().count() == 1
        && error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe)
    {
        return Status(128 + libc::SIGPIPE as u8);
    }
    tell(error, Status::of_error(error))
}

/// Tells the user why a job failed, if it did, and returns its status.
pub fn report_job(outcome: Outcome) -> Status {
    let status = Status(outcome.status());
    outcome.report().map_or(status, |report| tell(report, status))
}

fn tell(message: impl Display, status: Status) -> Status {
    // One write, so that other ranks' lines cannot cut in.
    let _ = io::stderr().write_all(format!("error: {message:#}\n").as_bytes());
    status
}
