//! What this process's ranks are doing, for a thread that watches them. With several ranks, it is the last to speak.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::plan::Placement;
use crate::comm::{CallWatch, HostComm};
use crate::sync::lock;

const UNKNOWN: u64 = u64::MAX;

static GPU: AtomicU64 = AtomicU64::new(UNKNOWN);
static STEPS: AtomicU64 = AtomicU64::new(UNKNOWN);
static CALLS: Mutex<Option<CallWatch>> = Mutex::new(None);

/// Makes [`collectives`] and [`awaited`] speak of this rank.
pub fn watch(comm: &HostComm) {
    *lock(&CALLS) = Some(comm.watch_calls());
}

/// The last collective that the rank has entered, and the last that it has completed.
pub fn collectives() -> [Option<String>; 2] {
    lock(&CALLS).as_ref().map(CallWatch::last).unwrap_or_default()
}

/// What the rank waits for now: another rank, or its device.
pub fn awaited() -> Option<String> {
    lock(&CALLS).as_ref()?.awaited()
}

/// The ordinal of the rank's GPU, if it runs on one.
pub fn gpu() -> Option<usize> {
    read(&GPU).map(|ordinal| ordinal as usize)
}

/// How many steps the rank has begun. `None` until it has loaded its shard.
pub fn steps() -> Option<u64> {
    read(&STEPS)
}

fn read(value: &AtomicU64) -> Option<u64> {
    Some(value.load(Relaxed)).filter(|&value| value != UNKNOWN)
}

pub(super) fn note_placement(placement: Placement) {
    if let Placement::Cuda { ordinal, .. } = placement {
        GPU.store(ordinal as u64, Relaxed);
    }
}

pub(super) fn note_steps(steps: u64) {
    STEPS.store(steps, Relaxed);
}
