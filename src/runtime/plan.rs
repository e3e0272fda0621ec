//! Turns a runtime's options into a plan: which ranks run here, on what, and within which limits.

use std::num::NonZeroUsize;
use std::path::Path;

use rankwise_kernels::cuda::{Device, Library};

use super::{DeviceKind, RuntimeConfig, RuntimeError};
use crate::DType;
use crate::backend::Limits;
use crate::comm::HostComm;
use crate::model::{ModelConfig, Shard};

/// Exists where the NVIDIA kernel driver offers a GPU, with or without the user-space libraries.
const NVIDIA_DEVICE: &str = "/dev/nvidiactl";
/// Past these, threads and the buffers of one step would cost far more than they give.
const MOST_THREADS: usize = 1024;
const MOST_SEQS: usize = 4096;
const MOST_STEP_TOKENS: usize = 65536;
/// Drafts and prompt scores need rows of logits even when few sequences run.
const FEWEST_PICKS: usize = 128;

/// Where one rank computes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Placement {
    Cpu { threads: Option<usize> },
    Cuda { ordinal: usize, utilization: f64 },
}

impl Placement {
    pub fn device(self) -> DeviceKind {
        match self {
            Self::Cpu { .. } => DeviceKind::Cpu,
            Self::Cuda { .. } => DeviceKind::Cuda,
        }
    }
}

/// Everything that one rank needs to start.
pub(super) struct RankPlan {
    pub comm: HostComm,
    pub shard: Shard,
    pub placement: Placement,
    pub dtype: DType,
    pub limits: Limits,
    /// Whether `limits.max_len` may shrink to what the KV cache holds.
    pub flexible_len: bool,
}

/// The plans of this process's ranks. One device is a plan of one rank.
pub(super) struct ParallelPlan(pub Vec<RankPlan>);

impl ParallelPlan {
    pub fn resolve(model: &ModelConfig, config: RuntimeConfig) -> Result<Self, RuntimeError> {
        let parallel = &config.parallel;
        let ranks = parallel.tensor_parallel_size;
        ensure(ranks > 0, || "a plan needs at least one rank".into())?;
        // Refuses too many ranks before their communicators are made.
        Shard::new(model, 0, ranks)?;
        let (comms, first_on_node) = match &parallel.job {
            Some(job) => (vec![job.comm.clone()], job.local_rank),
            None => (HostComm::try_threads(ranks, parallel.comm_timeout)?, 0),
        };
        let joined = comms[0].n_ranks();
        ensure(joined == ranks, || format!("the job has {joined} ranks, but the tensor-parallel size is {ranks}"))?;
        let devices = &parallel.local_rank_devices;
        ensure(devices.is_empty() || devices.len() == comms.len(), || {
            format!("{} devices are named for this process's {} ranks", devices.len(), comms.len())
        })?;
        let utilization = config.gpu_memory_utilization;
        ensure(utilization > 0.0 && utilization <= 1.0, || {
            format!("--gpu-memory-utilization must be in (0, 1], not {utilization}")
        })?;

        let threads = config.threads.map(usize::from);
        ensure(threads <= Some(MOST_THREADS), || format!("--threads can be at most {MOST_THREADS}"))?;

        let gpus = count_gpus(config.device)?;
        let dtype = choose_dtype(config.dtype, model.dtype, gpus.is_some())?;
        let limits = choose_limits(model, &config, gpus.is_some())?;
        let plans = comms.into_iter().enumerate().map(|(index, comm)| {
            let placement = match gpus {
                Some(gpus) => {
                    let ordinal = devices.get(index).copied().unwrap_or((first_on_node + index) % gpus);
                    Placement::Cuda { ordinal, utilization }
                }
                None => Placement::Cpu { threads },
            };
            let shard = Shard::new(model, comm.rank(), ranks)?;
            Ok(RankPlan { comm, shard, placement, dtype, limits, flexible_len: config.max_model_len.is_none() })
        });
        plans.collect::<Result<_, _>>().map(Self)
    }
}

/// The GPUs to run on, or `None` for the CPU. A GPU that cannot be used is an error, never a quiet run on the CPU.
fn count_gpus(wanted: Option<DeviceKind>) -> Result<Option<NonZeroUsize>, RuntimeError> {
    if wanted == Some(DeviceKind::Cpu) {
        return Ok(None);
    }
    let gpus = NonZeroUsize::new(Device::count()?);
    let lacks_driver = Path::new(NVIDIA_DEVICE).exists() && !Library::Driver.is_present();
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
    let max_len = choose("--max-model-len", config.max_model_len, model.context_len, model.context_len)?;
    let max_seqs = choose("--max-num-seqs", config.max_num_seqs, seqs, MOST_SEQS)?;
    let max_step_tokens =
        choose("--max-num-batched-tokens", config.max_num_batched_tokens, step_tokens.max(max_seqs), MOST_STEP_TOKENS)?;
    let [max_seqs, max_picks] = [max_seqs, max_seqs.max(FEWEST_PICKS)].map(|rows| rows.min(max_step_tokens));
    Ok(Limits { max_seqs, max_step_tokens, max_picks, max_len })
}

fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), RuntimeError> {
    if holds { Ok(()) } else { Err(RuntimeError::Config(otherwise())) }
}
