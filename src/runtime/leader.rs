//! A replica's main loop: take orders, plan a step, run it on all ranks, hand out its tokens.

use std::collections::VecDeque;
use std::time::Instant;

use super::RuntimeError;
use super::desk::Desk;
use super::replica::Replica;
use crate::scheduler::Scheduler;

/// Makes every decision for one replica, until its queue closes.
pub(super) fn lead(replica: &mut dyn Replica, mut desk: Desk) -> Result<(), RuntimeError> {
    let mut scheduler = Scheduler::new(replica.terms(), desk.drafting());
    // When each step in flight was submitted, and when the one before them was collected.
    let (mut submitted, mut collected) = (VecDeque::new(), Instant::now());
    while desk.take_orders(&mut scheduler, replica)? {
        // The next step goes out before the last one is awaited, so the device never waits for the host.
        if let Some((model, step)) = scheduler.plan() {
            let masked = step.masked;
            submitted.push_back(Instant::now());
            replica.submit(model, step)?;
            if masked {
                replica.constrain(scheduler.masks())?;
            }
            if !scheduler.is_full() {
                continue;
            }
        }
        if let Some(began) = submitted.pop_front().map(|submitted| submitted.max(collected)) {
            let outcome = replica.collect()?;
            collected = Instant::now();
            let progress = scheduler.retire(outcome, collected - began);
            desk.deliver(&mut scheduler, progress);
        }
    }
    replica.stop()
}
