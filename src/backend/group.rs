//! The ranks that a backend works with.

use crate::comm::HostComm;

/// A rank's three groups.
#[derive(Clone)]
pub struct Groups {
    /// The ranks that share each of its layers, in the order of their shards.
    pub tensor: HostComm,
    /// One rank of each stage of its replica, in order: those with its place in their tensor groups.
    pub pipeline: HostComm,
    /// Every rank of the job. Those on one machine or GPU divide its cores and memory.
    pub all: HostComm,
}

impl Groups {
    /// A job that is one tensor group.
    pub(crate) fn tensor_only(comm: HostComm) -> Self {
        Self { pipeline: HostComm::threads(1).remove(0), all: comm.clone(), tensor: comm }
    }

    /// A rank that works alone.
    pub fn alone() -> Self {
        Self::tensor_only(HostComm::threads(1).remove(0))
    }

    /// Whether this is the last stage, which samples.
    pub fn samples(&self) -> bool {
        self.pipeline.rank() + 1 == self.pipeline.n_ranks()
    }
}
