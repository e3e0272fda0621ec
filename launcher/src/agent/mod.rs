//! The node agent: starts one node's ranks, relays their streams, and leaves no process behind.
//!
//! It is one thread around `poll`, and never blocks on the launcher: when the launcher falls behind, the agent stops
//! reading the ranks' output but still obeys orders and reaps.

mod lines;
mod rank;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use self::rank::{Channel, Rank, Spawner};
use crate::error::During;
use crate::reporter::Note;
use crate::wire::{self, Assignment, Event, Inbox, Order, Source};
use crate::{Cause, Error, process};

/// The argument that makes the launcher's executable an agent.
pub const AGENT_SUBCOMMAND: &str = "node-agent";

/// The ranks' streams are left unread while this many bytes wait for the launcher.
const MAX_BACKLOG: usize = 256 << 10;

/// How long the true cause has to show itself once a rank has lost a peer. A dying process closes its sockets well
/// before it can be reaped, above all when it has a GPU to release.
const LOST_PEER_GRACE: Duration = Duration::from_secs(2);

/// Serves the launcher on the standard streams until the job is over.
pub fn run_agent() -> Result<(), Error> {
    // Signals for the launcher's process group, SIGKILL above all, must miss the process that cleans up. This fails
    // only for a group leader, which is already apart.
    let _ = nix::unistd::setsid();
    let mut agent = Agent::new().during("set up the node agent")?;
    let first = agent.inbox.receive(&mut agent.orders).during("receive the job")?;
    let Some(Order::Start(assignment)) = first else { return Ok(()) };
    let (_held, master_port) = hold_port().during("reserve MASTER_PORT")?;

    let served = agent.start(&assignment, master_port).and_then(|()| agent.serve());
    agent.end_ranks();
    match served.and_then(|()| process::write_fully(&mut agent.events, &agent.outbox)) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.during("supervise the node's ranks"),
    }
}

/// Binds a free port without listening, so that the system gives it to nobody who asks for any port, while a rank
/// that sets `SO_REUSEADDR` can listen on it.
fn hold_port() -> nix::Result<(OwnedFd, u16)> {
    let held = socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::bind(held.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, 0))?;
    socket::setsockopt(&held, sockopt::ReuseAddr, &true)?;
    let port = socket::getsockname::<SockaddrIn>(held.as_raw_fd())?.port();
    Ok((held, port))
}

struct Agent {
    orders: File,
    inbox: Inbox,
    events: File,
    outbox: Vec<u8>,
    signals: SignalFd,
    ranks: Vec<Rank>,
    /// When to end whatever still runs.
    deadline: Option<Instant>,
    /// After an interrupt the launcher keeps the deadline, and failures set none.
    winding_down: bool,
}

