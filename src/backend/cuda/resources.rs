//! CUDA streams and NCCL communicators that the caller has made, for a rank to use in place of its own.

use std::ffi::c_void;
use std::sync::Arc;

use rankwise_kernels::cuda::{Device, Stream};

use super::nccl::Communicator;
use crate::backend::{BackendError, Result};

/// Who ends a stream or a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// The caller, once the runtime has shut down.
    Borrowed,
    /// Rankwise.
    Owned,
}

/// What the caller has for one rank. The rank makes whatever is left out.
#[derive(Clone, Debug, Default)]
pub struct CudaResources {
    /// The stream for all of the rank's work.
    pub stream: Option<CudaStream>,
    /// A communicator of the rank's tensor group, in the order of its shards.
    pub tensor: Option<NcclCommunicator>,
    /// A communicator of the ranks that have this one's shard in each stage of its replica, in the order of the stages.
    pub pipeline: Option<NcclCommunicator>,
}

impl CudaResources {
    pub(super) fn stream_on(&self, device: &Device) -> Result<Arc<Stream>> {
        let Some(CudaStream(stream)) = &self.stream else { return Ok(Arc::new(Stream::new(device)?)) };
        let (has, needs) = (stream.device().ordinal(), device.ordinal());
        if has != needs {
            return Err(BackendError::Unsupported(format!(
                "a rank on GPU {needs} was given a stream of GPU {has}; name its GPU in local_rank_devices"
            )));
        }
        Ok(Arc::new(stream.on(device)))
    }
}

/// The caller's `cudaStream_t`. An owned one is destroyed when the last clone and the runtime are gone.
#[derive(Clone, Debug)]
pub struct CudaStream(Arc<Stream>);

impl CudaStream {
    /// Wraps a stream of GPU `ordinal`. After an error it is still the caller's.
    ///
    /// # Safety
    /// `stream` must be live until the runtime has shut down, and serve one rank. Rankwise captures graphs on it, so
    /// nothing else may use it while the runtime loads or has a request.
    pub unsafe fn new(ordinal: usize, stream: *mut c_void, ownership: Ownership) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        let wrap = || unsafe { Stream::checked(&Device::open(ordinal)?, stream, ownership == Ownership::Owned) };
        Ok(Self(Arc::new(Device::keeping_current(wrap)?)))
    }
}

/// The caller's `ncclComm_t`. An owned one ends with the runtime that uses it, or else with the last clone.
#[derive(Clone, Debug)]
pub struct NcclCommunicator(pub(super) Arc<Communicator>);

impl NcclCommunicator {
    /// Wraps a blocking communicator. After an error it is still the caller's.
    ///
    /// # Safety
    /// `communicator` must come from the `libnccl.so.2` that this process has loaded, and be live until the runtime
    /// has shut down. Nothing else may use it while the runtime loads or has a request.
    pub unsafe fn new(communicator: *mut c_void, ownership: Ownership) -> Result<Self> {
        // SAFETY: the caller vouches for the communicator.
        Ok(Self(Arc::new(unsafe { Communicator::new(communicator as usize, ownership == Ownership::Owned) }?)))
    }

    /// Whether Rankwise has aborted it, after which it must be neither used nor destroyed. When a job fails that
    /// happens to a borrowed one too, since nothing else ends a kernel that waits for a dead rank.
    pub fn is_aborted(&self) -> bool {
        self.0.is_ended()
    }
}
