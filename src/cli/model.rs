//! The model options, and running a command on a loaded model.

mod features;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, ValueEnum};
use rankwise::DType;
use rankwise::model::ModelConfig;
use rankwise::runtime::{
    DeviceKind, LlmInferenceRuntime, ModelSource, ParallelExecutionConfig, ParallelPlan, RuntimeConfig,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::features::FeatureOptions;
use super::exit::{Status, Usage};
use super::job::RANKS;
use super::ranks::{RankOptions, Ranks};

#[derive(Clone, Copy, ValueEnum)]
enum DeviceChoice {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum DTypeChoice {
    Auto,
    Bf16,
    F16,
    F32,
}

// The options of every command that runs a model.
#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A folder, or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct
    #[arg(long, value_name = "M")]
    model: String,

    /// Where to run; auto takes the GPU if there is one
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,

    /// The type to compute in; auto is the model's own, and f32 needs the CPU
    #[arg(long, default_value = "auto")]
    dtype: DTypeChoice,

    /// Threads for each CPU rank [default: the ranks divide the cores]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// The most tokens in a prompt and its answer [default: the model's context]
    #[arg(long, value_name = "N")]
    max_model_len: Option<NonZeroUsize>,

    /// The most sequences that run at once [default: 256 on a GPU, 32 on the CPU]
    #[arg(long, value_name = "N")]
    pub max_num_seqs: Option<NonZeroUsize>,

    /// The most tokens in one step; longer prompts are fed in chunks [default: 8192 on a GPU, 512 on the CPU]
    #[arg(long, value_name = "N")]
    max_num_batched_tokens: Option<NonZeroUsize>,

    /// The most of each GPU's memory to take
    #[arg(long, value_name = "FRACTION", value_parser = fraction, default_value_t = RuntimeConfig::default().gpu_memory_utilization)]
    gpu_memory_utilization: f64,

    /// The most tokens in each replica's KV cache [default: as many as fit and can be used]
    #[arg(long, value_name = "N")]
    kv_cache_tokens: Option<NonZeroUsize>,

    /// Build the model from its config.json alone, to measure speed; prompts must be token ids
    #[arg(long)]
    random_weights: bool,

    #[command(flatten)]
    features: FeatureOptions,

    #[command(flatten)]
    ranks: RankOptions,

    /// The ranks that each layer is split over [default: those of a node]
    #[arg(long, alias = "tensor-parallel-size", value_name = "N", help_heading = RANKS)]
    tp: Option<NonZeroUsize>,

    /// The pipeline stages that the layers are divided into [default: as many as the ranks make]
    #[arg(long, alias = "pipeline-parallel-size", value_name = "N", help_heading = RANKS)]
    pp: Option<NonZeroUsize>,

    /// The copies of the model, each with its own requests [default: 1]
    #[arg(long, alias = "data-parallel-size", value_name = "N", help_heading = RANKS)]
    dp: Option<NonZeroUsize>,
}

/// What rank 0 adds to the command line's options, for all ranks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Amendments {
    /// The most requests that may wait in each replica's queue.
    pub max_queued_requests: Option<NonZeroUsize>,
    pub max_model_len: Option<NonZeroUsize>,
    /// The most sequences that run at once, unless the command line says.
    pub max_num_seqs: Option<NonZeroUsize>,
    /// More adapters by name. Those of the command line win.
    pub lora: BTreeMap<String, String>,
}

impl ModelOptions {
    /// The model, as the user has named it.
    pub fn name(&self) -> &str {
        &self.model
    }

    /// For a rank 0 that has clients: the launcher gives it this long after an interrupt, and a moment after another
    /// rank's failure.
    pub fn let_leader_drain(&mut self, grace: Duration) {
        self.ranks.drain = Some(grace);
    }

    /// Sizes the runtime for one request: one sequence, and nothing kept for later ones.
    pub fn for_one_request(&mut self) {
        self.max_num_seqs = NonZeroUsize::new(1);
        self.features.no_context_cache = true;
    }

    /// Loads the model on every rank. Rank 0 runs `prepare` before that, so that its errors come at once, and
    /// `lead` after; the other ranks run `prepare_to_follow`, and serve until it is done. `lead` drops its clones.
    pub fn run<T>(
        &self,
        prepare: impl FnOnce() -> anyhow::Result<T>,
        prepare_to_follow: impl FnOnce(),
        lead: impl FnOnce(&Arc<LlmInferenceRuntime>, T) -> anyhow::Result<Status>,
    ) -> anyhow::Result<Status> {
        self.run_amended(|_| prepare(), prepare_to_follow, lead)
    }

