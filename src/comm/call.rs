//! The signature that every message carries, so that ranks in different calls get an error and not garbage.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::error::CommError;

/// The operations of a communicator.
#[derive(Clone, Copy)]
pub(super) enum Op {
    Sync,
    Broadcast,
    BroadcastSlice,
    AllGather,
    AllGatherSlice,
    AllReduce,
    Split,
    Send,
    SendSlice,
}

const NAMES: [&str; 9] = [
    "sync",
    "broadcast",
    "broadcast_slice",
    "all_gather",
    "all_gather_slice",
    "all_reduce",
    "split",
    "send/recv",
    "send_slice/recv_slice",
];

/// One call, from the low bits up: the operation (4), its root (20), a digest of its type (24), and its number
/// among the group's collectives (16).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Call(pub u64);

impl Call {
    /// The most ranks that a call can name.
    pub const MAX_RANKS: usize = 1 << 20;

    #[inline]
    pub fn new(op: Op, root: usize, digest: u32) -> Self {
        Self(op as u64 | (root as u64) << 4 | u64::from(digest & 0xff_ffff) << 24)
    }

    #[inline]
    pub fn numbered(self, turn: u64) -> Self {
        Self(self.0 | turn << 48)
    }

    fn is(self, ops: [Op; 2]) -> bool {
        ops.iter().any(|&op| self.0 & 15 == op as u64)
    }

    fn is_broadcast(self) -> bool {
        self.is([Op::Broadcast, Op::BroadcastSlice])
    }

    fn is_point_to_point(self) -> bool {
        self.is([Op::Send, Op::SendSlice])
    }

    /// The error for `rank` making this call where `peer` made `theirs`.
    #[cold]
    pub fn mismatch(self, rank: usize, peer: usize, theirs: Self) -> CommError {
        CommError::Mismatch(if self.to_string() == theirs.to_string() {
            format!("ranks {rank} and {peer} called {self} with different types or reductions")
        } else {
            format!(
                "rank {rank} called {self} but rank {peer} called {theirs}; \
                 all ranks must make the same calls in the same order"
            )
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES.get((self.0 & 15) as usize).unwrap_or(&"an unknown operation"))?;
        if self.is_broadcast() {
            write!(f, " from root {}", self.0 >> 4 & 0xf_ffff)?;
        }
        if !self.is_point_to_point() {
            write!(f, " (collective {})", self.0 >> 48)?;
        }
        Ok(())
    }
}

/// A digest of a type's name (FNV-1a), so that the bytes of one type are never read as another.
#[inline]
pub(super) fn type_digest<T>() -> u32 {
    std::any::type_name::<T>().bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x100_0193))
}
