//! How processes form a world: each sends rank 0 a card, gets all the cards back, and fetches its node's memory.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::address::Address;
use super::control::{Control, Notice};
use super::door::{Calling, is_hang_up};
use super::reception::{Inbox, Purpose};
use super::socket::receive_descriptor;
use crate::comm::error::{CommError, OrSystem, Result, Stall};
use crate::comm::health::Health;
use crate::comm::shm::{Arena, Segment};
use crate::comm::tiers::Placement;
use crate::comm::wait::{Event, NAP, Pace, Wait};
use crate::sync::lock;

/// What a rank tells the others about itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    pub n_ranks: usize,
    pub address: Address,
    node_rank: usize,
    /// The cores that it may run on.
    cores: Vec<u16>,
}

impl Card {
    pub fn of(control: &Control, node_rank: usize) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0));
        let is_allowed = |&core: &usize| allowed.map_or(true, |set| set.is_set(core) == Ok(true));
        let cores = (0..CpuSet::count()).filter(is_allowed).map(|core| core as u16).collect();
        Self { n_ranks: control.n_ranks, address: control.door.address().clone(), node_rank, cores }
    }
}

/// Which ranks are on one node.
pub fn placement(cards: &[Card]) -> Placement {
    Placement::new(cards.iter().map(|card| (&card.address.machine, card.node_rank)))
}

/// Whether the ranks under this rank's kernel have a core each.
pub fn pace(cards: &[Card], rank: usize) -> Pace {
    let here = || cards.iter().filter(|card| card.address.machine.boot_id == cards[rank].address.machine.boot_id);
    let cores: HashSet<_> = here().flat_map(|card| &card.cores).collect();
    if here().count() > cores.len() { Pace::Yield } else { Pace::Spin }
}

/// Rank 0's part: waits for every card. [`publish`] completes it.
pub fn collect(control: &Arc<Control>, health: &Health, own: Card) -> Result<Vec<Card>> {
    // A link to every rank can be more than the customary 1,024 descriptors.
    let needed = 2 * control.n_ranks as u64 + 256;
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < needed
    {
        setrlimit(Resource::RLIMIT_NOFILE, needed.min(hard), hard).or_system("raise the limit on open files")?;
    }
    control.enroll(0, own)?;
    control.start_accepting()?;
    let (mut inbox, mut joined, mut since) = (lock(&control.inbox), 1, Instant::now());
    loop {
        health.check()?;
        let Some(missing) = (0..control.n_ranks).find(|rank| !inbox.cards.contains_key(rank)) else {
            return Ok((0..control.n_ranks).map(|rank| inbox.cards[&rank].clone()).collect());
        };
        if inbox.cards.len() > joined {
            (joined, since) = (inbox.cards.len(), Instant::now());
        } else if since.elapsed() > control.timeout {
            return Err(CommError::Timeout { rank: missing, stall: Stall::NotJoined, after: control.timeout });
        }
        inbox = control.changed.wait_timeout(inbox, NAP).unwrap_or_else(|poisoned| poisoned.into_inner()).0;
    }
}

pub fn publish(control: &Control, cards: Vec<Card>) {
    control.tell_all(&Notice::Roster(control.roster.get_or_init(|| cards).clone()));
}

/// Another rank's part: hands its card to rank 0 over `socket`, and waits for all of them.
pub fn request(control: &Arc<Control>, health: &Health, own: Card, socket: Socket) -> Result<Vec<Card>> {
    let socket = control.introduce(socket, Purpose::Join(own));
    socket.and_then(|socket| control.start_link(0, socket)).or_system("join rank 0")?;
    loop {
        let left = health.has_left(0);
        if let Some(cards) = control.roster.get() {
            return Ok(cards.clone());
        }
        health.check()?;
        if left {
            return Err(CommError::left(0));
        }
        let pending = |_: &mut Inbox| control.roster.get().is_none() && !control.has_failed();
        drop(control.changed.wait_timeout_while(lock(&control.inbox), NAP, pending));
    }
}

/// Makes the memory of a node with this many ranks, for the others to fetch.
pub fn create_memory(control: &Control, members: usize) -> Result<Arc<Arena>> {
    let arena = Arena::create()?;
    Segment::allocate(&arena, members)?;
    Ok(control.arena.get_or_init(|| Arc::new(arena)).clone())
}

pub fn fetch_memory(control: &Control, leader: usize, address: &Address, wait: &Wait) -> Result<Arc<Arena>> {
    let socket = connect(control, leader, control.door.call(address, vec![address.unix()?])?, Purpose::Memory, wait)?;
    let fd = receive_descriptor(&socket).map_err(|error| blame(control, leader, &error, wait))?;
    Arena::open(fd).map(Arc::new)
}

/// Completes a call to a rank while watching the world's health.
pub fn connect(control: &Control, peer: usize, calling: Calling, purpose: Purpose, wait: &Wait) -> Result<Socket> {
    let mut answer = Answer { calling, outcome: None };
    wait.asleep().for_peer(peer, &mut answer)?;
    let socket = answer.outcome.expect("the wait has ended");
    socket.and_then(|socket| control.introduce(socket, purpose)).map_err(|error| blame(control, peer, &error, wait))
}

fn blame(control: &Control, peer: usize, error: &io::Error, wait: &Wait) -> CommError {
    match error.kind() {
        _ if is_hang_up(error) => wait.lost(peer),
        io::ErrorKind::WouldBlock => control.silent(peer),
        _ => CommError::System(format!("rank {} could not reach rank {peer}: {error}", control.rank)),
    }
}

struct Answer {
    calling: Calling,
    outcome: Option<io::Result<Socket>>,
}

impl Event for Answer {
    fn poll(&mut self) -> Result<bool> {
        Ok(self.outcome.is_some())
    }

    fn sleep(&mut self, _: Duration) -> Result<()> {
        self.outcome = self.calling.outcome(NAP);
        Ok(())
    }
}
