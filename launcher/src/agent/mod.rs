//! The node agent: starts one node's ranks, relays their streams, and leaves no process behind.
//!
//! It is one thread around `poll`, and never blocks on the launcher: when the launcher falls behind, the agent stops
//! reading the ranks' output but still obeys orders and reaps.

mod input;
mod lines;
mod rank;
mod setup;
mod spawn;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use self::input::Input;
use self::rank::{Channel, Rank, Spawner};
use crate::error::During;
use crate::network::Network;
use crate::reporter::Note;
use crate::status::{self, Question};
use crate::wire::{self, Assignment, Event, Inbox, Order, Source};
use crate::{Cause, Error, RankStatus, process};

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
    match serve_launcher() {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.during("supervise the node's ranks"),
    }
}

fn serve_launcher() -> io::Result<()> {
    let mut orders = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut events = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    events.write_all(format!("\n{}{}\n", wire::GREETING, wire::VERSION).as_bytes())?;
    let mut inbox = Inbox::default();
    let assignment = loop {
        match inbox.receive(&mut orders)? {
            Some(Order::Prepare(assignment)) => break assignment,
            Some(_) => {}
            None => return Ok(()),
        }
    };
    let signals = setup::take_charge(assignment.surroundings.patience.is_some())?;
    if let Err(reason) = setup::enter(&assignment) {
        return events.write_all(&wire::frame(&Event::Refused(reason)));
    }
    let (_held, port) = setup::hold_port()?;
    fcntl(&events, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;

    let mut agent = Agent {
        assignment: &assignment,
        port,
        orders,
        inbox,
        events,
        outbox: Vec::new(),
        signals: SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
        ranks: Vec::new(),
        input: Input::default(),
        deadline: None,
        winding_down: false,
        heard: Some(Instant::now()),
        spoke: Instant::now(),
    };
    if assignment.n_nodes > 1 {
        agent.send(Event::Ready { port, networks: Network::all() });
    }
    let served = agent.serve();
    // Ranks may take long to release their GPUs, and the other nodes need not wait for that to hear of a failure.
    let _ = agent.flush();
    agent.end_ranks();
    agent.send(Event::Done { was_ordered: served? });
    process::write_fully(&mut agent.events, &agent.outbox)
}

struct Agent<'a> {
    assignment: &'a Assignment,
    /// The port held for `MASTER_PORT`.
    port: u16,
    orders: File,
    inbox: Inbox,
    events: File,
    outbox: Vec<u8>,
    signals: SignalFd,
    ranks: Vec<Rank>,
    input: Input,
    /// When to end whatever still runs.
    deadline: Option<Instant>,
    /// After an interrupt the launcher keeps the deadline, and failures set none.
    winding_down: bool,
    /// When the last order came. `None` while the launcher is suspended.
    heard: Option<Instant>,
    /// When the last beat went.
    spoke: Instant,
}

