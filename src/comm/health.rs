//! What a rank knows of its world's health, and how a stalled rank is found.
//!
//! The first failure is final for the world and every group split from it. A rank that has waited a while sends a
//! [`Probe`] to the rank it waits for. A rank that is itself waiting passes the probe on, so it ends at the one that
//! holds everybody up, which then names itself.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Acquire, Ordering::Relaxed, Ordering::Release};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::call::{Call, Op};
use super::error::{CommError, Result, Stall};
use super::world::WORLD_CONTEXT;
use crate::sync::lock;

const PROBE_EVERY: Duration = Duration::from_millis(250);
/// How long a rank waits for rank 0 to say which failure came first.
pub(super) const VERDICT: Duration = Duration::from_millis(500);

/// How often a quiet link between two processes is tested.
pub(super) fn ping_every(timeout: Duration) -> Duration {
    Duration::from_secs(1).min(timeout / 4)
}

/// How a rank's news reaches the others.
pub(super) trait Relay: Send + Sync {
    /// Tells everyone of a failure, and records it unless another came first.
    fn fail(&self, failure: CommError);
    /// Delivers a probe without waiting for it.
    fn probe(&self, rank: usize, probe: Probe);
    /// Tells everyone that this rank is done.
    fn leave(&self);
}

/// A wait that has outlasted spinning.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Waiting {
    /// The world rank that is awaited.
    pub peer: usize,
    /// The group.
    pub context: u64,
    pub turn: u64,
    pub call: Call,
}

impl Waiting {
    /// A wait for a world rank outside any call.
    pub fn for_rank(peer: usize) -> Self {
        Self { peer, context: WORLD_CONTEXT, turn: 0, call: Call::new(Op::Send, 0, 0) }
    }

    /// Whether two ranks made different calls as the same collective.
    fn conflicts_with(&self, other: &Self) -> bool {
        self.turn > 0 && (self.context, self.turn) == (other.context, other.turn) && self.call != other.call
    }
}

/// Why a probe was sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Reason {
    /// Its first rank waits.
    Wait,
    /// A thread beside that rank waits, so the rank is no part of a cycle.
    AsideWait,
    /// That rank's device waits. Such a wait has its own deadline, so a rank that is at work answers.
    DeviceWait,
    /// It is that answer.
    Excuse,
}

/// Asks a rank why it keeps another waiting.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Probe {
    reason: Reason,
    /// The ranks that it has passed, from the one that sent it.
    path: Vec<usize>,
    /// The wait of the last of them.
    waiting: Waiting,
    /// Whether the first of them has run out of time.
    overdue: bool,
}

/// One rank's view of its world.
pub(super) struct Health {
    pub rank: usize,
    pub timeout: Duration,
    /// The world's first failure. Ranks that are threads share it.
    failure: Arc<OnceLock<CommError>>,
    relay: Box<dyn Relay>,
    /// The ranks that have left in good order.
    left: Mutex<HashSet<usize>>,
    /// One for each waiting thread, oldest first. Probes follow the newest, as an old one may be for an idle rank.
    waits: Mutex<Vec<Waiting>>,
    /// Set by any progress and cleared by the next probe, so that progress costs no look at the clock.
    active: AtomicBool,
    /// When the last probe came, and how long the probes have found no progress.
    stalled: Mutex<(Instant, Duration)>,
    /// The number of live [`Busy`] guards.
    busy: AtomicUsize,
    /// Set while an [`OnDevice`](super::OnDevice) guard lives.
    pub on_device_since: Mutex<Option<Instant>>,
    /// Set during a long wait for a device that may be waiting for other ranks. That wait has its own deadline.
    pub awaits_linked_device: AtomicBool,
    /// Set when a rank that this one's device may be waiting for says that it is at work.
    pub is_excused: AtomicBool,
    /// The last collective entered and the last completed, each as a [`Call`], or 0.
    pub last_calls: [AtomicU64; 2],
}

