//! Refusing the options that a sampler cannot honour, before they enter a step.

use std::collections::HashSet;

use super::{MAX_LOGPROBS, SamplingParams};
use crate::Token;

/// The most entries of `logit_bias`.
pub const MAX_LOGIT_BIASES: usize = 1024;
/// The most stop tokens that `min_tokens` can hold back.
pub const MAX_HELD_TOKENS: usize = 256;

/// Sampling options that are out of bounds.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SamplingError {
    /// A number is outside its range.
    #[error("{name} is {value}, and must be {range}")]
    OutOfRange {
        /// The option.
        name: &'static str,
        /// What was asked for.
        value: f32,
        /// What is allowed.
        range: &'static str,
    },
    /// A list is too long.
    #[error("{count} {what} are too many; the limit is {limit}")]
    TooMany {
        /// What the list holds.
        what: &'static str,
        /// Its length.
        count: usize,
        /// The most that is allowed.
        limit: usize,
    },
    /// A token is not in the vocabulary.
    #[error("{name} has token {token}, and this model's token ids are below {vocab_size}")]
    UnknownToken {
        /// The option.
        name: &'static str,
        /// The id.
        token: u32,
        /// The size of the vocabulary.
        vocab_size: usize,
    },
    /// A token has two biases.
    #[error("logit_bias has token {0} twice; give each token one bias")]
    RepeatedBias(u32),
}

impl SamplingParams {
    /// Checks the options, and the sequence's stop tokens, for a model with `vocab_size` tokens.
    pub fn validate(&self, vocab_size: usize, stop_tokens: &[Token]) -> Result<(), SamplingError> {
        let within = |name, value, bounds: std::ops::RangeInclusive<f32>, range| {
            bounds.contains(&value).then_some(()).ok_or(SamplingError::OutOfRange { name, value, range })
        };
        let at_most =
            |what, count, limit| (count <= limit).then_some(()).ok_or(SamplingError::TooMany { what, count, limit });
        let known = |name, Token(token)| {
            ((token as usize) < vocab_size).then_some(()).ok_or(SamplingError::UnknownToken { name, token, vocab_size })
        };

        within("temperature", self.temperature, 0.0..=f32::MAX, "finite and at least 0")?;
        within("top_p", self.top_p, 0.0..=1.0, "from 0 to 1")?;
        within("min_p", self.min_p, 0.0..=1.0, "from 0 to 1")?;
        within("repetition_penalty", self.repetition_penalty, 1e-37..=f32::MAX, "finite and at least 1e-37")?;
        within("presence_penalty", self.presence_penalty, -2.0..=2.0, "from -2 to 2")?;
        within("frequency_penalty", self.frequency_penalty, -2.0..=2.0, "from -2 to 2")?;
        at_most("alternatives in logprobs", self.logprobs.unwrap_or(0) as usize, MAX_LOGPROBS)?;

        at_most("entries in logit_bias", self.logit_bias.len(), MAX_LOGIT_BIASES)?;
        let mut biased = HashSet::new();
        for &(token, bias) in &self.logit_bias {
            known("logit_bias", token)?;
            within("a value of logit_bias", bias, -100.0..=100.0, "from -100 to 100")?;
            if !biased.insert(token) {
                return Err(SamplingError::RepeatedBias(token.0));
            }
        }

        if self.min_tokens > 0 {
            at_most("stop tokens with min_tokens", stop_tokens.len(), MAX_HELD_TOKENS)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(change: impl FnOnce(&mut SamplingParams)) -> String {
        let mut params = SamplingParams::default();
        change(&mut params);
        params.validate(2000, &[Token(1); 257]).unwrap_err().to_string()
    }

    #[test]
    fn bad_options_are_refused_by_name() {
        assert_eq!(refusal(|it| it.temperature = -1.0), "temperature is -1, and must be finite and at least 0");
        assert!(refusal(|it| it.temperature = f32::INFINITY).starts_with("temperature is inf"));
        assert!(refusal(|it| it.top_p = f32::NAN).starts_with("top_p is NaN"));
        assert!(refusal(|it| it.min_p = 1.5).starts_with("min_p is 1.5"));
        assert!(refusal(|it| it.repetition_penalty = 0.0).starts_with("repetition_penalty is 0"));
        assert!(refusal(|it| it.repetition_penalty = 1e-40).ends_with("must be finite and at least 1e-37"));
        assert!(refusal(|it| it.presence_penalty = 2.5).starts_with("presence_penalty"));
        assert!(refusal(|it| it.frequency_penalty = -2.5).starts_with("frequency_penalty"));
        assert!(refusal(|it| it.logprobs = Some(51)).ends_with("the limit is 50"));
        assert!(refusal(|it| it.logit_bias = vec![(Token(2000), 1.0)]).contains("token 2000"));
        assert!(refusal(|it| it.logit_bias = vec![(Token(3), 101.0)]).contains("-100 to 100"));
        assert!(refusal(|it| it.logit_bias = vec![(Token(3), 1.0); 2]).contains("twice"));
        assert!(refusal(|it| it.logit_bias = (0..1025).map(|id| (Token(id), 1.0)).collect()).contains("1024"));
        assert!(refusal(|it| it.min_tokens = 1).starts_with("257 stop tokens"));
    }

    #[test]
    fn the_ends_of_each_range_are_accepted() {
        let params = SamplingParams {
            temperature: 0.0,
            top_k: u32::MAX,
            top_p: 0.0,
            min_p: 1.0,
            repetition_penalty: 1e-37,
            presence_penalty: -2.0,
            frequency_penalty: 2.0,
            logit_bias: vec![(Token(0), -100.0), (Token(9), 100.0)],
            min_tokens: u32::MAX,
            logprobs: Some(50),
            ..SamplingParams::default()
        };
        assert_eq!(params.validate(10, &[Token(9); 256]), Ok(()));
    }
}