impl Agent<'_> {
    fn start(&mut self, master: Option<SocketAddr>) -> io::Result<()> {
        let mut spawner = Spawner::new(self.assignment, master.unwrap_or((Ipv4Addr::LOCALHOST, self.port).into()))?;
        for number in self.assignment.ranks.clone() {
            match spawner.spawn(number) {
                Ok((rank, input)) => {
                    self.send(Event::Started { rank: number, pid: rank.pid.map_or(0, Pid::as_raw) });
                    self.ranks.push(rank);
                    input.map(|pipe| self.input.attach(pipe)).transpose()?;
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

    /// Returns `true` when the orders close, and `false` when a rank has failed or every rank of the job has exited.
    fn serve(&mut self) -> io::Result<bool> {
        loop {
            while let Some(order) = self.inbox.take()? {
                self.obey(order)?;
            }
            let is_over = self.ranks.len() == self.assignment.n_ranks && self.ranks.iter().all(|it| it.pid.is_none());
            if is_over || self.deadline.is_some_and(|at| Instant::now() >= at) {
                return Ok(false);
            }
            if self.input.feed() {
                self.send(Event::WantsInput);
            }
            self.flush()?;
            for ready in self.wait()? {
                match ready {
                    Ready::Orders if !self.inbox.fill(&mut self.orders)? => return Ok(true),
                    Ready::Orders => self.heard = self.heard.map(|_| Instant::now()),
                    Ready::Room => {}
                    Ready::Signals => self.take_signals()?,
                    Ready::Channel { index, slot } => {
                        let (channel, reader) = &mut self.ranks[index].channels[slot];
                        let (channel, text) = (*channel, reader.read());
                        self.relay(index, channel, text);
                    }
                }
            }
            self.keep_in_touch()?;
        }
    }

    /// On a remote node: shows the launcher that the agent is alive, and gives up on a launcher that does not.
    fn keep_in_touch(&mut self) -> io::Result<()> {
        let Some(patience) = self.assignment.surroundings.patience else { return Ok(()) };
        if self.heard.is_some_and(|at| at.elapsed() > patience) {
            return Err(io::Error::other(format!("the launcher has been silent for {patience:?}")));
        }
        if self.outbox.is_empty() && self.spoke.elapsed() >= wire::beat_interval(patience) {
            self.spoke = Instant::now();
            self.send(Event::Beat);
        }
        Ok(())
    }

    fn wait(&self) -> io::Result<Vec<Ready>> {
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut watched =
            vec![(Ready::Orders, readable(self.orders.as_fd())), (Ready::Signals, readable(self.signals.as_fd()))];
        let blocked = [(!self.outbox.is_empty()).then(|| self.events.as_fd()), self.input.blocked()];
        watched.extend(blocked.into_iter().flatten().map(|fd| (Ready::Room, PollFd::new(fd, PollFlags::POLLOUT))));
        if self.outbox.len() < MAX_BACKLOG {
            for (index, rank) in self.ranks.iter().enumerate() {
                for (slot, (_, reader)) in rank.channels.iter().enumerate() {
                    watched.extend(reader.fd().map(|fd| (Ready::Channel { index, slot }, readable(fd))));
                }
            }
        }
        let (meanings, mut fds): (Vec<_>, Vec<_>) = watched.into_iter().unzip();
        let left = self.deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let limit = left.into_iter().chain(self.assignment.surroundings.patience.map(wire::beat_interval)).min();
        poll(&mut fds, PollTimeout::from(limit.map(|limit| limit.as_millis() as u16 + 1)))?;
        Ok(meanings.into_iter().zip(fds).filter(|(_, fd)| fd.any() != Some(false)).map(|(ready, _)| ready).collect())
    }

    fn obey(&mut self, order: Order) -> io::Result<()> {
        let first = self.assignment.ranks.start;
        match order {
            Order::Start { master } => self.start(master)?,
            Order::Input(bytes) => self.input.add(bytes),
            Order::Ask(question) => (0..self.ranks.len()).for_each(|index| self.ask(index, &question)),
            Order::Pmi { rank, reply } => {
                self.ranks.get(rank - first).iter().for_each(|it| it.tell(Channel::Pmi, &reply))
            }
            Order::Signal { signal, ranks } => {
                for pid in self.ranks.iter().filter(|it| ranks.contains(&it.number)).filter_map(|it| it.pid) {
                    let _ = killpg(pid, Signal::try_from(signal).ok());
                }
                self.heard = (signal != Signal::SIGSTOP as i32).then(Instant::now);
            }
            Order::Fail { rank, cause } if rank - first < self.ranks.len() => self.fail(rank - first, cause),
            Order::WindDown => self.winding_down = true,
            Order::Prepare(_) | Order::Beat | Order::Fail { .. } => {}
        }
        Ok(())
    }

    /// Answers with what can be seen of a rank from outside, and asks the rank itself if it can say more.
    fn ask(&mut self, index: usize, question: &Question) {
        let mut status = self.status(index);
        status.is_pending = self.ranks[index].listens && status.is_running();
        if status.is_pending {
            self.ranks[index]
                .tell(Channel::Notes, &(serde_json::to_string(question).expect("it is plain data") + "\n"));
        } else if let Some(pid) = self.ranks[index].pid.filter(|_| question.stacks) {
            status.progress.stacks = status::kernel_stacks(pid);
        }
        self.send(Event::Status(question.clone(), status.into()));
    }

    fn status(&self, index: usize) -> RankStatus {
        RankStatus::of(self.ranks[index].number, self.assignment.n_ranks, self.ranks[index].pid)
    }

    fn take_signals(&mut self) -> io::Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            if info.ssi_signo == Signal::SIGHUP as u32 {
                return Err(io::Error::other("the node agent got SIGHUP, or its parent was killed"));
            } else if info.ssi_signo != Signal::SIGCHLD as u32 {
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
                        Note::Listening => self.ranks[index].listens = true,
                        Note::Answer(question, progress) => {
                            self.send(Event::Status(question, RankStatus { progress, ..self.status(index) }.into()));
                        }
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
            self.end_within(match cause {
                Cause::LostPeer(_) => LOST_PEER_GRACE,
                // The launcher first asks where the ranks are.
                Cause::TimedOut(_) => status::ANSWER_TIME,
                _ if self.assignment.leader_drains && self.ranks[0].number == 0 && !self.ranks[0].failed => {
                    wire::LAST_WORDS
                }
                _ => Duration::ZERO,
            });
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
    /// A stream that was full can be written to.
    Room,
    Signals,
    Channel {
        index: usize,
        slot: usize,
    },
}

/// Reaps one child, if any has ended. The `nix` call would lose a child that died of a real-time signal.
fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}
