//! The communicator.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::DEFAULT_TIMEOUT;
use super::call::{Call, Op, type_digest};
use super::device::{DeviceWait, OnDevice};
use super::error::{Cause, CommError, Result};
use super::group::{Direction, Group};
use super::health::{Busy, CallWatch};
use super::level::Sink;
use super::outbox::Outbox;
use super::reduce::{RedOp, Reducible};
use super::value::Value;
use super::wait::{Pace, Waiter};
use super::world::World;

/// The most bytes of an abort's reason that reach the other ranks.
const MAX_REASON: usize = 8 << 10;

/// One rank's handle on a group. Clones are cheap and are the same rank.
///
/// All ranks must call the same collectives in the same order, or they get [`CommError::Mismatch`]. After any error
/// but [`CommError::Invalid`], the world and every group split from it have failed for good, on all ranks.
///
/// Every wait ends in [`CommError::Timeout`] if the awaited rank makes no progress for the group's timeout and is not
/// [busy](Self::busy).
#[derive(Clone)]
pub struct HostComm {
    group: Arc<Group>,
    waiter: Waiter,
    /// Present if sends are [buffered](Self::buffered).
    outbox: Option<Arc<Outbox>>,
}

impl HostComm {
    fn of_group(group: Group) -> Self {
        Self { group: Arc::new(group), waiter: Waiter::Own, outbox: None }
    }

    pub(super) fn of_world(world: World) -> Result<Self> {
        let health = world.health.clone();
        Group::of_world(world).map(Self::of_group).map_err(|error| health.fail(error))
    }

    /// The communicators of `n_ranks` threads of this process, in rank order. One rank makes no system call.
    ///
    /// # Panics
    ///
    /// If the system refuses the memory. [`Self::try_threads`] returns that as an error.
    pub fn threads(n_ranks: usize) -> Vec<Self> {
        Self::try_threads(n_ranks, DEFAULT_TIMEOUT).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Like [`Self::threads`], with a timeout of the caller's choice.
    pub fn try_threads(n_ranks: usize, timeout: Duration) -> Result<Vec<Self>> {
        World::of_threads(n_ranks, timeout)?.into_iter().map(Self::of_world).collect()
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks in the group.
    pub fn n_ranks(&self) -> usize {
        self.group.members.len()
    }

    /// This rank's number in the group that all others were split from. Errors name ranks by it.
    pub fn world_rank(&self) -> usize {
        self.group.world.health.rank
    }

    /// A number for each rank's machine, in rank order, whatever the transport.
    pub fn machines(&self) -> Vec<usize> {
        self.group.members.iter().map(|&member| self.group.world.machines[member]).collect()
    }

    /// The same rank, with sends that copy their message and return at once, whatever its size and whatever the
    /// receiver does. The caller bounds how many are on their way. They keep their order among this handle's and its
    /// clones' sends, and dropping the last of those waits for them to leave.
    pub fn buffered(&self) -> Self {
        let outbox = Outbox::new(self.group.clone(), self.waiter);
        Self { group: self.group.clone(), waiter: self.waiter, outbox: Some(Arc::new(outbox)) }
    }

    /// The same rank, for a thread that sends and receives beside the rank's own work. Its sends, its receives and its
    /// [`busy`](Self::busy) do not hide a stall of the rank.
    pub fn aside(&self) -> Self {
        Self { group: self.group.clone(), waiter: Waiter::Aside, outbox: self.outbox.clone() }
    }

    /// The number of sets of ranks that share memory. The network carries what passes between them.
    pub fn n_nodes(&self) -> usize {
        self.group.placement.nodes.len()
    }

    /// Whether all ranks of the group are in this process.
    pub fn is_same_process(&self) -> bool {
        self.group.world.cloakroom.is_some() || self.n_ranks() == 1
    }

    /// Returns once every rank has called it. With `blocking`, this rank sleeps at once instead of spinning first.
    pub fn sync(&self, blocking: bool) -> Result<()> {
        self.group.collective(Call::new(Op::Sync, 0, 0), |tiers, wait| {
            if blocking {
                wait.pace = Pace::Sleep;
            }
            tiers.sync(&self.group.placement, wait)
        })
    }

    /// Replaces `value` by that of rank `root`, which need not wait for the others.
    pub fn broadcast<T: Value>(&self, value: &mut T, root: usize) -> Result<()> {
        let group = &*self.group;
        group.check_rank(root)?;
        if self.n_ranks() == 1 {
            return self.check();
        }
        group.collective(Call::new(Op::Broadcast, root, type_digest::<T>()), |tiers, wait| {
            let mut bytes = if root == group.rank { group.world.pack(value, self.n_ranks() - 1)? } else { Vec::new() };
            tiers.broadcast(&group.placement, root, &mut Sink::Growing(&mut bytes), wait)?;
            if root != group.rank {
                *value = group.world.unpack(&bytes)?;
            }
            Ok(())
        })
    }

    /// Overwrites `data` with that of rank `root`. It must be as long on every rank.
    pub fn broadcast_slice<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.group.check_rank(root)?;
        self.group.collective(Call::new(Op::BroadcastSlice, root, type_digest::<T>()), |tiers, wait| {
            tiers.broadcast(&self.group.placement, root, &mut Sink::Exact(cast_slice_mut(data)), wait)
        })
    }

    /// Every rank's value, in rank order. The values may differ in size.
    pub fn all_gather<T: Value>(&self, value: &T) -> Result<Vec<T>> {
        let group = &*self.group;
        if self.n_ranks() == 1 {
            return self.check().map(|()| vec![value.clone()]);
        }
        group.collective(Call::new(Op::AllGather, 0, type_digest::<T>()), |tiers, wait| {
            let all = tiers.all_gather_ragged(&group.placement, group.world.pack(value, self.n_ranks() - 1)?, wait)?;
            let unpack = |(rank, bytes): (usize, Vec<u8>)| {
                if rank == group.rank { Ok(value.clone()) } else { group.world.unpack(&bytes) }
            };
            all.into_iter().enumerate().map(unpack).collect()
        })
    }

    /// Fills `all` with every rank's `mine`, in rank order. `mine` must be as long on every rank.
    pub fn all_gather_slice<T: Pod>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        let (n_ranks, each, room) = (self.n_ranks(), mine.len(), all.len());
        if room != n_ranks * each {
            return Err(CommError::Invalid(format!("can't gather {n_ranks} × {each} elements into a slice of {room}")));
        }
        self.group.collective(Call::new(Op::AllGatherSlice, 0, type_digest::<T>()), |tiers, wait| {
            if n_ranks == 1 {
                all.copy_from_slice(mine);
                return Ok(());
            }
            tiers.all_gather(&self.group.placement, cast_slice(mine), cast_slice_mut(all), wait)
        })
    }

