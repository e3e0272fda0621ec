//! Owns this process's ranks: a thread for each, from loading to shutdown.

mod assets;
mod driver;
mod muster;
mod threads;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

pub(super) use self::assets::Assets;
use self::threads::RankThreads;
use super::desk::Desk;
use super::front::Front;
use super::plan::{ParallelPlan, Placement, RankPlan, Setup};
use super::rank::LlmRankRuntime;
use super::{DeviceKind, ModelArtifacts, RuntimeConfig, RuntimeError, activity};
use crate::backend::cpu::CpuBackend;
use crate::backend::cuda::{CudaBackend, CudaResources};
use crate::backend::{self, Backend, Groups, Limits};
use crate::comm::HostComm;
use crate::model::Adapters;

/// How often a caller that waits for the ranks looks whether they have stopped.
const FAILURE_CHECK: Duration = Duration::from_millis(250);

/// The running ranks of this process.
pub(super) struct RuntimeCoordinator {
    threads: RankThreads,
    plan: Arc<ParallelPlan>,
    adapters: Adapters,
    device: DeviceKind,
    limits: Limits,
}

/// Ranks that are still loading.
pub(super) struct Starting {
    /// Its limits are still those asked for.
    coordinator: RuntimeCoordinator,
    loaded: Receiver<Limits>,
}

impl RuntimeCoordinator {
    /// Resolves the plan with the job's other processes, and starts loading this process's ranks.
    pub fn start(artifacts: &Arc<ModelArtifacts>, config: RuntimeConfig) -> Result<Starting, RuntimeError> {
        Self::start_ranks(artifacts, &config)
            .inspect_err(|error| config.parallel.job.iter().for_each(|job| _ = job.comm.abort(error)))
    }

    fn start_ranks(artifacts: &Arc<ModelArtifacts>, config: &RuntimeConfig) -> Result<Starting, RuntimeError> {
        let setup = Setup::resolve(artifacts.config(), config)?;
        let assets = Arc::new(Assets::open(artifacts, config, setup.dtype)?);
        let (plan, comms) = muster::muster(&config.parallel, &setup, &assets)?;
        let (plan, [.., replicas]) = (Arc::new(plan.clone()), plan.sizes());
        if plan.n_ranks() > 1 && comms.iter().any(|comm| comm.rank() == 0) {
            tracing::info!(target: "rankwise::startup", "{plan}");
        }
        activity::watch(&comms[0]);

        let (report, loaded) = mpsc::channel();
        let mut threads = RankThreads::new(Front::new(config, replicas), comms[0].clone(), &config.parallel);
        for (index, comm) in comms.iter().enumerate() {
            let (rank, ordinal) = (comm.rank(), config.parallel.local_rank_devices.get(index).copied());
            let front = threads.front.clone();
            let desks = (0..replicas).filter(|_| rank == 0).map(|replica| Desk::new(front.clone(), replica));
            let started = setup.for_rank(artifacts.config(), &plan, rank, ordinal).and_then(|plan| {
                let (comm, assets, loaded) = (comm.clone(), assets.clone(), report.clone());
                let resources = config.parallel.local_rank_resources.get(index).cloned().unwrap_or_default();
                let task = RankTask { comm, plan, resources, assets, loaded, desks: desks.collect() };
                threads.start(rank, move || task.run())
            });
            // The ranks that have started wait for this one.
            started.inspect_err(|error| _ = comm.abort(error))?;
        }
        let (adapters, device, limits) = (assets.adapters.clone(), setup.device(), setup.limits);
        Ok(Starting { coordinator: Self { threads, plan, adapters, device, limits }, loaded })
    }

    pub fn owns_global_rank(&self, rank: usize) -> bool {
        self.threads.ranks().any(|own| own == rank)
    }

    pub fn plan(&self) -> &ParallelPlan {
        &self.plan
    }

    pub fn adapters(&self) -> &Adapters {
        &self.adapters
    }

    pub fn device(&self) -> DeviceKind {
        self.device
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn has_stopped(&self) -> bool {
        self.threads.have_stopped()
    }

    /// The next message from the ranks, unless they stop first.
    pub fn receive<T>(&self, channel: &Receiver<T>) -> Option<T> {
        loop {
            match channel.recv_timeout(FAILURE_CHECK) {
                Err(RecvTimeoutError::Timeout) if !self.has_stopped() => {}
                received => return received.ok(),
            }
        }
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
        self.coordinator.owns_global_rank(rank)
    }

    /// Waits until every rank of this process has loaded.
    pub fn ready(self) -> Result<RuntimeCoordinator, RuntimeError> {
        let Self { mut coordinator, loaded } = self;
        let last = coordinator.threads.ranks().count() - 1;
        match std::iter::from_fn(|| coordinator.receive(&loaded)).nth(last) {
            Some(limits) => Ok(RuntimeCoordinator { limits, ..coordinator }),
            None => Err(coordinator.join().err().unwrap_or(RuntimeError::Thread(0))),
        }
    }
}

/// The life of one rank's thread.
struct RankTask {
    /// The group of all ranks.
    comm: HostComm,
    plan: RankPlan,
    resources: CudaResources,
    assets: Arc<Assets>,
    loaded: Sender<Limits>,
    /// Rank 0 has one for each replica, and the others none.
    desks: Vec<Desk>,
}

impl RankTask {
    fn run(self) -> Result<(), RuntimeError> {
        let Setup { dtype, limits, .. } = self.plan.setup;
        let (comm, geometry) = (self.comm.clone(), self.plan.shard.geometry(self.assets.model.config(), dtype));
        let ended = match self.plan.placement {
            Placement::Cpu { threads } => self.run_on(|groups| CpuBackend::new(geometry, limits, groups, threads)),
            Placement::Cuda { ordinal, utilization } => {
                let resources = self.resources.clone();
                self.run_on(|groups| {
                    CudaBackend::with_resources(geometry, limits, groups, ordinal, utilization, &resources)
                })
            }
        };
        ended.inspect_err(|error| _ = comm.abort(error))
    }

    fn run_on<B: Backend>(self, open: impl FnOnce(Groups) -> backend::Result<B>) -> Result<(), RuntimeError> {
        let Self { comm, plan, assets, loaded, desks, .. } = self;
        let loading = comm.busy();
        activity::note_placement(plan.placement);
        let groups = muster::groups(&comm, &plan)?;
        let mut rank = LlmRankRuntime::load(open(groups.clone())?, groups, &plan, &assets)?;
        let _ = loaded.send(rank.terms.limits);
        drop((loading, loaded, assets));
        let served = if desks.is_empty() { rank.follow() } else { driver::lead_all(&mut rank, &plan.plan, desks) };
        // Before the rank is dropped, which may wait for its peers.
        served.and_then(|()| rank.leave()).inspect_err(|error| _ = comm.abort(error))
    }
}
