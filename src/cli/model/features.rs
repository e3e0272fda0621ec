//! The options of adapters, speculative decoding, images and the context cache.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Args;
use rankwise::backend::MAX_DRAFTS;
use rankwise::runtime::{ContextCacheConfig, DraftSource, RuntimeConfig, SpecDecodeDraftingConfig, VisualPrunerConfig};
use serde_json::{Value, json};

use crate::cli::exit::Usage;
use crate::cli::job::seconds;

// What the runtime does besides running the model.
#[derive(Args)]
pub struct FeatureOptions {
    /// A LoRA adapter for requests to name: a PEFT folder or a Hugging Face id; may be repeated
    #[arg(long, value_name = "NAME=PATH", value_parser = adapter)]
    lora: Vec<(String, String)>,

    /// Guess tokens ahead, from the sequence itself or with a smaller model; the answers stay the same
    #[arg(long, value_name = "ngram|MODEL")]
    draft: Option<String>,

    /// The most guesses at one token: 1 drafts a chain, and more a tree [default: 1]
    #[arg(long, value_name = "K", requires = "draft")]
    draft_top_k: Option<usize>,

    /// The most tokens to guess ahead [default: 7]
    #[arg(long, value_name = "N", requires = "draft")]
    draft_steps: Option<usize>,

    /// The most tokens of one sequence to verify in a step [default: 8, or one more than --draft-steps]
    #[arg(long, value_name = "N", requires = "draft")]
    verify_size: Option<usize>,

    /// Always draft the full length, whatever the acceptance and the load
    #[arg(long, requires = "draft")]
    no_adaptive_draft: bool,

    /// Drop this share of each image's tokens, from 0 to below 1
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    prune_visual: Option<f64>,

    /// Compute every prompt in full, sharing nothing with earlier ones
    #[arg(long, alias = "no-enable-prefix-caching")]
    pub no_context_cache: bool,

    /// The most tokens that each replica keeps for later requests [default: 4194304, and at most 1 GiB on the CPU]
    #[arg(long, value_name = "N", conflicts_with = "no_context_cache")]
    context_cache_tokens: Option<usize>,

    /// How long a session outlives its last request [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    session_timeout: Option<Duration>,
}

impl FeatureOptions {
    /// A runtime's defaults, but for these options.
    pub fn config(&self) -> Result<RuntimeConfig, Usage> {
        let mut lora = BTreeMap::new();
        for (name, path) in &self.lora {
            if lora.insert(name.clone(), path.clone()).is_some() {
                return Err(Usage(format!("--lora names two adapters {name:?}: give each its own name")));
            }
        }
        let cache = ContextCacheConfig::default();
        Ok(RuntimeConfig {
            lora,
            drafting: self.draft.as_deref().map(|source| self.drafting(source)).transpose()?,
            context_cache: ContextCacheConfig {
                enabled: !self.no_context_cache,
                max_tokens: self.context_cache_tokens,
                session_timeout: self.session_timeout.unwrap_or(cache.session_timeout),
                ..cache
            },
            visual_pruner: VisualPrunerConfig { ratio: self.prune_visual.unwrap_or_default() },
            ..RuntimeConfig::default()
        })
    }

    fn drafting(&self, source: &str) -> Result<SpecDecodeDraftingConfig, Usage> {
        let source = if source == "ngram" { DraftSource::Ngram } else { DraftSource::Model(source.into()) };
        let mut drafting = SpecDecodeDraftingConfig::new(source);
        drafting.drafting_top_k = self.draft_top_k.unwrap_or(drafting.drafting_top_k);
        drafting.drafting_step = self.draft_steps.unwrap_or(drafting.drafting_step);
        let whole_chain = drafting.drafting_step.min(MAX_DRAFTS) + 1;
        drafting.verify_size = self.verify_size.unwrap_or(drafting.verify_size.max(whole_chain));
        drafting.adaptive = !self.no_adaptive_draft;
        drafting.check().map_err(Usage)?;
        Ok(drafting)
    }

    /// The one that changes answers, by name, if it is set. Adapters are told apart by their digests.
    pub fn that_shape_results(&self) -> Option<(&'static str, Value)> {
        self.prune_visual.filter(|&ratio| ratio > 0.0).map(|ratio| ("prune_visual", json!(ratio)))
    }
}

fn adapter(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(name, path)| !name.is_empty() && !path.is_empty());
    parts.map(|(name, path)| (name.into(), path.into())).ok_or("expected NAME=PATH, such as sql=adapters/sql")
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..1.0).contains(value)).ok_or("expected a number from 0 to below 1")
}
