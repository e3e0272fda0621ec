//! The CUDA backend.

mod collectives;
mod sampler;

pub use collectives::{DeviceCollectives, HostStaged};
pub use sampler::{DeviceSampler, SampleRow, SamplerPlan};
