//! Turns a runtime's options into what each rank runs on, and within which limits.

use std::num::NonZeroUsize;
use std::sync::Arc;

use rankwise_kernels::cuda::{Device, Library};

use super::{ParallelPlan, Seat, shard_of};
use crate::DType;
use crate::backend::Limits;
use crate::model::{ModelConfig, Shard};
use crate::runtime::{DeviceKind, RuntimeConfig, RuntimeError};

/// Past these, threads and the buffers of one step would cost far more than they give.
const MOST_THREADS: usize = 1024;
const MOST_SEQS: usize = 4096;
const MOST_STEP_TOKENS: usize = 65536;
/// Drafts and prompt scores need rows of logits even when few sequences run.
const FEWEST_PICKS: usize = 128;

/// Where one rank computes.
#[derive(Clone, Copy, Debug)]
pub(in crate::runtime) enum Placement {
    Cpu { threads: Option<usize> },
    Cuda { ordinal: usize, utilization: f64 },
}

/// Everything that one rank needs to start, but for the model's files.
pub(in crate::runtime) struct RankPlan {
    pub plan: Arc<ParallelPlan>,
    pub seat: Seat,
    pub shard: Shard,
    pub placement: Placement,
    pub setup: Setup,
}

/// What the options come to on this machine, for each of its ranks.
#[derive(Clone, Debug)]
pub(in crate::runtime) struct Setup {
    /// `None` on the CPU.
    gpus: Option<NonZeroUsize>,
    threads: Option<usize>,
    utilization: f64,
    pub dtype: DType,
    pub limits: Limits,
    /// Whether `limits.max_len` may shrink to what the KV cache holds.
    pub flexible_len: bool,
    /// The most tokens in the KV cache, whatever memory would hold.
    pub kv_tokens: usize,
    /// The most tokens to keep for later requests, unless that is left to the device.
    pub cached_tokens: Option<usize>,
}

impl Setup {
    pub fn resolve(model: &ModelConfig, config: &RuntimeConfig) -> Result<Self, RuntimeError> {
        let utilization = config.gpu_memory_utilization;
        ensure(utilization > 0.0 && utilization <= 1.0, || {
            format!("--gpu-memory-utilization must be in (0, 1], not {utilization}")
        })?;
        let threads = config.threads.map(usize::from);
        ensure(threads <= Some(MOST_THREADS), || format!("--threads can be at most {MOST_THREADS}"))?;
        let gpus = count_gpus(config.device)?;
        Ok(Self {
            gpus,
            threads,
            utilization,
            dtype: choose_dtype(config.dtype, model.dtype, gpus.is_some())?,
            limits: choose_limits(model, config, gpus.is_some())?,
            flexible_len: config.max_model_len.is_none(),
            kv_tokens: config.kv_cache_tokens.map_or(usize::MAX, usize::from),
            cached_tokens: if config.context_cache.enabled { config.context_cache.max_tokens } else { Some(0) },
        })
    }

    pub fn device(&self) -> DeviceKind {
        if self.gpus.is_some() { DeviceKind::Cuda } else { DeviceKind::Cpu }
    }

    /// The part of `plan` that falls to `rank`, on the GPU `ordinal` if the caller has chosen one.
    pub fn for_rank(
        &self,
        model: &ModelConfig,
        plan: &Arc<ParallelPlan>,
        rank: usize,
        ordinal: Option<usize>,
    ) -> Result<RankPlan, RuntimeError> {
        let placement = match self.gpus {
            Some(gpus) => {
                let ordinal = ordinal.unwrap_or_else(|| plan.place_on_node(rank) % gpus);
                ensure(ordinal < gpus.get(), || {
                    format!("rank {rank} is to run on GPU {ordinal}, but {gpus} are visible")
                })?;
                Placement::Cuda { ordinal, utilization: self.utilization }
            }
            None => Placement::Cpu { threads: self.threads },
        };
        let seat = plan.seat(rank);
        let shard = shard_of(model, plan.sizes, seat.stage, seat.shard)?;
        Ok(RankPlan { plan: plan.clone(), seat, shard, placement, setup: self.clone() })
    }
}

/// The GPUs to run on, or `None` for the CPU. A GPU that cannot be used is an error, never a quiet run on the CPU.
fn count_gpus(wanted: Option<DeviceKind>) -> Result<Option<NonZeroUsize>, RuntimeError> {
    if wanted == Some(DeviceKind::Cpu) {
        return Ok(None);
    }
    let gpus = NonZeroUsize::new(Device::count()?);
    let lacks_driver = Device::is_installed() && !Library::Driver.is_present();
    if gpus.is_some() || wanted.is_some() || lacks_driver {
        Library::require(&[Library::Driver, Library::Nvrtc, Library::CublasLt])
            .map_err(|missing| RuntimeError::Config(format!("{missing}; or use --device cpu")))?;
        ensure(gpus.is_some(), || {
            "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu".into()
        })?;
    }
    Ok(gpus)
}

fn choose_dtype(wanted: Option<DType>, saved: Option<DType>, on_gpu: bool) -> Result<DType, RuntimeError> {
    ensure(!on_gpu || wanted != Some(DType::F32), || "f32 runs only on the CPU; add --device cpu".into())?;
    Ok(match wanted.or(saved).unwrap_or(DType::F32) {
        DType::F32 if on_gpu => DType::Bf16,
        dtype => dtype,
    })
}

fn choose_limits(model: &ModelConfig, config: &RuntimeConfig, on_gpu: bool) -> Result<Limits, RuntimeError> {
    let (seqs, step_tokens) = if on_gpu { (256, 8192) } else { (32, 512) };
    let choose = |option: &str, wanted: Option<NonZeroUsize>, default: usize, most: usize| {
        let value = wanted.map_or(default, usize::from);
        ensure(value <= most, || format!("{option} is {value}, but can be at most {most}")).map(|()| value)
    };
    let kv_tokens = config.kv_cache_tokens.map_or(usize::MAX, usize::from);
    let max_len = choose("--max-model-len", config.max_model_len, model.context_len.min(kv_tokens), model.context_len)?;
    ensure(max_len <= kv_tokens, || format!("--kv-cache-tokens must be at least --max-model-len, which is {max_len}"))?;
    let max_seqs = choose("--max-num-seqs", config.max_num_seqs, seqs, MOST_SEQS)?;
    let max_step_tokens =
        choose("--max-num-batched-tokens", config.max_num_batched_tokens, step_tokens.max(max_seqs), MOST_STEP_TOKENS)?;
    let [max_seqs, max_picks] = [max_seqs, max_seqs.max(FEWEST_PICKS)].map(|rows| rows.min(max_step_tokens));
    Ok(Limits { max_seqs, max_step_tokens, max_picks, max_len })
}

fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), RuntimeError> {
    if holds { Ok(()) } else { Err(RuntimeError::Config(otherwise())) }
}
