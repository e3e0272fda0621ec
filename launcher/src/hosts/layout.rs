//! Which ranks go to which host.

use std::ops::Range;

use serde::Serialize;

use super::{Host, Hosts, HostsError};

/// The most ranks that one node runs.
pub const MAX_LOCAL_RANKS: usize = 4096;

/// The most ranks in a job.
pub const MAX_RANKS: usize = 1 << 20;

/// The ranks that a user asks for.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// How many in all. `None` fills every slot.
    pub n_ranks: Option<usize>,
    /// How many on each host, in the list's order, in place of its slots.
    pub per_node: Option<Vec<usize>>,
    /// Whether a host may get more ranks than it has slots.
    pub oversubscribe: bool,
}

/// The hosts that have ranks, each with a run of consecutive ones. It is never empty.
#[derive(Clone, Debug)]
pub struct Layout(pub(crate) Vec<(Host, Range<usize>)>);

/// Where one rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Placement {
    /// Its number in the job.
    pub rank: usize,
    /// The name of its node.
    pub host: String,
    /// Its number on that node.
    pub local_rank: usize,
}

impl Layout {
    /// The number of ranks.
    pub fn n_ranks(&self) -> usize {
        self.0.last().map_or(0, |(_, ranks)| ranks.end)
    }

    /// Where each rank runs, in rank order.
    pub fn placement(&self) -> impl Iterator<Item = Placement> {
        self.0.iter().flat_map(|(host, ranks)| {
            ranks.clone().map(|rank| Placement { rank, host: host.name.clone(), local_rank: rank - ranks.start })
        })
    }

    /// The number of each rank's node, in rank order.
    pub fn nodes(&self) -> Vec<usize> {
        (0..self.n_ranks()).map(|rank| self.node_of(rank)).collect()
    }

    /// The number of the node that runs `rank`.
    pub(crate) fn node_of(&self, rank: usize) -> usize {
        self.0.partition_point(|(_, ranks)| ranks.end <= rank)
    }
}

impl Hosts {
    /// Fills the hosts in order. Hosts that are all listed once, with no count, share the ranks evenly.
    pub fn lay_out(&self, demand: &Demand) -> Result<Layout, HostsError> {
        let counts = self.counts(demand).map_err(HostsError::Counts)?;
        let (mut nodes, mut first) = (Vec::new(), 0);
        for (host, count) in self.list.iter().zip(counts).filter(|&(_, count)| count > 0) {
            if count > MAX_LOCAL_RANKS {
                let name = &host.name;
                return Err(HostsError::Counts(format!(
                    "{name} would run {count} ranks, and a node runs at most {MAX_LOCAL_RANKS}"
                )));
            }
            nodes.push((host.clone(), first..first + count));
            first += count;
        }
        Ok(Layout(nodes))
    }

    fn counts(&self, demand: &Demand) -> Result<Vec<usize>, String> {
        let is_counted = self.list.iter().any(|host| host.slots.is_some());
        let is_strict = is_counted && self.is_binding && !demand.oversubscribe;
        let slots: Vec<_> = self.list.iter().map(|host| host.slots.unwrap_or(1)).collect();
        let room = match &demand.per_node {
            // A host with no slots is one to keep off.
            Some(wanted) => wanted.iter().zip(&slots).map(|(&wanted, &slots)| wanted * slots.min(1)).collect(),
            None => slots,
        };
        let total: usize = room.iter().sum();
        let n_ranks = demand.n_ranks.unwrap_or(total);
        if total == 0 || !(1..=MAX_RANKS).contains(&n_ranks) {
            return Err(format!("cannot start {n_ranks} ranks in {total} slots: a job has from 1 to {MAX_RANKS}"));
        }

        let mut left = n_ranks;
        let mut take = |most: usize| {
            let taken = most.min(left);
            left -= taken;
            taken
        };
        let mut counts: Vec<_> = room.iter().map(|&room| take(room)).collect();
        if left > 0 && demand.per_node.is_some() {
            return Err(format!("-n is {n_ranks}, but --per-node gives the hosts {total} ranks in all"));
        }
        if left > 0 && is_strict {
            return Err(format!("-n is {n_ranks}, but the hosts have {total} slots: add hosts, or --oversubscribe"));
        }
        for (host, &count) in self.list.iter().zip(&counts) {
            let name = &host.name;
            if let Some(slots) = host.slots.filter(|&slots| is_strict && count > slots) {
                return Err(format!("{name} would run {count} ranks, but has {slots} slots: add --oversubscribe"));
            }
            if let Some(most) = host.max_slots.filter(|&most| count > most) {
                return Err(format!("{name} would run {count} ranks, but its max_slots is {most}"));
            }
        }

        // The rest go round the hosts, one at a time.
        let mut open: Vec<_> = (0..counts.len()).filter(|&index| room[index] > 0).collect();
        while left > 0 {
            open.retain(|&index| self.list[index].max_slots.is_none_or(|most| counts[index] < most));
            if open.is_empty() {
                return Err(format!("-n is {n_ranks}, but the hosts' max_slots allow {}", n_ranks - left));
            }
            open.truncate(left);
            open.iter().for_each(|&index| counts[index] += 1);
            left -= open.len();
        }
        Ok(counts)
    }
}
