//! Owns this process's ranks: a thread for each, from loading to shutdown.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use super::desk::Desk;
use super::front::Front;
use super::leader::lead;
use super::plan::{ParallelPlan, Placement, RankPlan};
use super::rank::LlmRankRuntime;
use super::{DeviceKind, ModelArtifacts, RuntimeConfig, RuntimeError};
use crate::backend::cpu::CpuBackend;
use crate::backend::cuda::CudaBackend;
use crate::backend::{self, Backend, Groups, Limits};

/// The running ranks of this process.
pub(super) struct RuntimeCoordinator {
    threads: RankThreads,
    device: DeviceKind,
    limits: Limits,
}

/// Ranks that are still loading.
pub(super) struct Starting {
    threads: RankThreads,
    loaded: Receiver<(DeviceKind, Limits)>,
}

struct RankThreads {
    /// The way to the leaders. Closing it stops the ranks.
    front: Arc<Front>,
    by_rank: Vec<(usize, JoinHandle<Result<(), RuntimeError>>)>,
}

impl RuntimeCoordinator {
    /// Resolves the plan, and starts loading this process's ranks.
    pub fn start(artifacts: &Arc<ModelArtifacts>, config: RuntimeConfig) -> Result<Starting, RuntimeError> {
        let front = Front::new(&config, 1);
        let ParallelPlan(plans) = ParallelPlan::resolve(artifacts.config(), config)?;
        let (report, loaded) = mpsc::channel();
        let mut threads = RankThreads { front, by_rank: Vec::new() };
        for plan in plans {
            let rank = plan.comm.rank();
            let task = RankTask {
                plan,
                artifacts: artifacts.clone(),
                loaded: report.clone(),
                desk: (rank == 0).then(|| Desk::new(threads.front.clone(), 0)),
            };
            let thread = std::thread::Builder::new().name(format!("rank-{rank}")).spawn(move || task.run());
            threads.by_rank.push((rank, thread.map_err(|_| RuntimeError::Thread(rank))?));
        }
        Ok(Starting { threads, loaded })
    }

    pub fn owns_global_rank(&self, rank: usize) -> bool {
        self.threads.owns(rank)
    }

    pub fn device(&self) -> DeviceKind {
        self.device
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn has_stopped(&self) -> bool {
        self.threads.by_rank.iter().any(|(_, thread)| thread.is_finished())
    }

    pub fn front(&self) -> &Front {
        &self.threads.front
    }

    /// Stops the ranks, and returns their first failure.
    pub fn join(&mut self) -> Result<(), RuntimeError> {
        self.threads.join()
    }
}

impl Starting {
    pub fn owns_global_rank(&self, rank: usize) -> bool {
        self.threads.owns(rank)
    }

    /// Waits until every rank of this process has loaded.
    pub fn ready(self) -> Result<RuntimeCoordinator, RuntimeError> {
        let Self { mut threads, loaded } = self;
        match loaded.iter().nth(threads.by_rank.len() - 1) {
            Some((device, limits)) => Ok(RuntimeCoordinator { threads, device, limits }),
            None => Err(threads.join().err().unwrap_or(RuntimeError::Thread(0))),
        }
    }
}

impl RankThreads {
    fn owns(&self, rank: usize) -> bool {
        self.by_rank.iter().any(|(own, _)| *own == rank)
    }

    fn join(&mut self) -> Result<(), RuntimeError> {
        self.front.close();
        let ended =
            self.by_rank.drain(..).map(|(rank, thread)| thread.join().unwrap_or(Err(RuntimeError::Thread(rank))));
        ended.filter_map(Result::err).min_by_key(RuntimeError::is_peer_failure).map_or(Ok(()), Err)
    }
}

impl Drop for RankThreads {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

/// The life of one rank's thread.
struct RankTask {
    plan: RankPlan,
    artifacts: Arc<ModelArtifacts>,
    loaded: Sender<(DeviceKind, Limits)>,
    /// Only the leader has one.
    desk: Option<Desk>,
}

impl RankTask {
    fn run(self) -> Result<(), RuntimeError> {
        let RankPlan { comm, shard, placement, dtype, limits, .. } = &self.plan;
        let (comm, limits, geometry) = (comm.clone(), *limits, shard.geometry(self.artifacts.config(), *dtype));
        let ended = match *placement {
            Placement::Cpu { threads } => {
                self.run_on(|| CpuBackend::new(geometry, limits, Groups::tensor_only(comm.clone()), threads))
            }
            Placement::Cuda { ordinal, utilization } => self
                .run_on(|| CudaBackend::new(geometry, limits, Groups::tensor_only(comm.clone()), ordinal, utilization)),
        };
        ended.inspect_err(|error| _ = comm.abort(error))
    }

    fn run_on<B: Backend>(self, open: impl FnOnce() -> backend::Result<B>) -> Result<(), RuntimeError> {
        let Self { plan, artifacts, loaded, desk } = self;
        let loading = plan.comm.busy();
        let settings =
            plan.comm.all_gather(&format!("{:?} in {} with {:?}", plan.placement.device(), plan.dtype, plan.limits))?;
        if let Some(other) = settings.iter().position(|other| *other != settings[0]) {
            let (first, second) = (&settings[0], &settings[other]);
            return Err(RuntimeError::Config(format!(
                "rank 0 runs on {first}, but rank {other} on {second}; give all the same options"
            )));
        }
        let mut rank = LlmRankRuntime::load(open()?, &plan, &artifacts)?;
        let _ = loaded.send((plan.placement.device(), rank.limits));
        drop((loading, loaded, artifacts));
        let served = match desk {
            Some(desk) => lead(&mut rank, desk),
            None => rank.follow(),
        };
        // Before the rank is dropped, which may wait for its peers.
        served.inspect_err(|error| _ = plan.comm.abort(error))
    }
}