impl Health {
    pub fn new(rank: usize, timeout: Duration, failure: Arc<OnceLock<CommError>>, relay: Box<dyn Relay>) -> Self {
        Self {
            rank,
            timeout,
            failure,
            relay,
            left: Mutex::default(),
            waits: Mutex::default(),
            active: AtomicBool::new(false),
            stalled: Mutex::new((Instant::now(), Duration::ZERO)),
            busy: AtomicUsize::new(0),
            on_device_since: Mutex::default(),
            awaits_linked_device: AtomicBool::new(false),
            is_excused: AtomicBool::new(false),
            last_calls: Default::default(),
        }
    }

    /// The views of `n_ranks` threads of this process.
    pub fn of_threads(n_ranks: usize, timeout: Duration) -> Vec<Arc<Self>> {
        let (failure, all) = (Arc::new(OnceLock::new()), Arc::new(OnceLock::new()));
        let view = |rank| {
            let relay = Threads { rank, failure: failure.clone(), all: all.clone() };
            Arc::new(Self::new(rank, timeout, failure.clone(), Box::new(relay)))
        };
        let views: Vec<_> = (0..n_ranks).map(view).collect();
        all.get_or_init(|| views.iter().map(Arc::downgrade).collect());
        views
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(self.as_seen_here(failure)))
    }

    #[cold]
    fn as_seen_here(&self, failure: &CommError) -> CommError {
        match failure {
            CommError::PeerFailed { rank, cause } if *rank == self.rank => CommError::Aborted(cause.clone()),
            other => other.clone(),
        }
    }

    /// Fails the world, and returns its first failure, which may be an earlier one.
    #[cold]
    pub fn fail(&self, failure: CommError) -> CommError {
        if self.failure.get().is_none() {
            self.relay.fail(failure.clone());
        }
        self.as_seen_here(self.failure.get_or_init(|| failure))
    }

    pub fn leave(&self) {
        self.relay.leave();
    }

    pub fn note_left(&self, rank: usize) {
        lock(&self.left).insert(rank);
    }

    pub fn has_left(&self, rank: usize) -> bool {
        lock(&self.left).contains(&rank)
    }

    #[inline]
    pub fn note_progress(&self) {
        self.active.store(true, Relaxed);
    }

    /// Lists a wait for probes to follow, until the guard is dropped.
    pub fn list(&self, waiting: Waiting) -> Listed<'_> {
        lock(&self.waits).push(waiting);
        Listed { health: self, waiting }
    }

    /// Asks the awaited rank why it keeps this one waiting.
    pub fn probe(&self, reason: Reason, waiting: Waiting, overdue: bool) {
        self.relay.probe(waiting.peer, Probe { reason, path: vec![self.rank], waiting, overdue });
    }

    /// Answers a probe from a rank that waits for this one. If this rank is at fault, returns the failure to report.
    pub fn probed(&self, probe: &Probe) -> Option<CommError> {
        if probe.reason == Reason::Excuse {
            self.is_excused.store(true, Relaxed);
            return None;
        }
        let (&sender, theirs, waits) = (probe.path.last()?, probe.waiting, lock(&self.waits).clone());
        if let Some(ours) = waits.iter().find(|ours| ours.conflicts_with(&theirs)) {
            return Some(ours.call.mismatch(self.rank, sender, theirs.call));
        }
        let stalled = self.time_stalled();
        // Not only at zero, since another rank's probe may have been the one to find the progress.
        if probe.reason == Reason::DeviceWait && probe.path[0] != self.rank && stalled <= self.probe_every() {
            self.relay.probe(probe.path[0], Probe { reason: Reason::Excuse, ..probe.clone() });
        }
        if stalled <= self.timeout {
            return None;
        }
        let blocked = &probe.path[usize::from(probe.reason == Reason::AsideWait)..];
        let stall = match waits.last() {
            None if self.awaits_linked_device.load(Relaxed) => return None,
            // The driver too may be waiting for a stopped rank, which is then to be named first.
            None if lock(&self.on_device_since).is_some() => (stalled > self.deadline(1)).then_some(Stall::Device)?,
            None => Stall::Absent,
            Some(_) if blocked.contains(&self.rank) => Stall::Deadlocked,
            Some(&waiting) => {
                let path = [&probe.path[..], &[self.rank]].concat();
                self.relay.probe(waiting.peer, Probe { path, waiting, ..*probe });
                return None;
            }
        };
        probe.overdue.then_some(CommError::Timeout { rank: self.rank, stall, after: self.timeout })
    }

    fn time_stalled(&self) -> Duration {
        let (probed, stalled) = &mut *lock(&self.stalled);
        // Counted by probes, so that a job that is suspended as a whole resumes unharmed.
        *stalled += std::mem::replace(probed, Instant::now()).elapsed().min(2 * self.probe_every());
        if self.busy.load(Acquire) > 0 || self.active.swap(false, Relaxed) {
            *stalled = Duration::ZERO;
        }
        *stalled
    }

    /// The timeout, and `rounds` times as long as it can then take to notice a silent rank.
    pub fn deadline(&self, rounds: u32) -> Duration {
        self.timeout.saturating_add(2 * rounds * ping_every(self.timeout))
    }

    pub fn probe_every(&self) -> Duration {
        PROBE_EVERY.min(self.timeout / 4)
    }
}

