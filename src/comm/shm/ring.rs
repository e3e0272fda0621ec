//! A queue of chunks in shared memory, with one writer and any number of readers that each see every chunk.
//!
//! ```text
//! Bells | a Cursor per reader | SLOTS × Slot | bulk bytes
//! ```
//!
//! A slot is one cache line that holds a chunk's number, its header and, if it is small, its bytes: a small message
//! costs a reader one miss. Larger chunks lie in the bulk ring. The writer looks at the readers' cursors only when
//! it seems to be out of room.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Acquire, Ordering::Release};
use std::time::Duration;

use super::arena::Region;
use super::bell::Bell;
use crate::comm::call::Call;
use crate::comm::error::{CommError, Result};
use crate::comm::wait::{Event, Wait};
use crate::comm::wire::{Header, Spread};

const SLOTS: usize = 128;
const INLINE: usize = 40;

#[repr(C)]
struct Bells {
    posted: Bell,
    released: Bell,
}

/// How many chunks a reader has released.
#[repr(C, align(128))]
struct Cursor(AtomicU32);

#[repr(C, align(64))]
struct Slot {
    /// One more than the number of the chunk in it. Stored last.
    stamp: AtomicU32,
    len: UnsafeCell<u32>,
    /// The call, the total, and then the bytes or else their offset in the bulk ring and the size of a part.
    words: UnsafeCell<[u64; 2 + INLINE / 8]>,
}

/// Says that a member has dropped the group.
#[repr(C, align(128))]
pub struct Gone(pub AtomicBool);

/// The dimensions of a ring.
#[derive(Clone, Copy)]
pub struct Shape {
    pub readers: usize,
    /// A power of two, at least four times the largest chunk.
    pub bulk: usize,
}

impl Shape {
    pub fn bytes(self) -> usize {
        size_of::<Bells>() + self.readers * size_of::<Cursor>() + SLOTS * size_of::<Slot>() + self.bulk
    }
}

/// A view of one ring.
pub struct Ring {
    _region: Arc<Region>,
    bells: *const Bells,
    cursors: *const Cursor,
    slots: *const Slot,
    bulk: *mut u8,
    shape: Shape,
}

// SAFETY: the pointers are into the region, which the ring keeps mapped and which belongs to no thread.
unsafe impl Send for Ring {}

impl Ring {
    /// The ring at `offset`, a multiple of 128. Zeroed memory is an empty ring.
    pub fn new(region: &Arc<Region>, offset: usize, shape: Shape) -> Self {
        let bells = region.at(offset, shape.bytes()).cast::<Bells>();
        let cursors = bells.wrapping_add(1).cast::<Cursor>();
        let slots = cursors.wrapping_add(shape.readers).cast::<Slot>();
        Self { _region: region.clone(), bells, cursors, slots, bulk: slots.wrapping_add(SLOTS).cast(), shape }
    }

    #[inline]
    fn bells(&self) -> &Bells {
        // SAFETY: in the region, aligned, and made of atomics.
        unsafe { &*self.bells }
    }

    #[inline]
    fn cursor(&self, reader: usize) -> &AtomicU32 {
        assert!(reader < self.shape.readers);
        // SAFETY: in the region, aligned, and an atomic.
        unsafe { &(*self.cursors.add(reader)).0 }
    }

    #[inline]
    fn slot(&self, chunk: u32) -> &Slot {
        // SAFETY: in the region, aligned, and made of atomics and cells that any bytes are valid for.
        unsafe { &*self.slots.add(chunk as usize % SLOTS) }
    }
}

/// A member at the other end of a ring.
#[derive(Clone, Copy)]
pub struct Peer<'a> {
    pub rank: usize,
    pub gone: &'a Gone,
}

/// A condition on shared memory that `peer` makes true, and then rings for.
struct Change<'a, F> {
    peer: Peer<'a>,
    bell: &'a Bell,
    ready: F,
}

impl<F: Fn() -> bool> Event for Change<'_, F> {
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        Ok((self.ready)())
    }

    fn sleep(&mut self, _: Duration) -> Result<()> {
        if self.peer.gone.0.load(Acquire) && !(self.ready)() {
            return Err(CommError::left(self.peer.rank));
        }
        self.bell.sleep(&self.ready);
        Ok(())
    }
}

/// The writing end. A ring has one.
pub struct Writer {
    ring: Ring,
    /// The number of chunks posted.
    head: u32,
    /// A number of chunks that every reader has released.
    tail: u32,
    /// The bulk bytes used so far, and the same just before each chunk that is in a slot.
    used: usize,
    used_before: [usize; SLOTS],
}

impl Writer {
    pub fn new(ring: Ring) -> Self {
        Self { ring, head: 0, tail: 0, used: 0, used_before: [0; SLOTS] }
    }

