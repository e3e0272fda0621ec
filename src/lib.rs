//! Rankwise runs one language model across many processes, one per GPU.
//!
//! Start at [`runtime`]. What is hidden from these docs is public only for our commands and benchmarks, and may change.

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

#[doc(hidden)]
pub use ids::{Adapter, Page, Slot};
pub use ids::{RequestId, SessionId, Token};
pub use rankwise_kernels::DType;