/// A wait that probes can follow.
pub(super) struct Listed<'a> {
    health: &'a Health,
    waiting: Waiting,
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        let mut waits = lock(&self.health.waits);
        if let Some(at) = waits.iter().position(|waiting| *waiting == self.waiting) {
            waits.remove(at);
        }
        self.health.note_progress();
    }
}

/// While it lives, no rank times out waiting for this one, unless its process dies or stops.
/// See [`HostComm::busy`](super::HostComm::busy).
#[must_use = "the rank is excused only while the guard lives"]
pub struct Busy(Option<Arc<Health>>);

impl Busy {
    pub(super) fn new(health: Option<Arc<Health>>) -> Self {
        Self(health.inspect(|health| _ = health.busy.fetch_add(1, Relaxed)))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if let Some(health) = &self.0 {
            health.note_progress();
            health.busy.fetch_sub(1, Release);
        }
    }
}

/// Lets another thread see where a rank is, without keeping it in its group.
pub struct CallWatch(pub(super) Weak<Health>);

impl CallWatch {
    /// The last collective that the rank has entered and the last that it has completed, in words.
    pub fn last(&self) -> [Option<String>; 2] {
        let calls = self.0.upgrade().map(|health| health.last_calls.each_ref().map(|call| call.load(Relaxed)));
        calls.unwrap_or_default().map(|call| (call != 0).then(|| Call(call).to_string()))
    }

    /// What the rank waits for now, if anything, in words: another rank, or its device.
    pub fn awaited(&self) -> Option<String> {
        let health = self.0.upgrade()?;
        let rank = lock(&health.waits).last().map(|waiting| format!("rank {}", waiting.peer));
        rank.or_else(|| {
            Some(format!("its device for {:.1} s", (*lock(&health.on_device_since))?.elapsed().as_secs_f64()))
        })
    }
}

/// Threads tell each other directly.
struct Threads {
    rank: usize,
    failure: Arc<OnceLock<CommError>>,
    all: Arc<OnceLock<Vec<Weak<Health>>>>,
}

impl Relay for Threads {
    fn fail(&self, failure: CommError) {
        self.failure.get_or_init(|| failure);
    }

    fn probe(&self, rank: usize, probe: Probe) {
        if let Some(failure) = self.all.get().and_then(|all| all[rank].upgrade()?.probed(&probe)) {
            self.fail(failure);
        }
    }

    fn leave(&self) {
        for peer in self.all.get().into_iter().flatten().filter_map(Weak::upgrade) {
            peer.note_left(self.rank);
        }
    }
}
