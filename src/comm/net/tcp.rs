//! The TCP transport: a connection between each two members of a wire, carrying `call, total, length, bytes` frames.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{MsgFlags, recv};
use socket2::Socket;

use super::control::Control;
use super::reception::{Inbox, Purpose};
use super::roster;
use super::socket::{any_ready, is_ready};
use crate::comm::call::Call;
use crate::comm::error::{CommError, Result};
use crate::comm::wait::{Event, NAP, Wait};
use crate::comm::wire::{Header, Spread, Wire};
use crate::comm::world::{Lane, Network};
use crate::sync::lock;

const CHUNK: usize = 256 << 10;
const HEADER: usize = 24;
/// How far a read may run past the current frame, so that a small frame takes one call and little has to be moved.
const AHEAD: usize = 2048;

pub struct Tcp(pub Arc<Control>);

impl Network for Tcp {
    /// Each member calls the later ones. So a sender never waits for its receiver to ask for the connection.
    fn wire(&self, lane: Lane, ranks: &[usize], me: usize, wait: &Wait) -> Result<Box<dyn Wire>> {
        let control = &*self.0;
        let mut peers = Vec::new();
        for (member, &rank) in ranks.iter().enumerate().skip(me + 1) {
            let socket = roster::connect(control, rank, control.call(rank)?, Purpose::Data(wait.context, lane), wait)?;
            peers.push(Peer::new(member, rank, socket));
        }
        for (member, &rank) in ranks.iter().enumerate().take(me) {
            let mut arrival = Arrival { control, key: (wait.context, lane, rank), socket: None };
            wait.asleep().for_peer(rank, &mut arrival)?;
            peers.push(Peer::new(member, rank, arrival.socket.expect("the wait has ended")));
        }
        Ok(Box::new(TcpWire { peers, me }))
    }
}

/// An earlier member's call.
struct Arrival<'a> {
    control: &'a Control,
    key: (u64, Lane, usize),
    socket: Option<Socket>,
}

impl Event for Arrival<'_> {
    fn poll(&mut self) -> Result<bool> {
        self.socket = lock(&self.control.inbox).connections.remove(&self.key);
        Ok(self.socket.is_some())
    }

    fn sleep(&mut self, _: Duration) -> Result<()> {
        let absent = |inbox: &mut Inbox| !inbox.connections.contains_key(&self.key);
        drop(self.control.changed.wait_timeout_while(lock(&self.control.inbox), NAP, absent));
        Ok(())
    }

    fn in_flight(&self) -> Duration {
        Duration::from_millis(400)
    }
}

struct Peer {
    member: usize,
    rank: usize,
    socket: Socket,
    /// The current frame from its start, and perhaps some of the next.
    buffer: Vec<u64>,
    filled: usize,
    closed: bool,
}

impl Peer {
    fn new(member: usize, rank: usize, socket: Socket) -> Self {
        Self { member, rank, socket, buffer: vec![0; (HEADER + CHUNK + AHEAD) / 8], filled: 0, closed: false }
    }

    /// Where the current frame ends, as far as is known.
    fn frame_end(&self) -> usize {
        if self.filled < HEADER { HEADER } else { HEADER.saturating_add(u64::from_le(self.buffer[2]) as usize) }
    }

    fn wants_more(&self) -> bool {
        self.filled < self.frame_end() && !self.closed
    }

    /// Reads what has arrived of the current frame.
    fn pull(&mut self) -> Result<()> {
        while self.wants_more() {
            let end = self.frame_end();
            if end > HEADER + CHUNK {
                return Err(CommError::Mismatch(format!("rank {} sent a frame of {end} bytes", self.rank)));
            }
            let room = &mut bytemuck::cast_slice_mut(&mut self.buffer)[self.filled..end + AHEAD];
            match recv(self.socket.as_raw_fd(), room, MsgFlags::MSG_DONTWAIT) {
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Ok(0) | Err(_) => self.closed = true,
                Ok(read) => self.filled += read,
            }
        }
        Ok(())
    }
}

/// The peer's current frame is whole, or never will be.
impl Event for Peer {
    fn poll(&mut self) -> Result<bool> {
        self.pull().map(|()| !self.wants_more())
    }

    fn sleep(&mut self, _: Duration) -> Result<()> {
        is_ready(&self.socket, PollFlags::POLLIN, NAP);
        Ok(())
    }

    /// The end of the stream will say so, after all of its data.
    fn in_flight(&self) -> Duration {
        Duration::from_secs(30)
    }
}

/// Writes some more of a frame. While that can't be done it reads, as the others may be stuck writing too.
struct Writing<'a, 'b> {
    peers: &'a mut [Peer],
    to: usize,
    rest: &'a mut [IoSlice<'b>],
    broken: bool,
}

impl Event for Writing<'_, '_> {
    fn poll(&mut self) -> Result<bool> {
        match self.peers[self.to].socket.send_vectored_with_flags(self.rest, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) {
            Ok(sent) => IoSlice::advance_slices(&mut self.rest, sent),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                return self.peers.iter_mut().try_for_each(Peer::pull).map(|()| false);
            }
            Err(_) => self.broken = true,
        }
        Ok(true)
    }

    fn sleep(&mut self, _: Duration) -> Result<()> {
        let reading = self.peers.iter().filter(|peer| peer.wants_more());
        let mut sockets: Vec<_> = reading.map(|peer| PollFd::new(peer.socket.as_fd(), PollFlags::POLLIN)).collect();
        sockets.push(PollFd::new(self.peers[self.to].socket.as_fd(), PollFlags::POLLOUT));
        any_ready(&mut sockets, NAP);
        Ok(())
    }
}

struct TcpWire {
    /// The later members, then the earlier ones, so that members don't all write to the same one first.
    peers: Vec<Peer>,
    me: usize,
}

impl TcpWire {
    fn peer(&mut self, member: usize) -> &mut Peer {
        let members = self.peers.len() + 1;
        &mut self.peers[(member + members - self.me - 1) % members]
    }
}

impl Wire for TcpWire {
    fn chunk(&self) -> usize {
        CHUNK
    }

    fn post(&mut self, header: Header, data: &[u8], spread: Spread, wait: &Wait) -> Result<()> {
        for to in 0..self.peers.len() {
            let (rank, data) = (self.peers[to].rank, &data[spread.range(self.peers[to].member, data.len())]);
            let head = [header.call.0, header.total, data.len() as u64].map(u64::to_le);
            let mut frame = [IoSlice::new(bytemuck::bytes_of(&head)), IoSlice::new(data)];
            let mut writing = Writing { peers: &mut self.peers, to, rest: &mut frame, broken: false };
            while !writing.rest.is_empty() {
                wait.for_peer(rank, &mut writing)?;
                if writing.broken {
                    return Err(wait.lost(rank));
                }
            }
        }
        Ok(())
    }

    fn fetch(&mut self, from: usize, wait: &Wait) -> Result<(Header, &[u8])> {
        let peer = self.peer(from);
        wait.for_peer(peer.rank, peer)?;
        let end = peer.frame_end();
        if peer.filled < end {
            return Err(wait.lost(peer.rank));
        }
        let header = Header { call: Call(u64::from_le(peer.buffer[0])), total: u64::from_le(peer.buffer[1]) };
        Ok((header, &bytemuck::cast_slice(&peer.buffer)[HEADER..end]))
    }

    fn release(&mut self, from: usize) {
        let peer = self.peer(from);
        let end = peer.frame_end();
        bytemuck::cast_slice_mut::<_, u8>(&mut peer.buffer).copy_within(end..peer.filled, 0);
        peer.filled -= end;
    }
}
