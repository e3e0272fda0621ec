//! The sampling rule, and the merge of the ranks' candidates.

#[cfg(test)]
pub(crate) mod conformance;
mod host;
mod params;
mod state;
mod validate;

pub use host::HostSampler;
pub use params::{Logprobs, MAX_LOGPROBS, Sampled, SamplingParams, SequenceSampling, derive_seed};
pub(crate) use state::SlotState;
pub use validate::{MAX_HELD_TOKENS, MAX_LOGIT_BIASES, SamplingError};
