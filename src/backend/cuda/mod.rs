//! The CUDA backend.

mod collectives;

pub use collectives::{DeviceCollectives, HostStaged};
