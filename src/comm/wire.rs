//! The seam between the collectives and a transport.

use super::call::Call;
use super::error::Result;
use super::wait::Wait;

/// What precedes each chunk of a message.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub call: Call,
    /// The bytes in the whole message.
    pub total: u64,
}

/// Whom a chunk is for.
#[derive(Clone, Copy)]
pub(super) enum Spread {
    /// Every other member gets all of it.
    Whole,
    /// Member `i` gets the `i`-th part of this many bytes, a multiple of 64. Late parts may be short or empty.
    Parts(usize),
}

impl Spread {
    /// The bytes of a chunk of `len` bytes that are for `member`.
    #[inline]
    pub fn range(self, member: usize, len: usize) -> std::ops::Range<usize> {
        match self {
            Self::Whole => 0..len,
            Self::Parts(part) => (member * part).min(len)..((member + 1) * part).min(len),
        }
    }
}

/// Carries chunks, in order, from each member of a set to all the others.
///
/// All members may post a chunk at once before any of them fetches.
pub(super) trait Wire: Send {
    /// The most bytes in a chunk: a multiple of 64, and the same for all members.
    fn chunk(&self) -> usize;

    /// Sends a chunk to every other member.
    fn post(&mut self, header: Header, data: &[u8], spread: Spread, wait: &Wait) -> Result<()>;

    /// The next chunk from a member, aligned to 8 bytes. It stays the next until it is released.
    fn fetch(&mut self, from: usize, wait: &Wait) -> Result<(Header, &[u8])>;

    /// Moves past the chunk that was fetched from a member.
    fn release(&mut self, from: usize);
}
