//! The CPU's thread pool and SIMD kernels.

mod disjoint;
mod pool;

pub use pool::ThreadPool;
