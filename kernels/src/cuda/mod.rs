//! A thin layer over the CUDA driver and NVRTC, both loaded at run time.
//!
//! Calls act on the calling thread's current context: [`Device::open`] sets it, and another thread calls
//! [`Device::bind`] first.

mod compile;
mod device;
mod error;
mod kernel;
mod library;
mod memory;
mod peer;
mod stream;
mod tensor_map;

pub use compile::{Source, Target};
pub use device::{Device, DeviceLimits};
pub use error::{CudaError, Result};
pub use kernel::{Kernel, Launch, Module};
pub use library::Library;
pub use memory::{Buffer, DevicePtr, Pinned};
pub use peer::{Imported, IpcHandle};
pub use stream::{Event, Graph, Stopwatch, Stream};
pub use tensor_map::TensorMap;
