//! What becomes of a connection that the door has let in, by the purpose that its caller gives.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::control::{Control, Notice};
use super::roster::Card;
use super::socket::{frame, read_frame, send_descriptor, write_all};
use crate::comm::error::{CommError, Result};
use crate::comm::world::Lane;
use crate::sync::lock;

/// The first frame on a connection, after the caller's rank.
#[derive(Serialize, Deserialize)]
pub enum Purpose {
    /// A link to rank 0, from a rank that joins.
    Join(Card),
    Link,
    /// To be sent the node's shared memory.
    Memory,
    /// To carry the data of the group with this context.
    Data(u64, Lane),
    /// Only to tell of a failure, once rank 0 has left.
    Failed(CommError),
}

/// What the link threads leave for the rank.
#[derive(Default)]
pub struct Inbox {
    /// On rank 0, the cards of the ranks that have joined.
    pub cards: HashMap<usize, Card>,
    /// Data connections by context, lane and caller.
    pub connections: HashMap<(u64, Lane, usize), Socket>,
}

impl Control {
    pub fn start_accepting(self: &Arc<Self>) -> Result<()> {
        let control = self.clone();
        self.door.open(move |socket| drop(control.serve(socket)))
    }

    fn serve(&self, socket: Socket) -> io::Result<()> {
        let (peer, purpose) = read_frame(&socket)?;
        match purpose {
            Purpose::Join(card) if self.roster.get().is_none() => {
                let link = self.add_link(peer, socket);
                if let Err(error) = self.enroll(peer, card) {
                    self.announce(error);
                }
                self.watch(&link);
            }
            Purpose::Join(_) => {
                let late = CommError::Mismatch(format!("rank {peer} joined a group that was already complete"));
                write_all(&socket, &frame(&Notice::Failed(late))?)?;
            }
            Purpose::Failed(failure) => self.announce(failure),
            Purpose::Link => self.watch(&self.add_link(peer, socket)),
            Purpose::Memory => self.arena.get().map_or(Ok(()), |arena| send_descriptor(&socket, arena.as_fd()))?,
            Purpose::Data(context, lane) => {
                lock(&self.inbox).connections.insert((context, lane, peer), socket);
                self.changed.notify_all();
            }
        }
        Ok(())
    }

    pub fn enroll(&self, rank: usize, card: Card) -> Result<()> {
        let (ours, theirs) = (self.n_ranks, card.n_ranks);
        if ours != theirs {
            return Err(CommError::Mismatch(format!("rank 0 expects {ours} ranks but rank {rank} expects {theirs}")));
        }
        let mut inbox = lock(&self.inbox);
        if inbox.cards.insert(rank, card).is_some() {
            return Err(CommError::Mismatch(format!("two processes joined as rank {rank}")));
        }
        if inbox.cards.len() == ours {
            self.changed.notify_all();
        }
        Ok(())
    }

    /// Says what a new connection is for.
    pub fn introduce(&self, socket: Socket, purpose: Purpose) -> io::Result<Socket> {
        write_all(&socket, &frame(&(self.rank, purpose))?).map(|()| socket)
    }
}
