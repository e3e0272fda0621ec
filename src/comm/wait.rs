//! How a rank waits: spin, yield, then sleep in short naps that watch the world's health.

use std::time::{Duration, Instant};

use super::call::{Call, Op};
use super::error::{CommError, Result};
use super::health::{Health, Listed, Reason, VERDICT, Waiting};

/// Spinning ends about when it has cost as much as a futex wake.
const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_micros(300);
/// The longest sleep, and so the longest that a known failure goes unseen.
pub(super) const NAP: Duration = Duration::from_millis(20);

/// How a wait begins.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    /// Every rank has a core.
    Spin,
    /// Ranks outnumber cores, so the awaited one may need this core.
    Yield,
    Sleep,
}

/// Which of a rank's threads makes a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Waiter {
    /// One that does the rank's work: its calls are the rank's progress, and its waits excuse the rank.
    Own,
    /// One that only carries messages, and so says nothing of whether the rank has stalled.
    Aside,
}

impl Waiter {
    #[inline]
    pub fn note_progress(self, health: &Health) {
        if self == Self::Own {
            health.note_progress();
        }
    }

    /// Lists a wait of the rank's own for probes to follow.
    pub fn list(self, health: &Health, waiting: Waiting) -> Option<Listed<'_>> {
        (self == Self::Own).then(|| health.list(waiting))
    }
}

/// Something that another rank will bring about.
pub(super) trait Event {
    /// Whether it has happened. Never blocks.
    fn poll(&mut self) -> Result<bool>;

    /// Sleeps for at most [`NAP`]. `waited` is how long the rank has slept so far.
    fn sleep(&mut self, waited: Duration) -> Result<()>;

    /// How long it may still happen after the other rank is known to have left.
    fn in_flight(&self) -> Duration {
        Duration::ZERO
    }
}

/// The call on whose behalf a rank waits.
pub(super) struct Wait<'a> {
    pub health: &'a Health,
    pub context: u64,
    /// The call's number among the group's collectives, from 1. It is 0 for anything else.
    pub turn: u64,
    pub call: Call,
    pub pace: Pace,
    pub waiter: Waiter,
}

impl<'a> Wait<'a> {
    /// The wait of a group that is being formed.
    pub fn forming(health: &'a Health, context: u64) -> Self {
        Self { health, context, turn: 0, call: Call::new(Op::Split, 0, 0), pace: Pace::Sleep, waiter: Waiter::Own }
    }

    /// The same, for something that is never quick.
    pub fn asleep(&self) -> Self {
        Self { pace: Pace::Sleep, ..*self }
    }

    /// The error for a connection that `peer` has closed. The news of why may be a moment behind.
    #[cold]
    pub fn lost(&self, peer: usize) -> CommError {
        let started = Instant::now();
        while self.health.check().is_ok() && !self.health.has_left(peer) && started.elapsed() < VERDICT {
            std::thread::sleep(NAP / 10);
        }
        self.health.check().err().unwrap_or(CommError::left(peer))
    }

    /// Waits for `peer`, a world rank, to bring `event` about.
    #[inline]
    pub fn for_peer(&self, peer: usize, event: &mut impl Event) -> Result<()> {
        // Each chunk of a long message is progress, also for a rank that never has to sleep for one.
        self.waiter.note_progress(self.health);
        if event.poll()? { Ok(()) } else { self.until(peer, event) }
    }

    fn until(&self, peer: usize, event: &mut impl Event) -> Result<()> {
        if self.pace == Pace::Spin && poll_for(event, SPIN, 64, std::hint::spin_loop)? {
            return Ok(());
        }
        if self.pace != Pace::Sleep && poll_for(event, YIELD, 4, std::thread::yield_now)? {
            return Ok(());
        }
        self.sleep_until(peer, event)
    }

    #[cold]
    fn sleep_until(&self, peer: usize, event: &mut dyn Event) -> Result<()> {
        let health = self.health;
        let waiting = Waiting { peer, context: self.context, turn: self.turn, call: self.call };
        let _listed = self.waiter.list(health, waiting);
        let reason = if self.waiter == Waiter::Own { Reason::Wait } else { Reason::AsideWait };
        let probe_every = health.probe_every();
        let (mut waited, mut next_probe, mut left_at) = (Duration::ZERO, probe_every, None);
        let mut woke = Instant::now();
        loop {
            // What the peer sent before it left or failed still counts, so look at the event last.
            let (healthy, left) = (health.check(), health.has_left(peer));
            if event.poll()? {
                return Ok(());
            }
            healthy?;
            if left && waited - *left_at.get_or_insert(waited) >= event.in_flight() {
                return Err(CommError::left(peer));
            }
            if waited >= next_probe {
                health.probe(reason, waiting, waited >= health.timeout);
                next_probe = waited + probe_every;
            }
            event.sleep(waited)?;
            // Time that this process spent suspended is not the peer's fault.
            let slept_from = std::mem::replace(&mut woke, Instant::now());
            waited += (woke - slept_from).min(10 * NAP);
        }
    }
}

/// Polls for about `limit`, reading the clock only after each `burst` of polls.
#[inline]
fn poll_for(event: &mut impl Event, limit: Duration, burst: u32, pause: impl Fn()) -> Result<bool> {
    let mut started = None;
    loop {
        for _ in 0..burst {
            pause();
            if event.poll()? {
                return Ok(true);
            }
        }
        if started.get_or_insert_with(Instant::now).elapsed() >= limit {
            return Ok(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Arrived;

    impl Event for Arrived {
        fn poll(&mut self) -> Result<bool> {
            Ok(true)
        }

        fn sleep(&mut self, _: Duration) -> Result<()> {
            unreachable!("it has happened")
        }
    }

    #[test]
    fn chunks_that_are_there_at_once_are_progress_unless_a_thread_aside_takes_them() {
        for (waiter, stays_healthy) in [(Waiter::Own, true), (Waiter::Aside, false)] {
            let ranks = Health::of_threads(2, Duration::from_millis(4));
            let wait = Wait { waiter, ..Wait::forming(&ranks[1], 0) };
            for _ in 0..10 {
                wait.for_peer(0, &mut Arrived).unwrap();
                std::thread::sleep(Duration::from_millis(1));
                ranks[0].probe(Reason::Wait, Waiting::for_rank(1), true);
            }
            assert_eq!(ranks[0].check().is_ok(), stays_healthy);
        }
    }
}
