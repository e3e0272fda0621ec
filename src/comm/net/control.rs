//! The connections over which processes tell each other of failures, apart from their data.
//!
//! Every rank has a link to rank 0, which decides which failure came first and repeats it to all. A rank that waits
//! long for another also links to that one. A link that closes without a goodbye is a death, and one that stops
//! answering pings is a stall. Each link has a thread, so this goes on while the rank computes.

use std::collections::HashSet;
use std::io;
use std::net::Shutdown;
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::door::{self, Calling, Door, is_hang_up};
use super::reception::{Inbox, Purpose};
use super::roster::Card;
use super::socket::{frame, is_ready, read_frame, write_all};
use crate::comm::error::{Cause, CommError, Result, Stall};
use crate::comm::health::{Health, Probe, Relay, VERDICT, ping_every};
use crate::comm::shm::Arena;
use crate::comm::wait::NAP;
use crate::sync::lock;

const TURN: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize)]
pub enum Notice {
    Ping,
    Pong,
    Goodbye,
    Failed(CommError),
    Probe(Probe),
    Roster(Vec<Card>),
}

pub struct Link {
    peer: usize,
    socket: Socket,
    writing: Mutex<()>,
}

impl Link {
    /// Skips a peer that has stopped reading. That, like any error here, is for the link's thread to find.
    fn send(&self, notice: &Notice) {
        let _writing = lock(&self.writing);
        if is_ready(&self.socket, PollFlags::POLLOUT, Duration::ZERO) {
            let _ = frame(notice).and_then(|frame| write_all(&self.socket, &frame));
        }
    }
}

/// One process's end of the links.
pub struct Control {
    pub rank: usize,
    pub n_ranks: usize,
    pub timeout: Duration,
    pub door: Arc<Door>,
    pub roster: OnceLock<Vec<Card>>,
    pub arena: OnceLock<Arc<Arena>>,
    pub inbox: Mutex<Inbox>,
    /// Signals a change to the inbox, the roster or the failure.
    pub changed: Condvar,
    health: Weak<Health>,
    failure: Arc<OnceLock<CommError>>,
    links: Mutex<Vec<Arc<Link>>>,
    calling: Mutex<HashSet<usize>>,
}

impl Control {
    pub fn new(rank: usize, n_ranks: usize, timeout: Duration, door: Arc<Door>) -> (Arc<Self>, Arc<Health>) {
        let (failure, mut made) = (Arc::new(OnceLock::new()), None);
        let health = Arc::new_cyclic(|health| {
            let control = made.insert(Arc::new(Self {
                rank,
                n_ranks,
                timeout,
                door,
                roster: OnceLock::new(),
                arena: OnceLock::new(),
                inbox: Mutex::default(),
                changed: Condvar::new(),
                health: health.clone(),
                failure: failure.clone(),
                links: Mutex::default(),
                calling: Mutex::default(),
            }));
            Health::new(rank, timeout, failure, Box::new(control.clone()))
        });
        (made.expect("the closure has run"), health)
    }

    /// Makes a connection that has been introduced a link.
    pub fn start_link(self: &Arc<Self>, peer: usize, socket: Socket) -> io::Result<()> {
        let (control, link) = (self.clone(), self.add_link(peer, socket));
        door::spawn("link", move || control.watch(&link))
    }

    pub fn add_link(&self, peer: usize, socket: Socket) -> Arc<Link> {
        let link = Arc::new(Link { peer, socket, writing: Mutex::new(()) });
        let mut links = lock(&self.links);
        if let Some(failure) = self.failure.get() {
            link.send(&Notice::Failed(failure.clone()));
        }
        if self.door.is_closed() {
            link.send(&Notice::Goodbye);
        }
        links.push(link.clone());
        link
    }

    fn link_to(&self, peer: usize) -> Option<Arc<Link>> {
        lock(&self.links).iter().find(|link| link.peer == peer).cloned()
    }

    pub fn tell_all(&self, notice: &Notice) {
        let links = lock(&self.links).clone();
        links.iter().for_each(|link| link.send(notice));
    }

    pub fn watch(&self, link: &Arc<Link>) {
        let outcome = self.listen(link);
        if outcome.is_ok() {
            self.note_left(link.peer);
        }
        lock(&self.links).retain(|other| !Arc::ptr_eq(other, link));
        match outcome {
            Ok(()) => {}
            Err(_) if self.door.is_closed() => {}
            Err(error) if is_hang_up(&error) && self.rank != 0 && link.peer != 0 => self.note_gone(link.peer),
            Err(error) if is_hang_up(&error) => {
                self.announce(CommError::PeerFailed { rank: link.peer, cause: Cause::Died });
            }
            Err(_) => self.decide(self.silent(link.peer)),
        }
    }

