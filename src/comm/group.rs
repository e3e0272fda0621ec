//! One rank's state in one group, and how groups are formed and split.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::call::{Call, Op};
use super::error::{CommError, Result};
use super::level::Level;
use super::shm::{Arena, Segment};
use super::tiers::{Placement, Tiers};
use super::wait::{Wait, Waiter};
use super::world::{Lane, WORLD_CONTEXT, World};
use crate::sync::lock;

/// Which way a message goes.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    To,
    From,
}

/// What the clones of a communicator share.
pub(super) struct Group {
    pub rank: usize,
    /// The world rank of each rank.
    pub members: Vec<usize>,
    pub placement: Placement,
    context: u64,
    tiers: Mutex<Tiers>,
    /// For each rank, the level to it and the level from it, made on first use.
    pairs: Vec<[Mutex<Option<Level>>; 2]>,
    segment: Option<Segment>,
    /// Last, so that the rank leaves the world after its connections have closed.
    pub world: Arc<World>,
}

impl Group {
    /// The group of all ranks, whose memory is the first region of each node's arena.
    pub fn of_world(world: World) -> Result<Self> {
        let (members, rank) = ((0..world.nodes.len()).collect(), world.health.rank);
        Self::form(Arc::new(world), members, rank, WORLD_CONTEXT, Arena::FIRST)
    }

    fn form(world: Arc<World>, members: Vec<usize>, rank: usize, context: u64, offset: u64) -> Result<Self> {
        let placement = Placement::new(members.iter().map(|&member| world.nodes[member]));
        let (node, place) = placement.seats[rank];
        let neighbours: Vec<_> = placement.nodes[node].iter().map(|&rank| members[rank]).collect();
        let arena = world.arena.as_ref().filter(|_| neighbours.len() > 1);
        let segment = arena.map(|arena| Segment::attach(arena, offset, neighbours, place)).transpose()?;

        let mut tiers = Tiers { local: segment.as_ref().map(Segment::level), leaders: None, node, turn: 0 };
        if let Some(network) = world.network.as_ref().filter(|_| place == 0 && placement.nodes.len() > 1) {
            let leaders: Vec<_> = placement.nodes.iter().map(|ranks| members[ranks[0]]).collect();
            let wait = Wait::forming(&world.health, context);
            tiers.leaders = Some(Level::new(network.wire(Lane::Collectives, &leaders, node, &wait)?, leaders, node));
        }
        let pairs = members.iter().map(|_| Default::default()).collect();
        Ok(Self { rank, members, placement, context, tiers: Mutex::new(tiers), pairs, segment, world })
    }

    /// The world ranks of the other members.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        self.members.iter().copied().filter(|&member| member != self.world.health.rank)
    }

    /// Runs one collective. Any error in it leaves the ranks out of step, so it fails the world.
    #[inline]
    pub fn collective<R>(&self, call: Call, run: impl FnOnce(&mut Tiers, &mut Wait) -> Result<R>) -> Result<R> {
        let mut tiers = lock(&self.tiers);
        tiers.turn += 1;
        let ([entered, completed], numbered) = (&self.world.health.last_calls, call.numbered(tiers.turn).0);
        entered.store(numbered, Relaxed);
        self.guarded(call, tiers.turn, Waiter::Own, |wait| run(&mut tiers, wait))
            .inspect(|_| completed.store(numbered, Relaxed))
    }

    /// Runs one send or receive on the level to or from `peer`, in which the sender is member 0.
    pub fn with_peer<R>(
        &self,
        (direction, peer): (Direction, usize),
        call: Call,
        waiter: Waiter,
        run: impl FnOnce(&mut Level, &Wait) -> Result<R>,
    ) -> Result<R> {
        self.check_peer(peer)?;
        let mut pair = lock(&self.pairs[peer][direction as usize]);
        self.guarded(call, 0, waiter, |wait| match &mut *pair {
            Some(level) => run(level, wait),
            None => run(pair.insert(self.connect(direction, peer, wait)?), wait),
        })
    }

    fn connect(&self, direction: Direction, peer: usize, wait: &Wait) -> Result<Level> {
        let (ends, me) = match direction {
            Direction::To => ([self.rank, peer], 0),
            Direction::From => ([peer, self.rank], 1),
        };
        let [(from_node, from), (to_node, to)] = ends.map(|rank| self.placement.seats[rank]);
        let ranks = ends.map(|rank| self.members[rank]);
        match (&self.segment, &self.world.network) {
            (Some(segment), _) if from_node == to_node => Ok(segment.pair(from, to)),
            (_, Some(network)) => Ok(Level::new(network.wire(Lane::Messages, &ranks, me, wait)?, ranks.into(), me)),
            _ => unreachable!("two ranks share a node or a network"),
        }
    }

    #[inline]
    fn guarded<R>(&self, call: Call, turn: u64, waiter: Waiter, run: impl FnOnce(&mut Wait) -> Result<R>) -> Result<R> {
        let health = &*self.world.health;
        health.check()?;
        waiter.note_progress(health);
        run(&mut Wait { health, context: self.context, turn, call: call.numbered(turn), pace: self.world.pace, waiter })
            .map_err(|e| health.fail(e))
    }

    #[inline]
    pub fn check_rank(&self, rank: usize) -> Result<()> {
        let n_ranks = self.members.len();
        if rank < n_ranks {
            return Ok(());
        }
        Err(CommError::Invalid(format!("there is no rank {rank} in a group of {n_ranks}")))
    }

    pub fn check_peer(&self, peer: usize) -> Result<()> {
        if peer == self.rank {
            return Err(CommError::Invalid(format!("rank {peer} can't send to or receive from itself")));
        }
        self.check_rank(peer)
    }

    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        self.collective(Call::new(Op::Split, 0, 0), |tiers, wait| {
            let mut gather = |mine: [u64; 3]| {
                let mut all = vec![[0; 3]; self.members.len()];
                let (mine, bytes) = (bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all));
                tiers.all_gather(&self.placement, mine, bytes, wait).map(|()| all)
            };
            let wishes = gather([color.is_some().into(), color.unwrap_or(0) as u64, key as u64])?;
            let mut ranks: Vec<_> = (0..wishes.len()).filter(|&r| wishes[r][..2] == wishes[self.rank][..2]).collect();
            ranks.sort_by_key(|&rank| wishes[rank][2]);

            // The new group's first rank names it, and its first rank on each node finds it memory.
            let node_of = |rank: usize| self.placement.seats[rank].0;
            let neighbours: Vec<_> = ranks.iter().copied().filter(|&r| node_of(r) == node_of(self.rank)).collect();
            let allocates = color.is_some() && neighbours.len() > 1 && neighbours[0] == self.rank;
            let arena = self.world.arena.as_ref().filter(|_| allocates);
            let offset = arena.map_or(Ok(0), |arena| Segment::allocate(arena, neighbours.len()))?;
            let context = if ranks[0] == self.rank { self.world.new_context() } else { 0 };
            let offers = gather([context, offset, 0])?;

            let Some(rank) = color.and(ranks.iter().position(|&rank| rank == self.rank)) else { return Ok(None) };
            let members = ranks.iter().map(|&rank| self.members[rank]).collect();
            Self::form(self.world.clone(), members, rank, offers[ranks[0]][0], offers[neighbours[0]][1]).map(Some)
        })
    }
}