    /// Posts a chunk as member `me`. `readers` gives the place and the peer of each reader.
    #[inline]
    pub fn post<'a>(
        &mut self,
        header: Header,
        data: &[u8],
        (spread, me): (Spread, usize),
        readers: impl Iterator<Item = (usize, Peer<'a>)> + Clone,
        wait: &Wait,
    ) -> Result<()> {
        let bulk = self.ring.shape.bulk;
        assert!(data.len() <= bulk / 4);
        let inline = data.len() <= INLINE;
        let size = if inline { 0 } else { data.len().next_multiple_of(128) };
        let wraps = (self.used & (bulk - 1)) + size > bulk;
        let start = if wraps { self.used.next_multiple_of(bulk) } else { self.used };
        while !self.has_room(start + size) {
            self.advance_tail(readers.clone(), wait)?;
        }
        self.used_before[self.head as usize % SLOTS] = self.used;
        self.used = start + size;

        let (slot, offset) = (self.ring.slot(self.head), start & (bulk - 1));
        // SAFETY: every reader has released what was in this slot and these bulk bytes, which end within the ring,
        // and none looks at them again before the stamp.
        let (len, words, out) = unsafe {
            let out = std::slice::from_raw_parts_mut(self.ring.bulk.add(offset), size);
            (&mut *slot.len.get(), &mut *slot.words.get(), out)
        };
        match spread {
            Spread::Whole if inline => bytemuck::cast_slice_mut(&mut words[2..])[..data.len()].copy_from_slice(data),
            Spread::Whole => {
                out[..data.len()].copy_from_slice(data);
                (words[2], words[3]) = (offset as u64, 0);
            }
            Spread::Parts(part) => {
                let own = spread.range(me, data.len());
                out[..own.start].copy_from_slice(&data[..own.start]);
                out[own.end..data.len()].copy_from_slice(&data[own.end..]);
                (words[2], words[3]) = (offset as u64, part as u64);
            }
        }
        (*len, words[0], words[1]) = (data.len() as u32, header.call.0, header.total);
        self.head = self.head.wrapping_add(1);
        slot.stamp.store(self.head, Release);
        self.ring.bells().posted.ring();
        Ok(())
    }

    #[inline]
    fn has_room(&self, end: usize) -> bool {
        let unread = self.head.wrapping_sub(self.tail) as usize;
        unread == 0 || (unread < SLOTS && end - self.used_before[self.tail as usize % SLOTS] <= self.ring.shape.bulk)
    }

    /// Waits until every reader has released at least one more chunk.
    fn advance_tail<'a>(&mut self, readers: impl Iterator<Item = (usize, Peer<'a>)>, wait: &Wait) -> Result<()> {
        let mut least = self.head.wrapping_sub(self.tail);
        for (reader, peer) in readers {
            let ahead = || self.ring.cursor(reader).load(Acquire).wrapping_sub(self.tail);
            wait.for_peer(peer.rank, &mut Change { peer, bell: &self.ring.bells().released, ready: || ahead() > 0 })?;
            least = least.min(ahead());
        }
        self.tail = self.tail.wrapping_add(least);
        Ok(())
    }
}

/// A reading end. Each of a ring's places has one.
pub struct Reader {
    ring: Ring,
    place: usize,
    next: u32,
}

impl Reader {
    pub fn new(ring: Ring, place: usize) -> Self {
        Self { ring, place, next: 0 }
    }

    #[inline]
    pub fn fetch(&self, writer: Peer, wait: &Wait) -> Result<(Header, &[u8])> {
        let (slot, stamp) = (self.ring.slot(self.next), self.next.wrapping_add(1));
        let ready = || slot.stamp.load(Acquire) == stamp;
        wait.for_peer(writer.rank, &mut Change { peer: writer, bell: &self.ring.bells().posted, ready })?;
        // SAFETY: the stamp published the slot, and the writer leaves it alone until `release`, which ends this borrow.
        let (len, words) = unsafe { (*slot.len.get() as usize, &*slot.words.get()) };
        let header = Header { call: Call(words[0]), total: words[1] };
        if len <= INLINE {
            return Ok((header, &bytemuck::cast_slice(&words[2..])[..len]));
        }
        let offset = words[2] as usize;
        if offset.saturating_add(len) > self.ring.shape.bulk {
            return Err(CommError::Mismatch(format!("rank {} corrupted the group's shared memory", writer.rank)));
        }
        // SAFETY: within the bulk ring, and published and held like the slot.
        let data = unsafe { std::slice::from_raw_parts(self.ring.bulk.add(offset), len) };
        let spread = if words[3] == 0 { Spread::Whole } else { Spread::Parts(words[3] as usize) };
        Ok((header, &data[spread.range(self.place, len)]))
    }

    #[inline]
    pub fn release(&mut self) {
        self.next = self.next.wrapping_add(1);
        self.ring.cursor(self.place).store(self.next, Release);
        self.ring.bells().released.ring();
    }
}
