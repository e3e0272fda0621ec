//! The sampling rule, and the merge of the ranks' candidates.

mod params;

pub use params::{Logprobs, MAX_LOGPROBS, Sampled, SamplingParams, SequenceSampling};
