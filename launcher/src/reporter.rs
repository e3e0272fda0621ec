//! A rank's line to its agent, for log lines, its status and the reason it fails: JSON lines on a socket.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{LazyLock, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::status::{self, Question};
use crate::{Cause, Progress};

/// Holds `DESCRIPTOR:INODE`. The inode tells the socket from an unrelated file of the same number, in a process that
/// has inherited the variable but not the descriptor.
pub(crate) const VARIABLE: &str = "RANKWISE_REPORT";

/// Even with every character escaped, a note of this many fits in one line of the agent's.
pub(crate) const MAX_LOG_CHARS: usize = 100_000;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Note {
    Log(String),
    End(Cause),
    /// The rank answers a [`Question`] that is written to the socket.
    Listening,
    Answer(Question, Progress),
}

/// The value of [`VARIABLE`] for a rank that inherits `socket`.
pub(crate) fn address(socket: BorrowedFd) -> nix::Result<String> {
    Ok(format!("{}:{}", socket.as_raw_fd(), nix::sys::stat::fstat(socket)?.st_ino))
}

/// Lets a rank write to its log and say why it ends the job, whatever its standard streams lead to.
#[derive(Debug)]
pub struct Reporter(Mutex<File>);

impl Reporter {
    /// This process's reporter, if it is a rank started by this launcher.
    pub fn get() -> Option<&'static Self> {
        static REPORTER: LazyLock<Option<Reporter>> = LazyLock::new(Reporter::inherit);
        REPORTER.as_ref()
    }

    fn inherit() -> Option<Self> {
        let address = std::env::var(VARIABLE).ok()?;
        let (fd, inode) = address.split_once(':')?;
        let fd: RawFd = fd.parse().ok()?;
        if std::fs::metadata(format!("/proc/self/fd/{fd}")).ok()?.ino() != inode.parse::<u64>().ok()? {
            return None;
        }
        // SAFETY: the descriptor is the agent's socket, which nothing in this process owns or closes.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().ok()?;
        Some(Self(Mutex::new(socket.into())))
    }

    /// Adds lines to the rank's log, and not to the console. Text past 100,000 characters is dropped.
    pub fn log(&self, text: &str) {
        self.send(&Note::Log(text.trim_end_matches('\n').chars().take(MAX_LOG_CHARS).collect()));
    }

    /// Ends the job, and leaves it to the launcher to tell the user why. This process may be killed before the call
    /// returns, so flush its output first.
    pub fn end_job(&self, cause: Cause) {
        self.send(&Note::End(cause));
    }

    /// Starts a thread that tells `rankwise status` what `progress` returns, and the stacks of the other threads.
    pub fn answer_status(&'static self, progress: fn() -> Progress) {
        let Ok(socket) = self.0.lock().unwrap_or_else(PoisonError::into_inner).try_clone() else { return };
        status::start_answering(move || {
            self.send(&Note::Listening);
            let lines = BufReader::new(socket).lines().map_while(Result::ok);
            for question in lines.filter_map(|line| serde_json::from_str::<Question>(&line).ok()) {
                let progress = question.put_to(progress);
                self.send(&Note::Answer(question, progress));
            }
        });
    }

    fn send(&self, note: &Note) {
        let line = serde_json::to_string(note).expect("notes are plain data") + "\n";
        // The socket breaks only when the agent dies, and then so does this process.
        let _ = self.0.lock().unwrap_or_else(PoisonError::into_inner).write_all(line.as_bytes());
    }
}

/// How often this process's job has been restarted, by our launcher, torchrun or Slurm.
pub fn restart_count() -> usize {
    let counts = ["RANKWISE_ATTEMPT", "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"];
    counts.into_iter().filter_map(|name| std::env::var(name).ok()?.parse().ok()).max().unwrap_or(0)
}
