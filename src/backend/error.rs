//! What can go wrong on a backend.

use rankwise_kernels::cuda::CudaError;

use crate::comm::CommError;

/// The result of a backend call.
pub type Result<T> = std::result::Result<T, BackendError>;

/// A failure of a device or of the ranks' group. The rank cannot go on after it.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    /// CUDA failed.
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// The group of ranks failed.
    #[error(transparent)]
    Comm(#[from] CommError),
    /// The system refused to map memory.
    #[error("cannot reserve memory for {what}: {source}; free some, or raise this process's limit (ulimit -v)")]
    HostMemory {
        /// What it was for.
        what: &'static str,
        /// The system's reason.
        source: std::io::Error,
    },
    /// NCCL failed.
    #[error("NCCL: {0}; NCCL_DEBUG=WARN shows the cause")]
    Nccl(String),
    /// The backend cannot run this model or plan.
    #[error("{0}")]
    Unsupported(String),
}
