//! The collectives of a group: within each node, then between the nodes' leaders, then back within each node.

use super::error::{CommError, Result};
use super::level::{Level, Sink};
use super::reduce::Fold;
use super::wait::Wait;

/// How a group's ranks lie on nodes.
pub(crate) struct Placement {
    /// The ranks of each node, ascending, with the nodes in order of their first rank, which is their leader.
    pub nodes: Vec<Vec<usize>>,
    /// Each rank's node, and its place there.
    pub seats: Vec<(usize, usize)>,
}

impl Placement {
    /// `node_of` gives any label for the node of each rank.
    pub fn new<L: Eq + std::hash::Hash>(node_of: impl IntoIterator<Item = L>) -> Self {
        let (mut nodes, mut numbers) = (Vec::<Vec<usize>>::new(), std::collections::HashMap::new());
        let seat = |(rank, label)| {
            let node = *numbers.entry(label).or_insert(nodes.len());
            nodes.resize_with(nodes.len().max(node + 1), Vec::new);
            nodes[node].push(rank);
            (node, nodes[node].len() - 1)
        };
        let seats = node_of.into_iter().enumerate().map(seat).collect();
        Self { nodes, seats }
    }
}

/// One rank's levels.
pub(super) struct Tiers {
    /// Present if the rank's node has other members.
    pub local: Option<Level>,
    /// Present if the rank leads its node and there are other nodes.
    pub leaders: Option<Level>,
    pub node: usize,
    /// The number of collectives so far.
    pub turn: u64,
}

impl Tiers {
    /// Hands the leader's result to the rest of its node, if the group has several nodes.
    #[inline]
    fn share(&mut self, placement: &Placement, result: &mut Sink, wait: &Wait) -> Result<()> {
        match &mut self.local {
            Some(local) if placement.nodes.len() > 1 => local.broadcast(0, result, wait),
            _ => Ok(()),
        }
    }

    fn levels(&mut self) -> impl Iterator<Item = &mut Level> {
        self.local.iter_mut().chain(&mut self.leaders)
    }

    pub fn sync(&mut self, placement: &Placement, wait: &Wait) -> Result<()> {
        self.levels().try_for_each(|level| level.sync(wait))?;
        self.share(placement, &mut Sink::Exact(&mut []), wait)
    }

    pub fn all_reduce(&mut self, placement: &Placement, data: &mut [u8], fold: Fold, wait: &Wait) -> Result<()> {
        self.levels().try_for_each(|level| level.all_reduce(data, fold, wait))?;
        self.share(placement, &mut Sink::Exact(data), wait)
    }

    pub fn broadcast(&mut self, placement: &Placement, root: usize, data: &mut Sink, wait: &Wait) -> Result<()> {
        let (node, place) = placement.seats[root];
        if let Some(local) = self.local.as_mut().filter(|_| node == self.node) {
            local.broadcast(place, data, wait)?;
        }
        if let Some(leaders) = &mut self.leaders {
            leaders.broadcast(node, data, wait)?;
        }
        if node == self.node { Ok(()) } else { self.share(placement, data, wait) }
    }

    /// Gathers messages of one length into `all`, in rank order.
    pub fn all_gather(&mut self, placement: &Placement, mine: &[u8], all: &mut [u8], wait: &Wait) -> Result<()> {
        let is_flat = placement.nodes.len() == 1 || placement.nodes.len() == placement.seats.len();
        if let Some(level) = self.levels().next().filter(|_| is_flat) {
            return level.all_gather(mine, all, wait);
        }
        for (rank, theirs) in self.all_gather_ragged(placement, mine.to_vec(), wait)?.iter().enumerate() {
            if theirs.len() != mine.len() {
                let (call, ours, theirs) = (wait.call, mine.len(), theirs.len());
                return Err(CommError::Mismatch(format!("in {call}, one rank has {ours} bytes but another {theirs}")));
            }
            all[rank * mine.len()..][..mine.len()].copy_from_slice(theirs);
        }
        Ok(())
    }

    /// Gathers messages of any lengths, in rank order.
    pub fn all_gather_ragged(&mut self, placement: &Placement, mine: Vec<u8>, wait: &Wait) -> Result<Vec<Vec<u8>>> {
        let of_node = match &mut self.local {
            Some(local) => local.all_gather_ragged(mine, wait)?,
            None => vec![mine],
        };
        if placement.nodes.len() == 1 {
            return Ok(of_node);
        }
        let mut bundles = match &mut self.leaders {
            Some(leaders) => leaders.all_gather_ragged(bundle(&of_node), wait)?,
            None => vec![Vec::new(); placement.nodes.len()],
        };
        let mut all = vec![Vec::new(); placement.seats.len()];
        for (bundle, ranks) in bundles.iter_mut().zip(&placement.nodes) {
            self.share(placement, &mut Sink::Growing(bundle), wait)?;
            let mut rest = &bundle[..];
            for &rank in ranks {
                let message = unbundle(&mut rest).ok_or_else(|| CommError::Codec("a message was cut short".into()))?;
                all[rank] = message.to_vec();
            }
        }
        Ok(all)
    }
}

/// Joins messages, each after its length.
fn bundle(messages: &[Vec<u8>]) -> Vec<u8> {
    let mut bundle = Vec::with_capacity(messages.iter().map(|message| 8 + message.len()).sum());
    for message in messages {
        bundle.extend_from_slice(&(message.len() as u64).to_le_bytes());
        bundle.extend_from_slice(message);
    }
    bundle
}

fn unbundle<'a>(bundle: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = bundle.split_off(..8)?.try_into().ok()?;
    bundle.split_off(..u64::from_le_bytes(len) as usize)
}