    /// Like [`Self::run`], with a `prepare` that can amend the options.
    pub fn run_amended<T>(
        &self,
        prepare: impl FnOnce(&mut Amendments) -> anyhow::Result<T>,
        prepare_to_follow: impl FnOnce(),
        lead: impl FnOnce(&Arc<LlmInferenceRuntime>, T) -> anyhow::Result<Status>,
    ) -> anyhow::Result<Status> {
        let mut config = self.config()?;
        let given = [self.tp, self.pp, self.dp];
        let sizes = given.map(|size| size.map_or(0, usize::from));
        let implied = given.into_iter().flatten().map(usize::from).reduce(usize::saturating_mul);
        let check = |nodes: &[usize]| {
            ParallelPlan::resolve(sizes, nodes, None).map_err(|error| Usage(error.to_string()))?;
            // With the model's shape at hand, a plan that it cannot take is refused before any rank is started.
            ParallelPlan::resolve(sizes, nodes, ModelConfig::from_folder(self.model.as_ref()).ok().as_ref())?;
            Ok(())
        };
        self.ranks.run_checked(implied, check, |ranks| {
            let parallel = ParallelExecutionConfig::default().with_sizes(sizes);
            let (leads, parallel) = match ranks {
                Ranks::Joined(job) => {
                    let local_ranks = vec![job.comm.rank()];
                    (job.comm.rank() == 0, ParallelExecutionConfig { job: Some(job), local_ranks, ..parallel })
                }
                Ranks::InProcess(n) => (true, ParallelExecutionConfig { local_ranks: (0..n).collect(), ..parallel }),
            };
            // Opening an input may wait for its writer, and the GPU driver may be slow to start.
            let starting = parallel.job.as_ref().map(|job| job.comm.busy());
            if !leads {
                prepare_to_follow();
            }
            let mut amendments = Amendments::default();
            let prepared = leads.then(|| prepare(&mut amendments)).transpose()?;
            if let Some(job) = &parallel.job {
                job.comm.broadcast(&mut amendments, 0)?;
            }
            config.max_queued_requests = amendments.max_queued_requests;
            config.max_num_seqs = config.max_num_seqs.or(amendments.max_num_seqs);
            config.max_model_len = config.max_model_len.or(amendments.max_model_len);
            config.lora = amendments.lora.into_iter().chain(config.lora).collect();
            let (comm_timeout, interface) = (self.ranks.timeout(), self.ranks.interface());
            config.parallel = ParallelExecutionConfig { comm_timeout, interface, ..parallel };
            let source = if self.random_weights { ModelSource::RandomWeights } else { ModelSource::Checkpoint };
            let runtime = Arc::new(LlmInferenceRuntime::load(source(&self.model), config)?);
            drop(starting);
            let status = prepared.map_or(Ok(Status::SUCCESS), |prepared| lead(&runtime, prepared));
            // A rank's failure explains whatever `lead` met.
            Arc::into_inner(runtime).context("the runtime is still in use")?.shutdown()?;
            status
        })
    }

    /// The options that change answers by more than rounding between devices and plans does, by name.
    pub fn options_that_shape_results(&self) -> Vec<(String, Value)> {
        let always = [
            ("dtype", json!(self.dtype)),
            ("max_model_len", json!(self.max_model_len)),
            ("random_weights", json!(self.random_weights)),
        ];
        // It bounds the length of a sequence.
        let cache = self.kv_cache_tokens.map(|tokens| ("kv_cache_tokens", json!(tokens)));
        always
            .into_iter()
            .chain(cache)
            .chain(self.features.that_shape_results())
            .map(|(name, value)| (name.into(), value))
            .collect()
    }

    fn config(&self) -> Result<RuntimeConfig, Usage> {
        Ok(RuntimeConfig {
            device: match self.device {
                DeviceChoice::Auto => None,
                DeviceChoice::Cpu => Some(DeviceKind::Cpu),
                DeviceChoice::Cuda => Some(DeviceKind::Cuda),
            },
            dtype: match self.dtype {
                DTypeChoice::Auto => None,
                DTypeChoice::Bf16 => Some(DType::Bf16),
                DTypeChoice::F16 => Some(DType::F16),
                DTypeChoice::F32 => Some(DType::F32),
            },
            threads: self.threads,
            max_model_len: self.max_model_len,
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            gpu_memory_utilization: self.gpu_memory_utilization,
            kv_cache_tokens: self.kv_cache_tokens,
            ..self.features.config()?
        })
    }
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| *value > 0.0 && *value <= 1.0).ok_or("expected a number above 0, up to 1")
}
