//! A rank's waits for its device, and whom a stall of those is put down to.
//!
//! A device that waits for a peer's looks just like one that hangs. So the surest causes get to speak first: a silent
//! rank, then one that is stuck on its own, and last one whose device may only be waiting.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::error::{CommError, Result, Stall};
use super::health::{Health, Reason, Waiting};
use crate::sync::lock;

/// The time between polls, once a wait has lasted until its first probe.
const POLL_EVERY: Duration = Duration::from_millis(2);

/// While it lives, a stall of this rank is put down to its device. See [`HostComm::on_device`](super::HostComm::on_device).
#[must_use = "the rank is on its device only while the guard lives"]
pub struct OnDevice<'a>(&'a Health);

impl<'a> OnDevice<'a> {
    pub(super) fn new(health: &'a Health) -> Self {
        health.note_progress();
        *lock(&health.on_device_since) = Some(Instant::now());
        Self(health)
    }
}

impl Drop for OnDevice<'_> {
    fn drop(&mut self) {
        self.0.note_progress();
        *lock(&self.0.on_device_since) = None;
    }
}

/// One call of [`HostComm::await_device`](super::HostComm::await_device).
pub(super) struct DeviceWait<'a> {
    health: &'a Health,
    probed: Instant,
    /// Since the last excuse. Counted by probes, so that a job that is suspended as a whole resumes unharmed.
    waited: Duration,
}

impl<'a> DeviceWait<'a> {
    pub fn new(health: &'a Health) -> Self {
        Self { health, probed: Instant::now(), waited: Duration::ZERO }
    }

    /// Fails if the world has or time is up. Now and then it asks the `linked` world ranks what they are doing.
    pub fn pause(&mut self, linked: impl Iterator<Item = usize>) -> Result<()> {
        let (health, probe_every) = (self.health, self.health.probe_every());
        health.check()?;
        if self.probed.elapsed() < probe_every {
            match self.waited.is_zero() {
                true => std::thread::yield_now(),
                false => std::thread::sleep(POLL_EVERY),
            }
            return Ok(());
        }
        if health.is_excused.swap(false, Relaxed) {
            self.waited = Duration::ZERO;
        }
        self.waited += probe_every;
        for peer in linked {
            if self.waited > health.deadline(3) {
                let stalled = CommError::Timeout { rank: health.rank, stall: Stall::Linked, after: health.timeout };
                return Err(health.fail(stalled));
            }
            health.awaits_linked_device.store(true, Relaxed);
            health.probe(Reason::DeviceWait, Waiting::for_rank(peer), self.waited >= health.timeout);
        }
        self.probed = Instant::now();
        Ok(())
    }
}

impl Drop for DeviceWait<'_> {
    fn drop(&mut self) {
        self.health.note_progress();
        self.health.awaits_linked_device.store(false, Relaxed);
    }
}