    /// Serves a link until its peer says goodbye.
    fn listen(&self, link: &Link) -> io::Result<()> {
        let tick = ping_every(self.timeout);
        let mut silence = Duration::ZERO;
        while !self.door.is_closed() {
            let since = Instant::now();
            if !is_ready(&link.socket, PollFlags::POLLIN, tick) {
                // Counted by ticks, so that a job that is suspended as a whole resumes unharmed.
                silence += since.elapsed().min(tick);
                if silence > self.timeout {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                link.send(&Notice::Ping);
                continue;
            }
            silence = Duration::ZERO;
            match read_frame(&link.socket)? {
                Notice::Ping => link.send(&Notice::Pong),
                Notice::Pong => {}
                Notice::Goodbye => break,
                Notice::Failed(failure) => self.announce(failure),
                Notice::Probe(probe) => self.answer(&probe),
                Notice::Roster(cards) => {
                    self.roster.get_or_init(|| cards);
                    self.signal();
                }
            }
        }
        Ok(())
    }

    /// Never waits for rank 0's verdict, as this may be the thread that has to read it.
    fn answer(&self, probe: &Probe) {
        let Some(failure) = self.health.upgrade().and_then(|health| health.probed(probe)) else { return };
        match self.link_to(0) {
            Some(link) => link.send(&Notice::Failed(failure)),
            None => self.decide(failure),
        }
    }

    fn signal(&self) {
        let _inbox = lock(&self.inbox);
        self.changed.notify_all();
    }

    fn note_left(&self, peer: usize) {
        if let Some(health) = self.health.upgrade() {
            health.note_left(peer);
        }
    }

    /// For a rank that has hung up. One that leaves while it answers a call has no time to say goodbye, so only rank 0
    /// can tell that from a death.
    fn note_gone(&self, peer: usize) {
        self.await_failure(VERDICT, || self.link_to(0).is_some());
        self.note_left(peer);
    }

    pub fn silent(&self, rank: usize) -> CommError {
        CommError::Timeout { rank, stall: Stall::Silent, after: self.timeout }
    }

    /// Fails the world, leaving it to rank 0, if that answers, to say which failure was first.
    fn decide(&self, failure: CommError) {
        if let Some(link) = self.link_to(0).filter(|_| failure != self.silent(0)) {
            link.send(&Notice::Failed(failure.clone()));
            self.await_failure(VERDICT, || self.link_to(0).is_some());
        }
        if self.health.upgrade().is_some_and(|health| health.has_left(0)) {
            // The ranks take turns, so that they don't all call each other at once.
            self.await_failure((TURN * self.rank as u32).min(VERDICT), || true);
            if !self.has_failed() {
                self.call_all(&failure);
            }
        }
        self.announce(failure);
    }

    fn await_failure(&self, limit: Duration, is_worthwhile: impl Fn() -> bool) {
        let started = Instant::now();
        while !self.has_failed() && is_worthwhile() && started.elapsed() < limit {
            drop(self.changed.wait_timeout_while(lock(&self.inbox), NAP.min(limit), |_| !self.has_failed()));
        }
    }

    /// Stands in for a rank 0 that has left.
    fn call_all(&self, failure: &CommError) {
        let others = (1..self.n_ranks).filter(|&rank| rank != self.rank);
        let (calls, started): (Vec<_>, _) = (others.filter_map(|rank| self.call(rank).ok()).collect(), Instant::now());
        for mut calling in calls {
            if let Some(Ok(socket)) = calling.outcome(VERDICT.saturating_sub(started.elapsed())) {
                let _ = self.introduce(socket, Purpose::Failed(failure.clone()));
            }
        }
    }

    /// Starts calling a rank of the roster.
    pub fn call(&self, peer: usize) -> Result<Calling> {
        let card = self.roster.get().and_then(|cards| cards.get(peer)).ok_or(CommError::left(peer))?;
        self.door.call(&card.address, card.address.routes(self.door.address())?)
    }

    /// Repeats a first failure on every link before recording it, as the rank may exit the moment it sees it.
    pub fn announce(&self, failure: CommError) {
        super::exit::note_failure();
        let links = lock(&self.links);
        self.failure.get_or_init(|| {
            links.iter().for_each(|link| link.send(&Notice::Failed(failure.clone())));
            failure
        });
        drop(links);
        self.signal();
    }

    /// Links to a rank in order to probe it, trying for as long as the timeout.
    fn call_to_probe(self: &Arc<Self>, peer: usize, probe: Probe) {
        let started = Instant::now();
        while !self.door.is_closed() && !self.has_failed() {
            let socket = self.call(peer).map_err(io::Error::other).and_then(Calling::finish);
            match socket.and_then(|socket| self.start_link(peer, self.introduce(socket, Purpose::Link)?)) {
                Ok(()) => return self.probe(peer, probe),
                Err(error) if is_hang_up(&error) => return self.note_gone(peer),
                Err(_) if started.elapsed() >= self.timeout => return self.decide(self.silent(peer)),
                Err(_) => std::thread::sleep(10 * NAP),
            }
        }
    }

    /// Says goodbye, and ends the threads.
    pub fn close(&self) {
        let links = lock(&self.links);
        if self.door.close() {
            for link in links.iter() {
                link.send(&Notice::Goodbye);
                let _ = link.socket.shutdown(Shutdown::Both);
            }
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }
}

impl Relay for Arc<Control> {
    fn fail(&self, failure: CommError) {
        self.decide(failure);
    }

    fn probe(&self, rank: usize, probe: Probe) {
        if let Some(link) = self.link_to(rank) {
            link.send(&Notice::Probe(probe));
        } else if lock(&self.calling).insert(rank) {
            let control = self.clone();
            let call = move || {
                control.call_to_probe(rank, probe);
                lock(&control.calling).remove(&rank);
            };
            if door::spawn("probe", call).is_err() {
                lock(&self.calling).remove(&rank);
            }
        }
    }

    fn leave(&self) {
        self.close();
    }
}
