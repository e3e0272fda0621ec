//! How a job's processes come to one plan: who runs which ranks, and whether all have the same files and options.

use serde::{Deserialize, Serialize};

use super::assets::Assets;
use crate::backend::Groups;
use crate::comm::{CommError, HostComm, JoinOptions};
use crate::runtime::plan::{RankPlan, Setup};
use crate::runtime::{ParallelExecutionConfig, ParallelPlan, RuntimeError};

/// Each is a thread, and shared memory grows with the square of their number.
const MOST_LOCAL_RANKS: usize = 1024;

/// What a process tells the others of itself.
#[derive(Clone, Serialize, Deserialize)]
struct Card {
    ranks: Vec<usize>,
    /// What must be the same everywhere, by name.
    facts: Vec<(String, String)>,
}

/// Agrees on the plan with the job's other processes, and returns it with the communicators of this process's ranks.
/// *Collective.*
pub(super) fn muster(
    parallel: &ParallelExecutionConfig,
    setup: &Setup,
    assets: &Assets,
) -> Result<(ParallelPlan, Vec<HostComm>), RuntimeError> {
    let alone = HostComm::threads(1).remove(0);
    let processes = parallel.job.as_ref().map_or(&alone, |job| &job.comm);
    let ranks = local_ranks(parallel, processes)?;
    let facts = if processes.n_ranks() > 1 { facts(parallel, setup, assets)? } else { Vec::new() };
    let cards = processes.all_gather(&Card { ranks: ranks.clone(), facts })?;
    let owners = owners(&cards)?;
    check_facts(&cards)?;

    let machines = processes.machines();
    let nodes: Vec<_> = owners.iter().map(|&process| machines[process]).collect();
    let plan = ParallelPlan::resolve(parallel.sizes(), &nodes, Some(assets.model.config()))?;
    let comms = if parallel.job.is_some() && owners.iter().copied().eq(0..cards.len()) {
        vec![processes.clone()]
    } else if cards.len() == 1 {
        let comms = HostComm::try_threads(ranks.len(), parallel.comm_timeout)?;
        ranks.iter().map(|&rank| comms[rank].clone()).collect()
    } else {
        form_world(parallel, processes, owners[0], &nodes, &ranks)?
    };
    Ok((plan, comms))
}

fn local_ranks(parallel: &ParallelExecutionConfig, processes: &HostComm) -> Result<Vec<usize>, RuntimeError> {
    let refuse = |message| Err(RuntimeError::Config(message));
    let (n_processes, named) = (processes.n_ranks(), &parallel.local_ranks);
    let count = match parallel.sizes().into_iter().fold(1, usize::saturating_mul) {
        _ if !named.is_empty() => named.len(),
        0 => usize::from(parallel.job.is_some()),
        // If they do not divide, resolving the plan says so.
        n_ranks => (n_ranks / n_processes).max(1),
    };
    if count > MOST_LOCAL_RANKS {
        return refuse(format!("one process cannot run {count} ranks; use at most {MOST_LOCAL_RANKS}"));
    }
    let lists =
        [(parallel.local_rank_devices.len(), "devices"), (parallel.local_rank_resources.len(), "sets of resources")];
    if let Some((len, what)) = lists.into_iter().find(|(len, _)| ![0, count].contains(len)) {
        return refuse(format!("{len} {what} are named for this process's {count} ranks"));
    }
    Ok(if named.is_empty() { (processes.rank() * count..).take(count).collect() } else { named.clone() })
}

/// The process of each rank.
fn owners(cards: &[Card]) -> Result<Vec<usize>, RuntimeError> {
    let claims =
        cards.iter().enumerate().flat_map(|(process, card)| card.ranks.iter().map(move |&rank| (rank, process)));
    let mut claims: Vec<_> = claims.collect();
    claims.sort_unstable();
    let Some((expected, &(rank, _))) = claims.iter().enumerate().find(|(expected, (rank, _))| rank != expected) else {
        return Ok(claims.into_iter().map(|(_, process)| process).collect());
    };
    let problem = if rank < expected { format!("rank {rank} twice") } else { format!("no rank {expected}") };
    Err(RuntimeError::Config(format!("the processes' local_ranks name {problem}; they must name each rank once")))
}

fn facts(
    parallel: &ParallelExecutionConfig,
    setup: &Setup,
    assets: &Assets,
) -> Result<Vec<(String, String)>, RuntimeError> {
    let _reading = parallel.job.as_ref().map(|job| job.comm.busy());
    let options = [
        ("device", format!("{:?}", setup.device())),
        ("type", setup.dtype.to_string()),
        ("parallel sizes", format!("{:?}", parallel.sizes())),
        ("limits", format!("{:?}{}", setup.limits, if setup.flexible_len { " at most" } else { "" })),
        ("context cache size", setup.cached_tokens.map_or("auto".into(), |tokens| tokens.to_string())),
    ];
    Ok(assets.identities()?.into_iter().chain(options).map(|(name, value)| (name.into(), value)).collect())
}

fn check_facts(cards: &[Card]) -> Result<(), RuntimeError> {
    let first = &cards[0];
    for card in cards {
        if let Some(((name, ours), (_, theirs))) =
            first.facts.iter().zip(&card.facts).find(|(ours, theirs)| ours != theirs)
        {
            let (rank, other) = (first.ranks[0], card.ranks[0]);
            return Err(RuntimeError::Config(format!(
                "the ranks differ in their {name}: rank {rank} has {ours}, but rank {other} has {theirs}; \
                 give all the same files and options"
            )));
        }
    }
    Ok(())
}

/// Joins this process's `ranks` to a new world of all ranks, whose id comes from the process `first`.
fn form_world(
    parallel: &ParallelExecutionConfig,
    processes: &HostComm,
    first: usize,
    nodes: &[usize],
    ranks: &[usize],
) -> Result<Vec<HostComm>, RuntimeError> {
    let (timeout, interface) = (parallel.comm_timeout, parallel.interface.clone());
    let options = JoinOptions { timeout, interface, ..JoinOptions::default() };
    let mut id = options.group_id(nodes.iter().all(|&node| node == nodes[0]))?;
    id.share(processes, first)?;
    // Each call returns only when all ranks have made theirs.
    std::thread::scope(|scope| {
        let id = &id;
        let join = |&rank| (rank, scope.spawn(move || id.create_communicator(nodes.len(), rank, nodes[rank])));
        let threads: Vec<_> = ranks.iter().map(join).collect();
        threads.into_iter().map(|(rank, thread)| Ok(thread.join().map_err(|_| RuntimeError::Thread(rank))??)).collect()
    })
}

/// Splits all ranks into tensor groups and pipelines. *Collective.*
pub(super) fn groups(all: &HostComm, RankPlan { plan, seat, .. }: &RankPlan) -> Result<Groups, CommError> {
    let [tensor, stages, _] = plan.sizes();
    let split = |color, key| Ok::<_, CommError>(all.split(Some(color), key)?.expect("every rank has a colour"));
    let is_one_group = plan.tensor_group(0, 0).iter().copied().eq(0..plan.n_ranks());
    if is_one_group {
        return Ok(Groups::tensor_only(all.clone()));
    }
    Ok(Groups {
        tensor: split(seat.replica * stages + seat.stage, seat.shard)?,
        // A stage hands on its rows and goes to its next step, however busy the next stage is.
        pipeline: split(seat.replica * tensor + seat.shard, seat.stage)?.buffered(),
        all: all.clone(),
    })
}
