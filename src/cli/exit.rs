//! Exit statuses, and the one place where an error reaches the user.

use std::io::Write;
use std::process::ExitCode;

use rankwise_launcher::{Cause, Outcome, Reporter};

/// The process's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const FAILURE: Self = Self(1);
    pub const USAGE: Self = Self(2);
    /// A file of requests was finished, but some of its lines were rejected.
    #[allow(dead_code)]
    pub const REJECTED: Self = Self(3);
    /// A file of requests was interrupted.
    #[allow(dead_code)]
    pub const INTERRUPTED: Self = Self(75);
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
    tell(format!("{error:#}"), if error.is::<Usage>() { Status::USAGE } else { Status::FAILURE })
}

/// Tells the user why a job failed, if it did, and returns its status.
pub fn report_job(outcome: Outcome) -> Status {
    match outcome {
        Outcome::Ended(status) => Status(status),
        Outcome::Failed(failure) => tell(failure.to_string(), Status(failure.cause.status())),
    }
}

/// A rank leaves the telling to its launcher, which prints only the job's first cause.
fn tell(message: String, status: Status) -> Status {
    match Reporter::get() {
        Some(launcher) => launcher.end_job(Cause::Error { status: status.0, message }),
        None => drop(writeln!(std::io::stderr(), "error: {message}")),
    }
    status
}
