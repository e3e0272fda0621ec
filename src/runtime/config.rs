//! The options that a runtime is built with.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::Duration;

pub use super::plan::ParallelPlan;
use super::{ContextCacheConfig, RuntimeError, SpecDecodeDraftingConfig, VisualPrunerConfig};
use crate::DType;
use crate::backend::cuda::CudaResources;
use crate::comm::{DEFAULT_TIMEOUT, Joined};

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// The host's cores.
    Cpu,
    /// An NVIDIA GPU, Ampere or later.
    Cuda,
}

/// How to run a model. `None` leaves the choice to the runtime.
#[derive(Clone, Debug)]
pub struct RuntimeConfig {
    /// By default the GPU, if the machine has one.
    pub device: Option<DeviceKind>,
    /// By default the model's own type, with bf16 in place of f32 on a GPU.
    pub dtype: Option<DType>,
    /// Threads for each CPU rank. By default the ranks divide the cores.
    pub threads: Option<NonZeroUsize>,
    /// The most tokens in a prompt and its answer. By default the model's context, or as much of it as fits.
    pub max_model_len: Option<NonZeroUsize>,
    /// The most sequences that run at once. By default 256 on a GPU and 32 on the CPU.
    pub max_num_seqs: Option<NonZeroUsize>,
    /// The most tokens in one step, which longer prompts are cut to. By default 8,192 on a GPU and 512 on the CPU.
    pub max_num_batched_tokens: Option<NonZeroUsize>,
    /// The most of each GPU's memory to take, from 0 to 1.
    pub gpu_memory_utilization: f64,
    /// The most tokens in each replica's KV cache, rounded up to whole pages. By default as many as fit and can be used.
    pub kv_cache_tokens: Option<NonZeroUsize>,
    /// The most requests that may wait in each replica's queue. More are refused, as are images for which the encoder
    /// has no room yet. By default there is no bound, and submitting waits for that room.
    pub max_queued_requests: Option<NonZeroUsize>,
    /// LoRA adapters by the name that requests use: PEFT folders or Hugging Face ids.
    pub lora: BTreeMap<String, String>,
    /// Speculative decoding, which is off by default.
    pub drafting: Option<SpecDecodeDraftingConfig>,
    /// The reuse of earlier requests' work.
    pub context_cache: ContextCacheConfig,
    /// The pruning of image tokens, which is off by default.
    pub visual_pruner: VisualPrunerConfig,
    /// The ranks.
    pub parallel: ParallelExecutionConfig,
}

impl Default for RuntimeConfig {
    fn default() -> Self {
        Self {
            device: None,
            dtype: None,
            threads: None,
            max_model_len: None,
            max_num_seqs: None,
            max_num_batched_tokens: None,
            gpu_memory_utilization: 0.9,
            kv_cache_tokens: None,
            max_queued_requests: None,
            lora: BTreeMap::new(),
            drafting: None,
            context_cache: ContextCacheConfig::default(),
            visual_pruner: VisualPrunerConfig::default(),
            parallel: ParallelExecutionConfig::default(),
        }
    }
}

/// Which ranks there are, and which of them this process runs.
///
/// There are tensor × pipeline × data ranks. With a `job` or `local_ranks`, a size of 0 is [chosen](super::ParallelPlan::resolve).
#[derive(Clone, Debug)]
pub struct ParallelExecutionConfig {
    /// The ranks that each layer is split over.
    pub tensor_parallel_size: usize,
    /// The stages that the layers are divided into.
    pub pipeline_parallel_size: usize,
    /// The copies of the model, each with its own requests.
    pub data_parallel_size: usize,
    /// The processes that run the ranks, this one among them. Without it, all ranks are threads of this process.
    pub job: Option<Joined>,
    /// The ranks that this process runs, each on a thread. If empty, all of them, or in a job its even share in order.
    pub local_ranks: Vec<usize>,
    /// The GPU of each of this process's ranks. If empty, the ranks on a node take its GPUs in turn.
    pub local_rank_devices: Vec<usize>,
    /// The caller's own CUDA stream and NCCL communicators for each of this process's ranks. If empty, they make theirs.
    pub local_rank_resources: Vec<CudaResources>,
    /// How long a rank may keep the others waiting, unless the ranks are the job's processes, which have their own.
    pub comm_timeout: Duration,
    /// The network interface between the nodes, such as `eth0`. By default whichever leads to the others.
    pub interface: Option<String>,
}

impl Default for ParallelExecutionConfig {
    fn default() -> Self {
        Self::threads(1)
    }
}

impl ParallelExecutionConfig {
    /// This many tensor-parallel ranks, all in this process.
    pub fn threads(ranks: usize) -> Self {
        Self {
            tensor_parallel_size: ranks,
            pipeline_parallel_size: 1,
            data_parallel_size: 1,
            job: None,
            local_ranks: Vec::new(),
            local_rank_devices: Vec::new(),
            local_rank_resources: Vec::new(),
            comm_timeout: DEFAULT_TIMEOUT,
            interface: None,
        }
    }

    /// One rank in each process of a job: tensor parallel within a node, and a pipeline across nodes.
    pub fn process(job: Joined) -> Self {
        Self { comm_timeout: job.comm.timeout(), job: Some(job), ..Self::default() }.with_sizes([0; 3])
    }

    /// The same with these tensor, pipeline and data sizes.
    pub fn with_sizes(self, [tensor, pipeline, data]: [usize; 3]) -> Self {
        Self { tensor_parallel_size: tensor, pipeline_parallel_size: pipeline, data_parallel_size: data, ..self }
    }

    pub(super) fn sizes(&self) -> [usize; 3] {
        [self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size]
    }

    /// Runs `load` on each node's first rank and then on the others, so that rank 0 is the one to show a
    /// download's progress and the rest find the files cached. *Collective.*
    pub(super) fn load_once_per_node<T>(
        &self,
        load: impl FnOnce() -> Result<T, RuntimeError>,
    ) -> Result<T, RuntimeError> {
        let Some(Joined { comm, local_rank, .. }) = &self.job else { return load() };
        let _busy = comm.busy();
        if *local_rank > 0 {
            comm.sync(true)?;
        }
        let loaded = load().inspect_err(|error| _ = comm.abort(error))?;
        if *local_rank == 0 {
            comm.sync(true)?;
        }
        Ok(loaded)
    }
}
