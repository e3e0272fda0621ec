//! The collectives among the members of one wire: the ranks of a node, or the leaders of the nodes.
//!
//! They are flat. A member posts once and reads the others, so a small collective takes one round, and a rank that
//! shares its core is scheduled once for it. Messages of any size pass in chunks.

use super::error::{CommError, Result};
use super::reduce::Fold;
use super::wait::Wait;
use super::wire::{Header, Spread, Wire};

/// Up to this many bytes, each member reduces everything itself, which saves the second round.
const REDUCE_ALONE: usize = 4096;

/// Where a received message goes.
pub(super) enum Sink<'a> {
    /// The message must be exactly this long.
    Exact(&'a mut [u8]),
    /// The message replaces the contents.
    Growing(&'a mut Vec<u8>),
}

impl Sink<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Exact(bytes) => bytes,
            Self::Growing(bytes) => bytes,
        }
    }
}

/// A wire and its members.
pub(super) struct Level {
    wire: Box<dyn Wire>,
    /// The members' world ranks.
    ranks: Vec<usize>,
    me: usize,
    chunk: usize,
    scratch: Vec<u64>,
}

impl Level {
    pub fn new(wire: Box<dyn Wire>, ranks: Vec<usize>, me: usize) -> Self {
        Self { chunk: wire.chunk(), wire, ranks, me, scratch: Vec::new() }
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let me = self.me;
        (0..self.ranks.len()).filter(move |&member| member != me)
    }

    #[inline]
    fn post(&mut self, total: usize, data: &[u8], spread: Spread, wait: &Wait) -> Result<()> {
        self.wire.post(Header { call: wait.call, total: total as u64 }, data, spread, wait)
    }

    /// Posts the chunk of `message` that starts at `at`.
    #[inline]
    fn post_chunk(&mut self, message: &[u8], at: usize, wait: &Wait) -> Result<()> {
        self.post(message.len(), &message[at..message.len().min(at + self.chunk)], Spread::Whole, wait)
    }

    /// Hands `read` the next chunk from a member and its message's length, which must be `total` if that is given.
    #[inline]
    fn take<R>(
        &mut self,
        from: usize,
        total: Option<usize>,
        wait: &Wait,
        read: impl FnOnce(&[u8], usize) -> Option<R>,
    ) -> Result<R> {
        let (rank, peer) = (wait.health.rank, self.ranks[from]);
        let (header, data) = self.wire.fetch(from, wait)?;
        if header.call != wait.call {
            return Err(wait.call.mismatch(rank, peer, header.call));
        }
        let (call, theirs) = (wait.call, header.total as usize);
        if let Some(ours) = total.filter(|&ours| ours != theirs) {
            return Err(CommError::Mismatch(format!(
                "in {call}, rank {rank} has {ours} bytes but rank {peer} has {theirs}"
            )));
        }
        let result = read(data, theirs).ok_or_else(|| {
            CommError::Mismatch(format!("in {call}, rank {rank} can't hold the {theirs} bytes that rank {peer} sent"))
        });
        self.wire.release(from);
        result
    }

    /// Receives the chunk that starts at `at` of a member's message, and returns the message's length.
    #[inline]
    fn take_chunk(&mut self, from: usize, sink: &mut Sink, at: usize, wait: &Wait) -> Result<usize> {
        let chunk = self.chunk;
        let expected = if let Sink::Exact(bytes) = sink { Some(bytes.len()) } else { None };
        self.take(from, expected, wait, |data, total| {
            if data.len() != total.checked_sub(at)?.min(chunk) {
                return None;
            }
            match sink {
                Sink::Exact(bytes) => bytes[at..at + data.len()].copy_from_slice(data),
                Sink::Growing(bytes) => {
                    bytes.truncate(at);
                    bytes.try_reserve_exact(total - at).ok()?;
                    bytes.extend_from_slice(data);
                }
            }
            Some(total)
        })
    }

    /// Sends a message to every other member.
    pub fn send(&mut self, message: &[u8], wait: &Wait) -> Result<()> {
        let mut at = 0;
        loop {
            self.post_chunk(message, at, wait)?;
            at += self.chunk;
            if at >= message.len() {
                return Ok(());
            }
        }
    }

    /// Receives what a member [sends](Self::send).
    pub fn receive(&mut self, from: usize, sink: &mut Sink, wait: &Wait) -> Result<()> {
        let mut at = 0;
        while self.take_chunk(from, sink, at, wait)? > at + self.chunk {
            at += self.chunk;
        }
        Ok(())
    }

