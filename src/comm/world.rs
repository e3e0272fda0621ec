//! What all of a rank's groups share: its health, its node's memory and its way to other nodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::error::Result;
use super::health::Health;
use super::shm::{Arena, Segment};
use super::value::{self, Cloakroom, Value};
use super::wait::{Pace, Wait};
use super::wire::Wire;

/// The context of the group of all ranks.
pub(super) const WORLD_CONTEXT: u64 = 0;

/// What a connection between two ranks of a group is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(super) enum Lane {
    Collectives,
    /// From the first of two members to the second.
    Messages,
}

/// A transport between nodes.
pub(super) trait Network: Send + Sync {
    /// Connects member `me` of the world ranks `ranks` to the others, for the group of `wait`.
    fn wire(&self, lane: Lane, ranks: &[usize], me: usize, wait: &Wait) -> Result<Box<dyn Wire>>;

    /// Called when this rank has failed the world by panicking.
    fn panicked(&self) {}
}

/// One rank's place in the world.
pub(super) struct World {
    pub health: Arc<Health>,
    /// The node of each world rank. Ranks of one node share memory.
    pub nodes: Arc<[usize]>,
    /// The machine of each world rank, whatever the transport.
    pub machines: Arc<[usize]>,
    pub pace: Pace,
    /// Present if the node has other ranks.
    pub arena: Option<Arc<Arena>>,
    /// Present if there are other nodes.
    pub network: Option<Box<dyn Network>>,
    /// Present if the ranks are threads.
    pub cloakroom: Option<Arc<Cloakroom>>,
    /// The number of groups that this rank has named.
    pub named: AtomicU64,
}

impl World {
    /// The worlds of `n_ranks` threads.
    pub fn of_threads(n_ranks: usize, timeout: Duration) -> Result<Vec<Self>> {
        let (mut arena, mut pace) = (None, Pace::Spin);
        if n_ranks > 1 {
            Segment::allocate(arena.insert(Arc::new(Arena::create()?)), n_ranks)?;
            if std::thread::available_parallelism().is_ok_and(|cores| cores.get() < n_ranks) {
                pace = Pace::Yield;
            }
        }
        let (nodes, cloakroom): (Arc<[usize]>, _) = (vec![0; n_ranks].into(), Some(Arc::default()));
        let world = |health: Arc<Health>| Self {
            machines: nodes.clone(),
            health,
            nodes: nodes.clone(),
            pace,
            arena: arena.clone(),
            network: None,
            cloakroom: cloakroom.clone(),
            named: AtomicU64::new(0),
        };
        Ok(Health::of_threads(n_ranks, timeout).into_iter().map(world).collect())
    }

    /// A context that no other group of this world has.
    pub fn new_context(&self) -> u64 {
        1 + self.named.fetch_add(1, Ordering::Relaxed) * self.nodes.len() as u64 + self.health.rank as u64
    }

    /// The bytes that carry a value to this many other ranks.
    pub fn pack<T: Value>(&self, value: &T, receivers: usize) -> Result<Vec<u8>> {
        self.cloakroom.as_ref().map_or_else(|| value::encode(value), |room| room.deposit(value, receivers))
    }

    pub fn unpack<T: Value>(&self, bytes: &[u8]) -> Result<T> {
        self.cloakroom.as_ref().map_or_else(|| value::decode(bytes), |room| room.collect(bytes))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.health.leave();
    }
}
