//! The options of the context cache and of image pruning.

use std::time::Duration;

use super::RuntimeError;

/// How the work of earlier requests is reused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContextCacheConfig {
    /// Whether prompts share the KV pages of common prefixes.
    pub enabled: bool,
    /// The most tokens that each replica keeps for later requests. By default 4,194,304, and on the CPU no more
    /// than take 1 GiB of a rank's memory.
    pub max_tokens: Option<usize>,
    /// How long a session outlives its last request.
    pub session_timeout: Duration,
    /// Beyond this many sessions, the longest idle ends.
    pub max_sessions: usize,
    /// The most bytes of image embeddings to keep.
    pub encoder_cache_bytes: usize,
}

impl Default for ContextCacheConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            max_tokens: None,
            session_timeout: Duration::from_secs(600),
            max_sessions: 10_000,
            encoder_cache_bytes: 256 << 20,
        }
    }
}

/// Drops the image tokens that most resemble others, before the model sees them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct VisualPrunerConfig {
    /// The share of each image's tokens to drop, from 0 (off) to below 1.
    pub ratio: f64,
}

impl VisualPrunerConfig {
    pub(super) fn checked(self) -> Result<Self, RuntimeError> {
        let problem = || format!("the share of image tokens to prune must be from 0 to below 1, not {}", self.ratio);
        (0.0..1.0).contains(&self.ratio).then_some(self).ok_or_else(|| RuntimeError::Config(problem()))
    }
}
