//! A replica's main loop: take orders, plan a step, run it on all ranks, hand out its tokens.

use super::RuntimeError;
use super::desk::Desk;
use super::replica::Replica;
use crate::scheduler::{Model, Scheduler};

/// Makes every decision for one replica, until its queue closes.
pub(super) fn lead(replica: &mut dyn Replica, mut desk: Desk) -> Result<(), RuntimeError> {
    let terms = replica.terms();
    let mut scheduler = Scheduler::new(terms, desk.drafting());
    while desk.take_orders(&mut scheduler, replica)? {
        // The next step goes out before the last one is awaited, so the device never waits for the host.
        if let Some(step) = scheduler.plan() {
            replica.submit(Model::Target, step)?;
            if scheduler.steps_in_flight() < terms.steps_in_flight {
                continue;
            }
        }
        if scheduler.steps_in_flight() > 0 {
            let progress = scheduler.retire(replica.collect()?);
            desk.deliver(&mut scheduler, progress);
        }
    }
    replica.stop()
}
