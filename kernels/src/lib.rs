//! The kernels of Rankwise: CUDA sources with their launch code, CPU SIMD kernels, and top-k.

pub mod cpu;
pub mod cuda;
pub mod decoder;
mod dtype;
pub mod peer;
pub mod sampler;
pub mod topk;

pub use dtype::DType;
