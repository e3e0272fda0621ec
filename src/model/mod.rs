//! Models: what a folder describes, the weights it holds, each rank's share of them, and the forward pass.

pub(crate) mod hub;
pub mod vision;

mod adapters;
mod checkpoint;
mod config;
mod decoder;
mod error;
mod fingerprint;
mod generation;
mod loader;
mod random;
mod rope;
mod settings;
mod shard;
mod weights;

pub(crate) use adapters::Adapters;
pub use config::{Architecture, ModelConfig};
#[doc(hidden)]
pub use decoder::Decoder;
pub use error::ModelError;
pub(crate) use fingerprint::{checkpoint_fingerprint, fingerprint};
pub use generation::GenerationDefaults;
pub use hub::HubError;
#[doc(hidden)]
pub use shard::Shard;
#[doc(hidden)]
pub use weights::Weights;

#[cfg(test)]
mod tests;
