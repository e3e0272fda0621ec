//! The transport between the ranks of one node, be they processes or threads.
//!
//! A group's region holds a flag per member, a ring per member for the collectives, and a ring per ordered pair for
//! `send`. Only the rings in use take memory.

mod arena;
mod bell;
mod ring;

use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(super) use arena::Arena;
use arena::Region;
use ring::{Gone, Peer, Reader, Ring, Shape, Writer};

use super::error::Result;
use super::level::Level;
use super::wait::Wait;
use super::wire::{Header, Spread, Wire};

/// Where things lie in the region of a group with this many members on the node.
#[derive(Clone, Copy)]
struct Layout(usize);

impl Layout {
    fn shared(self) -> Shape {
        Shape { readers: self.0, bulk: if self.0 <= 16 { 1 << 20 } else { 256 << 10 } }
    }

    fn pair(self) -> Shape {
        Shape { readers: 1, bulk: if self.0 <= 16 { 512 << 10 } else { 64 << 10 } }
    }

    fn shared_at(self, writer: usize) -> usize {
        self.0 * size_of::<Gone>() + writer * self.shared().bytes()
    }

    fn pair_at(self, writer: usize, reader: usize) -> usize {
        self.shared_at(self.0) + (writer * self.0 + reader) * self.pair().bytes()
    }

    fn bytes(self) -> usize {
        self.pair_at(self.0, 0)
    }
}

/// One member's hold on a group's shared memory.
pub(super) struct Segment {
    members: Members,
    me: usize,
}

#[derive(Clone)]
struct Members {
    region: Arc<Region>,
    ranks: Arc<[usize]>,
}

impl Members {
    #[inline]
    fn peer(&self, member: usize) -> Peer<'_> {
        let gone = self.region.at(member * size_of::<Gone>(), size_of::<Gone>());
        // SAFETY: in the region, aligned, and an atomic that is only ever 0 or 1.
        Peer { rank: self.ranks[member], gone: unsafe { &*gone.cast() } }
    }
}

impl Segment {
    /// Sets aside memory for a group with this many members on the node. One of them calls it.
    pub fn allocate(arena: &Arena, members: usize) -> Result<u64> {
        arena.allocate(Layout(members).bytes())
    }

    /// Attaches as member `me` of the world ranks `ranks`.
    pub fn attach(arena: &Arc<Arena>, offset: u64, ranks: Vec<usize>, me: usize) -> Result<Self> {
        let region = Arc::new(arena.map(offset, Layout(ranks.len()).bytes(), ranks.len())?);
        Ok(Self { members: Members { region, ranks: ranks.into() }, me })
    }

    fn layout(&self) -> Layout {
        Layout(self.members.ranks.len())
    }

    /// The level of the collectives. Call it once.
    pub fn level(&self) -> Level {
        let layout = self.layout();
        let ring = |writer| Ring::new(&self.members.region, layout.shared_at(writer), layout.shared());
        let wire = SharedWire {
            members: self.members.clone(),
            me: self.me,
            writer: Writer::new(ring(self.me)),
            readers: (0..layout.0).map(|writer| Reader::new(ring(writer), self.me)).collect(),
            chunk: if layout.0 == 2 { 32 << 10 } else { layout.shared().bulk / 4 },
        };
        Level::new(Box::new(wire), self.members.ranks.to_vec(), self.me)
    }

    /// This member's end of the level from member `from`, which is its member 0, to member `to`. Call it once a pair.
    pub fn pair(&self, from: usize, to: usize) -> Level {
        let (layout, ranks) = (self.layout(), &self.members.ranks);
        let ring = || Ring::new(&self.members.region, layout.pair_at(from, to), layout.pair());
        let wire = PairWire {
            members: self.members.clone(),
            other: if from == self.me { to } else { from },
            writer: Writer::new(ring()),
            reader: Reader::new(ring(), 0),
            chunk: (layout.pair().bulk / 4).min(32 << 10),
        };
        Level::new(Box::new(wire), vec![ranks[from], ranks[to]], usize::from(from != self.me))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.members.peer(self.me).gone.0.store(true, Ordering::Release);
    }
}

struct SharedWire {
    members: Members,
    me: usize,
    writer: Writer,
    readers: Vec<Reader>,
    chunk: usize,
}

impl Wire for SharedWire {
    fn chunk(&self) -> usize {
        self.chunk
    }

    fn post(&mut self, header: Header, data: &[u8], spread: Spread, wait: &Wait) -> Result<()> {
        let others = (0..self.readers.len()).filter(|&member| member != self.me);
        self.writer.post(header, data, (spread, self.me), others.map(|at| (at, self.members.peer(at))), wait)
    }

    fn fetch(&mut self, from: usize, wait: &Wait) -> Result<(Header, &[u8])> {
        self.readers[from].fetch(self.members.peer(from), wait)
    }

    fn release(&mut self, from: usize) {
        self.readers[from].release();
    }
}

/// One ring, of which the sender uses only the writer and the receiver only the reader.
struct PairWire {
    members: Members,
    other: usize,
    writer: Writer,
    reader: Reader,
    chunk: usize,
}

impl Wire for PairWire {
    fn chunk(&self) -> usize {
        self.chunk
    }

    fn post(&mut self, header: Header, data: &[u8], spread: Spread, wait: &Wait) -> Result<()> {
        self.writer.post(header, data, (spread, 0), std::iter::once((0, self.members.peer(self.other))), wait)
    }

    fn fetch(&mut self, _: usize, wait: &Wait) -> Result<(Header, &[u8])> {
        self.reader.fetch(self.members.peer(self.other), wait)
    }

    fn release(&mut self, _: usize) {
        self.reader.release();
    }
}
