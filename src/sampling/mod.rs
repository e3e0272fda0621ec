//! The sampling rule, and the merge of the ranks' candidates.

#[cfg(test)]
pub(crate) mod conformance;
mod constraint;
mod host;
mod params;
mod pick;
mod rounds;
mod state;
mod validate;

pub use constraint::Constraint;
pub use host::HostSampler;
pub use params::{Logprobs, MAX_LOGPROBS, Sampled, SamplingParams, SequenceSampling, derive_seed};
pub use pick::{Mask, Pick, Picking};
pub(crate) use state::SlotState;
pub use validate::{MAX_HELD_TOKENS, MAX_LOGIT_BIASES, SamplingError};
