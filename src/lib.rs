//! Rankwise runs one language model across many processes, one per GPU.

pub mod backend;
pub mod comm;
pub mod gateway;
pub mod model;
pub mod runtime;
pub mod sampling;
pub mod server;
pub mod text;

mod ids;
mod json;
mod scheduler;
mod sync;

pub use ids::{Adapter, Page, RequestId, SessionId, Slot, Token};
pub use rankwise_kernels::DType;
