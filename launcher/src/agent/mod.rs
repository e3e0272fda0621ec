//! The node agent: starts one node's ranks, relays their streams, and leaves no process behind.
//!
//! It is one thread around `poll`, and never blocks on the launcher: when the launcher falls behind, the agent stops
//! reading the ranks' output but still obeys orders and reaps.

mod input;
mod lines;
mod rank;
mod setup;
mod spawn;
mod watch;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use self::input::Input;
use self::rank::{Channel, Rank, Spawner};
use crate::error::During;
use crate::network::Network;
use crate::wire::{self, Assignment, Event, Inbox, Order};
use crate::{Error, process};

/// The argument that makes the launcher's executable an agent.
pub const AGENT_SUBCOMMAND: &str = "node-agent";

/// The ranks' streams are left unread while this many bytes wait for the launcher.
const MAX_BACKLOG: usize = 256 << 10;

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

    fn send(&mut self, event: Event) {
        wire::encode(&event, &mut self.outbox);
    }

    /// Writes as much of the outbox as the launcher has room for.
    fn flush(&mut self) -> io::Result<()> {
        process::write_once(&mut self.events, &mut self.outbox)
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
