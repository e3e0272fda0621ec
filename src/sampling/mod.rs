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

pub(crate) use constraint::Constraint;
#[doc(hidden)]
pub use host::HostSampler;
pub(crate) use params::MAX_LOGPROBS;
pub use params::{Logprobs, derive_seed};
#[doc(hidden)]
pub use params::{Sampled, SamplingParams, SequenceSampling};
#[doc(hidden)]
pub use pick::{Mask, Pick, Picking};
pub(crate) use state::SlotState;
pub use validate::SamplingError;
pub(crate) use validate::{MAX_HELD_TOKENS, MAX_LOGIT_BIASES};