    pub fn broadcast(&mut self, root: usize, data: &mut Sink, wait: &Wait) -> Result<()> {
        if root == self.me { self.send(data.bytes(), wait) } else { self.receive(root, data, wait) }
    }

    pub fn sync(&mut self, wait: &Wait) -> Result<()> {
        self.post(0, &[], Spread::Whole, wait)?;
        self.others().try_for_each(|member| self.take(member, Some(0), wait, |_, _| Some(())))
    }

    /// Gathers messages of one length into `all`, in member order.
    pub fn all_gather(&mut self, mine: &[u8], all: &mut [u8], wait: &Wait) -> Result<()> {
        let (len, mut at) = (mine.len(), 0);
        loop {
            self.post_chunk(mine, at, wait)?;
            let end = len.min(at + self.chunk);
            all[self.me * len..][at..end].copy_from_slice(&mine[at..end]);
            for member in self.others() {
                self.take_chunk(member, &mut Sink::Exact(&mut all[member * len..][..len]), at, wait)?;
            }
            at = end;
            if at == len {
                return Ok(());
            }
        }
    }

    /// Gathers messages of any lengths, in member order.
    pub fn all_gather_ragged(&mut self, mine: Vec<u8>, wait: &Wait) -> Result<Vec<Vec<u8>>> {
        let mut all = vec![Vec::new(); self.ranks.len()];
        let (mut totals, mut at) = (vec![0; all.len()], 0);
        totals[self.me] = mine.len();
        while at == 0 || totals.iter().any(|&total| total > at) {
            if at == 0 || mine.len() > at {
                self.post_chunk(&mine, at, wait)?;
            }
            for member in self.others() {
                if at == 0 || totals[member] > at {
                    totals[member] = self.take_chunk(member, &mut Sink::Growing(&mut all[member]), at, wait)?;
                }
            }
            at += self.chunk;
        }
        all[self.me] = mine;
        Ok(all)
    }

    /// Reduces every element in member order, so that its bits depend on neither its place nor the message's length.
    pub fn all_reduce(&mut self, data: &mut [u8], fold: Fold, wait: &Wait) -> Result<()> {
        let (total, members, mut at) = (data.len(), self.ranks.len(), 0);
        loop {
            let end = total.min(at + self.chunk);
            let chunk = &mut data[at..end];
            if members == 2 || chunk.len() <= REDUCE_ALONE {
                self.post(total, chunk, Spread::Whole, wait)?;
                self.fold_in_order(total, chunk, fold, wait)?;
            } else {
                self.reduce_in_parts(total, chunk, fold, wait)?;
            }
            at = end;
            if at == total {
                return Ok(());
            }
        }
    }

    /// Each member reduces one part of the chunk, then all gather the parts.
    fn reduce_in_parts(&mut self, total: usize, chunk: &mut [u8], fold: Fold, wait: &Wait) -> Result<()> {
        let len = chunk.len();
        let parts = Spread::Parts(len.div_ceil(self.ranks.len()).next_multiple_of(64));
        self.post(total, chunk, parts, wait)?;
        let mine = &mut chunk[parts.range(self.me, len)];
        self.fold_in_order(total, mine, fold, wait)?;
        self.post(total, mine, Spread::Whole, wait)?;
        self.others().try_for_each(|member| {
            self.take_into(member, total, &mut chunk[parts.range(member, len)], <[u8]>::copy_from_slice, wait)
        })
    }

    /// Replaces `mine` by the reduction of every member's next chunk, with `mine` in this member's place.
    #[inline]
    fn fold_in_order(&mut self, total: usize, mine: &mut [u8], fold: Fold, wait: &Wait) -> Result<()> {
        if self.me == 1 {
            self.take_into(0, total, mine, fold, wait)?;
        } else if self.me > 1 {
            let mut scratch = std::mem::take(&mut self.scratch);
            scratch.resize(scratch.len().max(mine.len().div_ceil(8)), 0);
            let earlier = &mut bytemuck::cast_slice_mut(&mut scratch)[..mine.len()];
            self.take_into(0, total, earlier, <[u8]>::copy_from_slice, wait)?;
            (1..self.me).try_for_each(|member| self.take_into(member, total, earlier, fold, wait))?;
            fold(mine, earlier);
            self.scratch = scratch;
        }
        (self.me + 1..self.ranks.len()).try_for_each(|member| self.take_into(member, total, mine, fold, wait))
    }

    #[inline]
    fn take_into(&mut self, from: usize, total: usize, into: &mut [u8], fold: Fold, wait: &Wait) -> Result<()> {
        self.take(from, Some(total), wait, |data, _| (data.len() == into.len()).then(|| fold(into, data)))
    }
}
