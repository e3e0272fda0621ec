//! What can go wrong on a GPU.

use cudarc::cublaslt::result::CublasError;
use cudarc::driver::DriverError;

/// The result of a CUDA call.
pub type Result<T, E = CudaError> = std::result::Result<T, E>;

/// A failure of CUDA or of one of its libraries.
#[derive(Debug, thiserror::Error)]
pub enum CudaError {
    /// Shared libraries could not be loaded.
    #[error(
        "cannot load {}; install CUDA 12 or 13, or add the folder that holds its libraries to LD_LIBRARY_PATH",
        .0.join(", ")
    )]
    MissingLibraries(Vec<&'static str>),
    /// The driver returned an error.
    #[error("CUDA driver: {}", .0.error_string().map_or("unknown error".into(), |text| text.to_string_lossy()))]
    Driver(DriverError),
    /// An allocation did not fit.
    #[error("the GPU has no room for another {} MiB", .0.div_ceil(1 << 20))]
    OutOfMemory(usize),
    /// NVRTC refused a source.
    #[error("NVRTC cannot compile {name} for {target}: {log}")]
    Compile {
        /// The source's name.
        name: &'static str,
        /// The architecture compiled for.
        target: String,
        /// The compiler's messages.
        log: String,
    },
    /// cuBLASLt returned an error.
    #[error("cuBLASLt: {:?}", .0.0)]
    Cublas(CublasError),
    /// The device or the arguments are outside what the kernels handle.
    #[error("{0}")]
    Unsupported(String),
}

impl From<DriverError> for CudaError {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl From<CublasError> for CudaError {
    fn from(error: CublasError) -> Self {
        Self::Cublas(error)
    }
}
