//! Reads an agent's events, and tells what became of an agent whose events stop.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStderr, ChildStdout, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::wire::{self, Event, Inbox};
use crate::{Error, Fault, process};

/// Silence is counted in waits of this many milliseconds, so time spent stopped or on the console is no part of it.
const SLICE_MS: u16 = 100;

/// How long a remote node is waited for once the job has ended. If it is alive, it cleans up without the launcher.
const FAREWELL: Duration = Duration::from_secs(5);

/// How much of what ssh or srun prints is kept and quoted.
const SAID_BYTES: usize = 4096;
const SAID_LINES: usize = 5;

/// The stream from an agent, and the process that carries it.
pub struct Events {
    host: String,
    program: String,
    child: Child,
    stream: ChildStdout,
    inbox: Inbox,
    stderr: Option<ChildStderr>,
    said: Vec<u8>,
    /// How long a remote agent may be silent.
    patience: Option<Duration>,
    /// Set when the orders have ended.
    ending: Arc<AtomicBool>,
    greeted: bool,
}

impl Events {
    pub fn new(
        host: String,
        program: String,
        mut child: Child,
        patience: Option<Duration>,
        ending: Arc<AtomicBool>,
    ) -> Self {
        let (stream, stderr) = (child.stdout.take().expect("it is piped"), child.stderr.take());
        let (inbox, said) = (Inbox::default(), Vec::new());
        Self { host, program, child, stream, inbox, stderr, said, patience, ending, greeted: false }
    }

    /// Passes each event to `handle`, and returns once the agent's process has been reaped.
    pub fn pump(mut self, mut handle: impl FnMut(Event)) -> Result<(), Error> {
        let ended = loop {
            match self.next() {
                // Something on the way has closed the orders, as sshd does when its child is killed.
                Ok(Some(Event::Done { was_ordered: true })) if !self.ending.load(Ordering::SeqCst) => break Ok(false),
                Ok(Some(Event::Done { .. })) => break Ok(true),
                Ok(Some(Event::Refused(reason))) => break Err(Fault::Refused(reason)),
                Ok(Some(event)) => handle(event),
                Ok(None) => break Ok(false),
                Err(fault) => break Err(fault),
            }
        };
        let status = self.reap(if ended.is_ok() { FAREWELL } else { Duration::ZERO });
        let fault = match (ended, status.code()) {
            (Ok(true), _) => return Ok(()),
            // The job has ended before the node was reached.
            (Err(Fault::Silent(Duration::ZERO)), _) => return Ok(()),
            (Err(fault), _) => fault,
            _ if self.patience.is_none() => Fault::Died(status),
            (_, Some(127)) if !self.greeted => Fault::Missing(std::env::current_exe().unwrap_or_default()),
            _ if !self.greeted => Fault::Unreachable { program: self.program, status },
            (_, Some(255) | None) => Fault::Disconnected,
            (_, Some(code @ 129..)) => Fault::Died(ExitStatus::from_raw(code - 128)),
            _ => Fault::Died(status),
        };
        let said = String::from_utf8_lossy(&self.said);
        let lines: Vec<_> = said.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
        let said = lines[lines.len().saturating_sub(SAID_LINES)..].iter().map(|line| format!("\n  | {line}")).collect();
        Err(Error::Node { host: self.host, fault, said })
    }

    /// `None` at the end of the stream.
    fn next(&mut self) -> Result<Option<Event>, Fault> {
        loop {
            if !self.greeted
                && let Some(theirs) = self.inbox.take_greeting().map_err(Fault::Garbled)?
            {
                if theirs != wire::VERSION {
                    return Err(Fault::Version { theirs, ours: wire::VERSION.into() });
                }
                self.greeted = true;
            }
            if self.greeted
                && let Some(event) = self.inbox.take().map_err(Fault::Garbled)?
            {
                return Ok(Some(event));
            }
            self.wait()?;
            if !self.inbox.fill(&mut self.stream).map_err(Fault::Garbled)? {
                return Ok(None);
            }
        }
    }

    /// Waits until a remote agent's stream can be read.
    fn wait(&mut self) -> Result<(), Fault> {
        let Some(patience) = self.patience else { return Ok(()) };
        let mut silence = Duration::ZERO;
        loop {
            let streams = [Some(self.stream.as_fd()), self.stderr.as_ref().map(AsFd::as_fd)];
            let mut fds: Vec<_> = streams.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let (started, slice) = (Instant::now(), Duration::from_millis(SLICE_MS.into()));
            let _ = poll(&mut fds, SLICE_MS);
            let has_events = fds[0].any() != Some(false);
            self.listen();
            if has_events {
                return Ok(());
            }
            silence += started.elapsed().min(slice);
            let limit = match (self.ending.load(Ordering::Relaxed), self.greeted) {
                (false, _) => patience,
                (true, true) => patience.min(FAREWELL),
                (true, false) => Duration::ZERO,
            };
            if silence >= limit {
                return Err(Fault::Silent(limit));
            }
        }
    }

    /// Takes in what the connection has printed, without waiting.
    fn listen(&mut self) {
        if let Some(stderr) = &mut self.stderr
            && poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1)
            && !matches!(process::read_once(stderr, &mut self.said), Ok(None | Some(1..)))
        {
            self.stderr = None;
        }
        self.said.drain(..self.said.len().saturating_sub(SAID_BYTES));
    }

    /// Waits for the process. A connection is killed after `grace`.
    fn reap(&mut self, grace: Duration) -> ExitStatus {
        let started = Instant::now();
        while self.patience.is_some() && matches!(self.child.try_wait(), Ok(None)) {
            self.listen();
            if started.elapsed() >= grace {
                let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let status = self.child.wait().unwrap_or_default();
        self.listen();
        status
    }
}
