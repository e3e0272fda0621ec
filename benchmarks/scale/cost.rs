//! The time and memory of a job.

use std::fmt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};

use crate::support::process_status;

pub struct Cost {
    time: Duration,
    /// The most that one process had resident.
    peak_kib: i64,
}

impl Cost {
    /// Runs a command, which must end with `status`. The peak is that of all this process's children so far.
    pub fn of_command(command: &mut Command, status: i32) -> Result<Self> {
        let started = Instant::now();
        let output = command.stdout(Stdio::null()).output()?;
        let (time, said) = (started.elapsed(), String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.code() == Some(status), "{said}{command:?} ended with {}", output.status);
        Ok(Self { time, peak_kib: getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss() })
    }

    /// For a process that still runs.
    pub fn of_process(pid: u32, started: Instant) -> Result<Self> {
        Ok(Self { time: started.elapsed(), peak_kib: process_status(pid, "VmHWM").context("the process has ended")? })
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:7.3} s {:4.0} MB", self.time.as_secs_f64(), self.peak_kib as f64 * 1024e-6)
    }
}