    /// Replaces each element by its reduction over the ranks.
    ///
    /// Elements are combined in rank order within each node, then in node order. So the result has the same bits on
    /// every rank and run, whatever the slice's length or the element's place in it.
    pub fn all_reduce<T: Reducible>(&self, data: &mut [T], op: RedOp) -> Result<()> {
        self.group.collective(Call::new(Op::AllReduce, 0, op.digest::<T>()), |tiers, wait| {
            tiers.all_reduce(&self.group.placement, cast_slice_mut(data), op.fold::<T>(), wait)
        })
    }

    /// Forms a group of the ranks that pass each `color`, ordered by `key` and then by their rank here. A rank that
    /// passes `None` joins none.
    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        Ok(self.group.split(color, key)?.map(Self::of_group))
    }

    /// Sends a value to rank `to`, apart from the collectives. Messages from one rank to another arrive in order.
    ///
    /// It returns once the value is in the transport's buffers, so a large one waits for the receiver, unless this
    /// handle is [buffered](Self::buffered).
    pub fn send<T: Value>(&self, value: &T, to: usize) -> Result<()> {
        self.group.check_peer(to)?;
        let message = self.group.world.pack(value, 1).map_err(|error| self.group.world.health.fail(error))?;
        self.send_bytes(Call::new(Op::Send, 0, type_digest::<T>()), message.into(), to)
    }

    /// The next value that rank `from` [sent](Self::send) to this one.
    pub fn recv<T: Value>(&self, from: usize) -> Result<T> {
        let call = Call::new(Op::Send, 0, type_digest::<T>());
        self.group.with_peer((Direction::From, from), call, self.waiter, |level, wait| {
            let mut bytes = Vec::new();
            level.receive(0, &mut Sink::Growing(&mut bytes), wait)?;
            self.group.world.unpack(&bytes)
        })
    }

    /// Like [`Self::send`], for plain data.
    pub fn send_slice<T: Pod>(&self, data: &[T], to: usize) -> Result<()> {
        self.send_bytes(Call::new(Op::SendSlice, 0, type_digest::<T>()), cast_slice(data).into(), to)
    }

    fn send_bytes(&self, call: Call, message: Cow<'_, [u8]>, to: usize) -> Result<()> {
        match &self.outbox {
            Some(outbox) => {
                self.waiter.note_progress(&self.group.world.health);
                outbox.post(call, message.into_owned(), to)
            }
            None => {
                self.group.with_peer((Direction::To, to), call, self.waiter, |level, wait| level.send(&message, wait))
            }
        }
    }

    /// Overwrites `data` with the next slice that rank `from` [sent](Self::send_slice), which must be as long.
    pub fn recv_slice<T: Pod>(&self, data: &mut [T], from: usize) -> Result<()> {
        let call = Call::new(Op::SendSlice, 0, type_digest::<T>());
        self.group.with_peer((Direction::From, from), call, self.waiter, |level, wait| {
            level.receive(0, &mut Sink::Exact(cast_slice_mut(data)), wait)
        })
    }

    /// Fails the world: the other ranks' calls return [`CommError::PeerFailed`] with this rank and `reason`.
    ///
    /// Returns whether this rank's failure is the world's first. When several ranks abort at once, that is true on
    /// one of them, which can then be the only one to print.
    pub fn abort(&self, reason: impl fmt::Display) -> bool {
        let mut reason = reason.to_string();
        reason.truncate(reason.floor_char_boundary(MAX_REASON));
        self.fail(Cause::Aborted(reason))
    }

    fn fail(&self, cause: Cause) -> bool {
        let first = self.group.world.health.fail(CommError::PeerFailed { rank: self.world_rank(), cause });
        matches!(first, CommError::Aborted(_))
    }

    /// The world's failure, if it has one. This is one atomic load, for loops that wait on something else.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.group.world.health.check()
    }

    /// How long a rank may keep others waiting.
    pub fn timeout(&self) -> Duration {
        self.group.world.health.timeout
    }

    /// Restarts the timeout of ranks that wait for this one. Every operation does that too.
    pub fn progress(&self) {
        self.group.world.health.note_progress();
    }

    /// Keeps other ranks from timing out on this one while the guard lives, as while it loads or waits for requests.
    pub fn busy(&self) -> Busy {
        Busy::new((self.waiter == Waiter::Own).then(|| self.group.world.health.clone()))
    }

    /// Says that this rank computes, or waits for its device, while the guard lives. A timeout then says so too.
    pub fn on_device(&self) -> OnDevice<'_> {
        OnDevice::new(&self.group.world.health)
    }

    /// Polls `is_done` for work on this rank's device, which exchanges with the devices of the `linked` groups' ranks.
    ///
    /// If one of those ranks is stopped or stuck, the timeout names it. If all only wait for their devices, it is
    /// [`Stall::Linked`](super::Stall::Linked). While one is at work, or with no other ranks, the wait has no deadline.
    pub fn await_device<E: From<CommError>>(
        &self,
        linked: &[Self],
        mut is_done: impl FnMut() -> std::result::Result<bool, E>,
    ) -> std::result::Result<(), E> {
        let mut wait = DeviceWait::new(&self.group.world.health);
        while !is_done()? {
            wait.pause(linked.iter().flat_map(|comm| comm.group.others()))?;
        }
        // Work whose exchanges were aborted ends too, with garbage.
        Ok(self.check()?)
    }

    /// A view of this rank's collectives, in all its groups.
    #[doc(hidden)]
    pub fn watch_calls(&self) -> CallWatch {
        CallWatch(Arc::downgrade(&self.group.world.health))
    }
}

impl Drop for HostComm {
    fn drop(&mut self) {
        if std::thread::panicking()
            && self.fail(Cause::Panicked)
            && let Some(network) = &self.group.world.network
        {
            network.panicked();
        }
    }
}

impl fmt::Debug for HostComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostComm(rank {} of {})", self.rank(), self.n_ranks())
    }
}
