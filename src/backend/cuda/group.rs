//! How a rank reaches the other ranks' GPUs.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, LazyLock};

use rankwise_kernels::cuda::{Device, Stream};
use serde::{Deserialize, Serialize};

use super::collectives::StageLink;
use super::nccl::{Communicator, Duty, Nccl};
use super::peers::Peers;
use super::{CudaResources, DeviceCollectives, HostStaged, has_nccl};
use crate::DType;
use crate::backend::{BackendError, Groups, Result};
use crate::comm::HostComm;

const ROUTE_VARIABLE: &str = "RANKWISE_DEVICE_COLLECTIVES";

/// A way between the GPUs of a tensor group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    /// As [`Peer`](Self::Peer) if every rank has a GPU of its own, and otherwise as where that cannot run.
    Auto,
    /// NCCL.
    Nccl,
    /// Our own kernels over peer memory, with NCCL for long messages. Where they cannot run, NCCL, or the host if
    /// ranks share a GPU.
    Peer,
    /// Copies through the host.
    Host,
}

impl Route {
    /// What `RANKWISE_DEVICE_COLLECTIVES` asks for.
    pub fn from_environment() -> Result<Self> {
        let Some(name) = std::env::var_os(ROUTE_VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(Self::Auto);
        };
        let route = [Self::Auto, Self::Nccl, Self::Peer, Self::Host].into_iter().find(|it| name == *it.to_string());
        route.ok_or_else(|| refusal(format!("{ROUTE_VARIABLE} is {name:?}; use auto, nccl, peer or host")))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What a group exchanges.
#[derive(Clone, Copy, Debug)]
pub struct Messages {
    /// The f32 values in a row.
    pub hidden: usize,
    /// The type of normed rows.
    pub dtype: DType,
    /// The rows in the longest message.
    pub most_rows: usize,
}

/// Where a rank runs, and what it asks for.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Place {
    pub rank: usize,
    /// Process ids repeat between containers, so this is random.
    pub process: u128,
    pub gpu: [u8; 16],
    /// NCCL tells GPUs apart by host, so processes that each set their own `NCCL_HOSTID` may share one.
    nccl_host: Option<String>,
    route: Route,
}

impl Place {
    /// The place of each rank of `comm`. *Collective.*
    fn of_all(comm: &HostComm, device: &Device, route: Route) -> Result<Vec<Self>> {
        static PROCESS: LazyLock<u128> = LazyLock::new(rand::random);
        let nccl_host = std::env::var("NCCL_HOSTID").ok();
        let mine = Self { rank: comm.world_rank(), process: *PROCESS, gpu: device.uuid()?, nccl_host, route };
        let places = comm.all_gather(&mine)?;
        match places.iter().find(|place| place.route != places[0].route) {
            None => Ok(places),
            Some(other) => Err(refusal(format!(
                "{ROUTE_VARIABLE} is {} on rank {}, but {} on rank {}; give all ranks the same",
                places[0].route, places[0].rank, other.route, other.rank
            ))),
        }
    }

    /// Whether NCCL is to join these ranks.
    fn take_nccl(places: &[Self]) -> Result<bool> {
        let are_apart = HashSet::<_>::from_iter(places.iter().map(|it| (it.gpu, &it.nccl_host))).len() == places.len();
        match places[0].route {
            Route::Nccl if !are_apart => Err(refusal(format!(
                "NCCL cannot join ranks that share a GPU; unset {ROUTE_VARIABLE}, or give each process its own NCCL_HOSTID"
            ))),
            route => Ok(are_apart && route != Route::Host),
        }
    }
}

/// A tensor group's collectives, and what carries them.
pub struct Connection {
    /// The collectives.
    pub collectives: Box<dyn DeviceCollectives + Send>,
    /// The route taken, which is never [`Route::Auto`].
    pub route: Route,
    /// The same in words, with NCCL's transport.
    pub description: String,
}

impl Connection {
    /// Joins the ranks of `comm` by `route`, each on its stream's GPU, as a model's tensor group would. *Collective.*
    pub fn new(comm: &HostComm, stream: &Stream, messages: Messages, route: Route) -> Result<Self> {
        Self::in_job(comm, &Place::of_all(comm, stream.device(), route)?, stream, messages, None)
    }

    fn in_job(
        comm: &HostComm,
        job: &[Place],
        stream: &Stream,
        messages: Messages,
        callers: Option<&Arc<Communicator>>,
    ) -> Result<Self> {
        let on_host = || Self {
            collectives: Box::new(HostStaged(comm.clone())),
            route: Route::Host,
            description: "the host".into(),
        };
        if comm.n_ranks() == 1 {
            return Ok(on_host());
        }
        let route = job[0].route;
        let places = Place::of_all(comm, stream.device(), route)?;
        let takes_nccl = Place::take_nccl(&places)?;
        let nccl = || Nccl::join(comm, stream, Duty::Collectives, messages.most_rows * messages.hidden, callers);

        let have_own_gpus = HashSet::<_>::from_iter(job.iter().map(|it| it.gpu)).len() == job.len();
        if route == Route::Peer || (route == Route::Auto && have_own_gpus) {
            match Peers::join(comm, stream, messages, &places, job)? {
                Ok(mut peers) => {
                    if takes_nccl && !comm.all_gather(&has_nccl())?.contains(&false) {
                        peers.leave_long_messages_to(nccl()?);
                    }
                    return Ok(Self {
                        description: peers.describe(),
                        collectives: Box::new(peers),
                        route: Route::Peer,
                    });
                }
                Err(why) if route == Route::Peer && comm.rank() == 0 => {
                    tracing::warn!("peer memory is not used: {why}")
                }
                Err(why) => tracing::info!("peer memory is not used: {why}"),
            }
        }
        if !takes_nccl {
            return Ok(on_host());
        }
        let nccl = nccl()?;
        Ok(Self { description: nccl.describe(), collectives: Box::new(nccl), route: Route::Nccl })
    }
}

/// Joins a rank to its tensor group and its pipeline. *Collective over the job.*
pub(super) fn connect(
    Groups { tensor, pipeline, all }: &Groups,
    stream: &Stream,
    messages: Messages,
    resources: &CudaResources,
) -> Result<(Box<dyn DeviceCollectives + Send>, Box<dyn StageLink + Send>)> {
    let say = |comm: &HostComm, who: &str, way: &str| match (comm.n_ranks(), all.rank()) {
        (1, _) => {}
        (n, 0) => tracing::info!(target: "rankwise::startup", "{n} {who} exchange through {way}"),
        (n, _) => tracing::info!("{n} {who} exchange through {way}"),
    };
    let job = Place::of_all(all, stream.device(), Route::from_environment()?)?;
    let connection = Connection::in_job(tensor, &job, stream, messages, resources.tensor.as_ref().map(|it| &it.0))?;
    say(tensor, "tensor ranks", &connection.description);

    // The whole job decides, so that either all stages use graphs or none does, as NCCL requires.
    if pipeline.n_ranks() == 1 || !Place::take_nccl(&job)? {
        say(pipeline, "stages", "the host");
        return Ok((connection.collectives, Box::new(HostStaged(pipeline.clone()))));
    }
    let (most_values, callers) = (messages.most_rows * messages.hidden, resources.pipeline.as_ref().map(|it| &it.0));
    let stages = Nccl::join(pipeline, stream, Duty::HandOff, most_values, callers)?;
    say(pipeline, "stages", &stages.describe());
    Ok((connection.collectives, Box::new(stages)))
}

fn refusal(message: String) -> BackendError {
    BackendError::Unsupported(message)
}
