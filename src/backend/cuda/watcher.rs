//! A kernel or a call that waits for a dead peer ends only when it is told to, and the rank's own thread may be blocked
//! behind it. So each link has a thread that watches the group.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::comm::HostComm;

/// How often a watcher looks for a failure.
pub(super) const WATCH_PERIOD: Duration = Duration::from_millis(100);
/// A dying process closes its links before it has released its GPU, and only then does the group see it die.
const DYING_TIME: Duration = Duration::from_secs(2);

/// Dropping it ends the watch, and waits for the thread.
pub(super) struct Watcher(Option<(Sender<()>, JoinHandle<()>)>);

impl Watcher {
    /// Fails the group with any `fault` of the link. Runs `end` once the group has failed or the watch is dropped.
    pub fn start(
        comm: &HostComm,
        fault: impl Fn() -> Option<String> + Send + 'static,
        end: impl FnOnce() + Send + 'static,
    ) -> Self {
        let (comm, (open, closed)) = (comm.clone(), mpsc::channel());
        let thread = std::thread::spawn(move || {
            let is_open = || closed.recv_timeout(WATCH_PERIOD) == Err(RecvTimeoutError::Timeout);
            while is_open() && comm.check().is_ok() {
                if let Some(fault) = fault() {
                    // If a peer's death is the cause, the group names it first.
                    let found = Instant::now();
                    while comm.check().is_ok() && found.elapsed() < DYING_TIME {
                        std::thread::sleep(WATCH_PERIOD);
                    }
                    comm.abort(fault);
                }
            }
            // Work that is ended leaves garbage, so every rank is given time to hear of the failure first.
            is_open();
            end();
        });
        Self(Some((open, thread)))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((open, thread)) = self.0.take() {
            drop(open);
            let _ = thread.join();
        }
    }
}
