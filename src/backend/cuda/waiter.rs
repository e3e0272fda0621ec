//! Waiting for a device whose stream may be waiting for other ranks.

use rankwise_kernels::cuda::{Event, Stream};

use crate::backend::{Groups, Result};
use crate::comm::HostComm;

/// Waits until the job fails or stalls, which the driver's own waits would outlast. A sibling shares its parent's
/// stream, and so its waiter.
#[derive(Clone)]
pub(super) struct Waiter {
    /// The tensor group and the pipeline.
    linked: [HostComm; 2],
}

impl Waiter {
    pub fn new(groups: &Groups) -> Self {
        Self { linked: [groups.tensor.clone(), groups.pipeline.clone()] }
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        self.linked[0].await_device(&self.linked, || Ok(event.is_reached()?))
    }

    /// Waits for everything queued so far. It precedes a call that would: a large copy, a load or a release.
    pub fn drain(&self, stream: &Stream) -> Result<()> {
        let end = Event::new(stream.device())?;
        end.record(stream)?;
        self.wait(&end)
    }
}
