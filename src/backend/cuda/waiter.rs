//! Waiting for a device whose stream may be waiting for other ranks.

use std::time::Instant;

use rankwise_kernels::cuda::{Event, Stream};

use crate::backend::{BackendError, Groups, Result};
use crate::comm::HostComm;

/// Waits until the job fails or stalls, which the driver's own waits would outlast. A sibling shares its parent's
/// stream, and so its waiter.
#[derive(Clone)]
pub(super) struct Waiter {
    comm: HostComm,
    has_peers: bool,
}

impl Waiter {
    pub fn new(groups: &Groups) -> Self {
        Self { comm: groups.tensor.clone(), has_peers: groups.tensor.n_ranks() > 1 || groups.pipeline.n_ranks() > 1 }
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        let started = Instant::now();
        while !event.is_reached()? {
            self.comm.check()?;
            if self.has_peers && started.elapsed() > self.comm.timeout() {
                return Err(BackendError::Stalled(self.comm.timeout()));
            }
            std::thread::yield_now();
        }
        // A step whose collectives were aborted ends too, with garbage.
        Ok(self.comm.check()?)
    }

    /// Waits for everything queued so far. It precedes a call that would: a large copy, a load or a release.
    pub fn drain(&self, stream: &Stream) -> Result<()> {
        let end = Event::new(stream.device())?;
        end.record(stream)?;
        self.wait(&end)
    }
}