impl Agent {
    fn new() -> io::Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let watched = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM]);
        watched.thread_block()?;
        Ok(Self {
            orders: io::stdin().as_fd().try_clone_to_owned()?.into(),
            inbox: Inbox::default(),
            events: io::stdout().as_fd().try_clone_to_owned()?.into(),
            outbox: Vec::new(),
            signals: SignalFd::with_flags(&watched, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            ranks: Vec::new(),
            deadline: None,
            winding_down: false,
        })
    }

    fn start(&mut self, assignment: &Assignment, master_port: u16) -> io::Result<()> {
        fcntl(&self.events, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // SAFETY: the launcher left these descriptors open for this process, which takes them only here.
        let mut streams = assignment.leader_streams.map(|fd| fd.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        streams.iter().flatten().try_for_each(|fd| process::set_inherited(fd, false))?;

        let spawner = Spawner { assignment, master_port, file_limit: process::raise_file_limit()? };
        for number in assignment.ranks.clone() {
            match spawner.spawn(number, std::mem::take(&mut streams)) {
                Ok(rank) => {
                    self.send(Event::Started { rank: number, pid: rank.pid.map_or(0, Pid::as_raw) });
                    self.ranks.push(rank);
                }
                Err(cause) => {
                    self.send(Event::Failed { rank: number, cause });
                    self.end_within(Duration::ZERO);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns when every rank has exited, one has failed, or the launcher has closed the stream.
    fn serve(&mut self) -> io::Result<()> {
        while self.ranks.iter().any(|rank| rank.pid.is_some()) && self.deadline.is_none_or(|at| Instant::now() < at) {
            while let Some(order) = self.inbox.take()? {
                self.obey(order);
            }
            self.flush()?;
            for ready in self.wait()? {
                match ready {
                    Ready::Orders if !self.inbox.fill(&mut self.orders)? => return Ok(()),
                    Ready::Orders | Ready::Events => {}
                    Ready::Signals => self.take_signals()?,
                    Ready::Channel { index, slot } => {
                        let (channel, reader) = &mut self.ranks[index].channels[slot];
                        let (channel, text) = (*channel, reader.read());
                        self.relay(index, channel, text);
                    }
                }
            }
        }
        Ok(())
    }

    fn wait(&self) -> io::Result<Vec<Ready>> {
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut watched =
            vec![(Ready::Orders, readable(self.orders.as_fd())), (Ready::Signals, readable(self.signals.as_fd()))];
        if !self.outbox.is_empty() {
            watched.push((Ready::Events, PollFd::new(self.events.as_fd(), PollFlags::POLLOUT)));
        }
        if self.outbox.len() < MAX_BACKLOG {
            for (index, rank) in self.ranks.iter().enumerate() {
                for (slot, (_, reader)) in rank.channels.iter().enumerate() {
                    watched.extend(reader.fd().map(|fd| (Ready::Channel { index, slot }, readable(fd))));
                }
            }
        }
        let (meanings, mut fds): (Vec<_>, Vec<_>) = watched.into_iter().unzip();
        let left = self.deadline.map(|at| at.saturating_duration_since(Instant::now()).as_millis() as u16 + 1);
        poll(&mut fds, PollTimeout::from(left))?;
        Ok(meanings.into_iter().zip(fds).filter(|(_, fd)| fd.any() != Some(false)).map(|(ready, _)| ready).collect())
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Pmi { rank, reply } => {
                let channels = self.ranks.iter().filter(|it| it.number == rank).flat_map(|it| &it.channels);
                for (_, reader) in channels.filter(|(channel, _)| *channel == Channel::Pmi) {
                    // PMI-1 goes in lock-step, so there is room for the reply unless the rank is gone.
                    let _ = reader.stream().write_all(reply.as_bytes());
                }
            }
            Order::Signal { signal, ranks } => {
                for pid in self.ranks.iter().filter(|it| ranks.contains(&it.number)).filter_map(|it| it.pid) {
                    let _ = killpg(pid, Signal::try_from(signal).ok());
                }
            }
            Order::Fail { rank, cause } => {
                if let Some(index) = self.ranks.iter().position(|it| it.number == rank) {
                    self.fail(index, cause);
                }
            }
            Order::WindDown => self.winding_down = true,
            Order::Start(_) => {}
        }
    }

    fn take_signals(&mut self) -> io::Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            if info.ssi_signo != Signal::SIGCHLD as u32 {
                self.winding_down = true;
                self.send(Event::Interrupted { signal: info.ssi_signo as i32 });
            }
        }
        let mut ended: Vec<_> = std::iter::from_fn(reap).collect();
        // Among ranks found dead together, one that was killed took the others with it.
        ended.sort_by_key(|(_, status)| status.signal().is_none());
        for (pid, status) in ended {
            let Some(index) = self.ranks.iter().position(|rank| rank.pid == Some(pid)) else { continue };
            self.ranks[index].pid = None;
            self.drain(index, |_| true);
            match (status.code(), status.signal()) {
                (Some(0), _) => self.send(Event::Succeeded { rank: self.ranks[index].number }),
                (Some(code), _) => self.fail(index, Cause::Exited(code as u8)),
                (None, signal) => self.fail(index, Cause::Killed(signal.unwrap_or_default())),
            }
        }
        Ok(())
    }

    fn relay(&mut self, index: usize, channel: Channel, text: Vec<u8>) {
        let rank = self.ranks[index].number;
        match channel {
            _ if text.is_empty() => {}
            Channel::Output(source) => self.send(Event::Output { rank, source, text }),
            Channel::Pmi => {
                String::from_utf8_lossy(&text)
                    .lines()
                    .for_each(|it| self.send(Event::Pmi { rank, request: it.into() }));
            }
            Channel::Notes => {
                // A rank of another release may send notes that this one does not know.
                for note in text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
                    match note {
                        Note::Log(line) => {
                            self.send(Event::Output { rank, source: Source::Log, text: (line + "\n").into() })
                        }
                        Note::End(cause) => self.fail(index, cause),
                    }
                }
            }
        }
    }

    /// Relays all that a rank has written to the chosen channels.
    fn drain(&mut self, index: usize, chosen: impl Fn(Channel) -> bool) {
        let channels = self.ranks[index].channels.iter_mut().filter(|(channel, _)| chosen(*channel));
        let texts: Vec<_> = channels.map(|(channel, reader)| (*channel, reader.drain())).collect();
        texts.into_iter().for_each(|(channel, text)| self.relay(index, channel, text));
    }

    fn fail(&mut self, index: usize, cause: Cause) {
        if std::mem::replace(&mut self.ranks[index].failed, true) {
            return;
        }
        self.drain(index, |channel| matches!(channel, Channel::Output(_)));
        if !self.winding_down {
            self.end_within(if cause.is_lost_peer() { LOST_PEER_GRACE } else { Duration::ZERO });
        }
        self.send(Event::Failed { rank: self.ranks[index].number, cause });
    }

    fn end_within(&mut self, delay: Duration) {
        let at = Instant::now() + delay;
        self.deadline = Some(self.deadline.map_or(at, |earlier| earlier.min(at)));
    }

    /// Kills every process below the agent, then collects their last output.
    fn end_ranks(&mut self) {
        let mut running: Vec<_> = self.ranks.iter_mut().filter_map(|rank| rank.pid.take()).collect();
        running.retain(|&pid| {
            let _ = killpg(pid, Signal::SIGKILL);
            kill(pid, Signal::SIGKILL).is_ok()
        });
        for pid in running {
            let _ = waitpid(pid, None);
        }
        process::end_descendants(&[]);
        (0..self.ranks.len()).for_each(|index| self.drain(index, |channel| channel != Channel::Pmi));
    }

    fn send(&mut self, event: Event) {
        wire::encode(&event, &mut self.outbox);
    }

    /// Writes as much of the outbox as the launcher has room for.
    fn flush(&mut self) -> io::Result<()> {
        if !self.outbox.is_empty() {
            match self.events.write(&self.outbox) {
                Ok(length) => drop(self.outbox.drain(..length)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// What a ready descriptor stands for.
enum Ready {
    Orders,
    Events,
    Signals,
    Channel { index: usize, slot: usize },
}

/// Reaps one child, if any has ended. The `nix` call would lose a child that died of a real-time signal.
fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}
