//! Everything between processes that goes over sockets: joining, news of failures, and the TCP transport.

mod address;
mod auth;
mod control;
mod door;
pub(super) mod exit;
mod reception;
mod roster;
pub(super) mod socket;
mod tcp;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub(super) use address::{Address, Listeners, Machine, Reach};
pub(super) use auth::Secret;
use control::Control;
use door::Door;
use roster::Card;
use socket2::Socket;

use super::error::{CommError, Result};
use super::health::Health;
use super::id::Transport;
use super::wait::Wait;
use super::world::{Network, WORLD_CONTEXT, World};

/// A process that is about to form a world with others.
pub(super) struct Entrant {
    control: Arc<Control>,
    health: Arc<Health>,
    /// On the other ranks, their connection to rank 0.
    to_first: Option<Socket>,
    /// What replaces TCP between the nodes.
    network: Option<Box<dyn Network>>,
}

impl Entrant {
    pub fn new(
        secret: Secret,
        listeners: Listeners,
        rank: usize,
        n_ranks: usize,
        timeout: Duration,
        network: Option<Box<dyn Network>>,
    ) -> Self {
        let (control, health) = Control::new(rank, n_ranks, timeout, Door::new(secret, listeners, timeout));
        Self { control, health, to_first: None, network }
    }

    /// Connects to rank 0. If that fails, nobody has heard of this process.
    pub fn reach(&mut self, first: &Address) -> Result<()> {
        let door = &self.control.door;
        let socket = door.call(first, first.routes(door.address())?)?.finish();
        self.to_first = Some(socket.map_err(|error| match error.kind() {
            std::io::ErrorKind::WouldBlock => self.control.silent(0),
            _ => CommError::System(format!("rank {} could not reach rank 0: {error}", self.control.rank)),
        })?);
        Ok(())
    }

    /// Forms the world.
    pub fn enter(mut self, transport: Transport, node_rank: usize) -> Result<World> {
        exit::leave_on_exit(&self.control);
        self.form(transport, node_rank).map_err(|error| {
            let first = self.health.fail(error);
            self.health.leave();
            first
        })
    }

    fn form(&mut self, transport: Transport, node_rank: usize) -> Result<World> {
        let (control, health, rank) = (&self.control, &self.health, self.control.rank);
        let card = Card::of(control, node_rank);
        let cards = match self.to_first.take() {
            None => roster::collect(control, health, card)?,
            Some(socket) => roster::request(control, health, card, socket)?,
        };
        let placement = roster::placement(&cards);
        let (node, local_rank) = placement.seats[rank];
        let (neighbours, n_nodes) = (&placement.nodes[node], placement.nodes.len());
        if transport == Transport::Shm && n_nodes > 1 {
            let message = format!("shared memory can't join ranks on {n_nodes} nodes; use --comm auto or tcp");
            return Err(CommError::Mismatch(message));
        }
        let shares_memory = !(transport == Transport::Tcp || transport == Transport::Mpi && n_nodes == 1);
        let needs_memory = shares_memory && neighbours.len() > 1;

        // Nobody can ask a leader for its memory before it accepts, or rank 0 before it has published.
        let create = || roster::create_memory(control, neighbours.len());
        let mut arena = (needs_memory && local_rank == 0).then(create).transpose()?;
        if rank == 0 {
            roster::publish(control, cards.clone());
        } else {
            control.start_accepting()?;
        }
        if needs_memory && local_rank > 0 {
            let wait = Wait::forming(health, WORLD_CONTEXT);
            arena = Some(roster::fetch_memory(control, neighbours[0], &cards[neighbours[0]].address, &wait)?);
        }
        Ok(World {
            health: health.clone(),
            nodes: (0..cards.len()).map(|rank| if shares_memory { placement.seats[rank].0 } else { rank }).collect(),
            machines: placement.seats.iter().map(|&(machine, _)| machine).collect(),
            pace: roster::pace(&cards, rank),
            arena,
            network: Some(self.network.take().unwrap_or_else(|| Box::new(tcp::Tcp(control.clone())))),
            cloakroom: None,
            named: AtomicU64::new(0),
        })
    }
}
