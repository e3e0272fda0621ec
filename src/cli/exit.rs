//! Exit statuses, and the one place where an error reaches the user.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use rankwise_launcher::Outcome;

/// The process's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const FAILURE: Self = Self(1);
    pub const USAGE: Self = Self(2);
    /// A file of requests was finished, but some of its lines were rejected.
    pub const REJECTED: Self = Self(3);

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

/// Tells the user of an error, and returns the status to exit with.
pub fn report(error: &anyhow::Error) -> Status {
    tell(error, Status::of_error(error))
}

/// Tells the user why a job failed, if it did, and returns its status.
pub fn report_job(outcome: Outcome) -> Status {
    match outcome {
        Outcome::Ended(status) => Status(status),
        Outcome::Failed(failure) => tell(&failure, Status(failure.cause.status())),
    }
}

fn tell(message: impl Display, status: Status) -> Status {
    // One write, so that other ranks' lines cannot cut in.
    let _ = std::io::stderr().write_all(format!("error: {message:#}\n").as_bytes());
    status
}
