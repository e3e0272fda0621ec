//! A node's shared memory: one `memfd`, from which every group takes a region.
//!
//! A split therefore passes an offset and no descriptor. The file has no name, so it ends with its last holder.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::comm::error::{CommError, OrSystem, Result};
use crate::comm::retry;

/// A multiple of every page size.
const GRAIN: usize = 64 << 10;
/// A region starts with the count of members that have dropped it.
const REGION_HEADER: usize = 128;

/// The file. Its first word counts the bytes given out.
pub struct Arena {
    file: File,
    header: MmapRaw,
}

impl Arena {
    /// Where the first region starts.
    pub const FIRST: u64 = GRAIN as u64;

    pub fn create() -> Result<Self> {
        let file = File::from(memfd_create(c"rankwise", MFdFlags::MFD_CLOEXEC).or_system("create shared memory")?);
        file.set_len(Self::FIRST).or_system("size shared memory")?;
        Self::open(file.into())
    }

    pub fn open(fd: OwnedFd) -> Result<Self> {
        let file = File::from(fd);
        let header = MmapOptions::new().len(GRAIN).map_raw(&file).or_system("map shared memory")?;
        Ok(Self { file, header })
    }

    /// Sets aside a zeroed region, which takes memory only as it is touched, and returns its offset.
    pub fn allocate(&self, len: usize) -> Result<u64> {
        let len = padded(len) as u64;
        let offset = Self::FIRST + first_word(&self.header).fetch_add(len, Ordering::Relaxed);
        // Unlike truncation, this never shrinks a file that another rank has just grown.
        retry(|| fallocate(&self.file, FallocateFlags::empty(), (offset + len - 1) as i64, 1))
            .or_system("grow shared memory")?;
        Ok(offset)
    }

    /// Maps a region for one of the `members` that share it.
    pub fn map(self: &Arc<Self>, offset: u64, len: usize, members: usize) -> Result<Region> {
        let len = padded(len);
        if self.file.metadata().or_system("inspect shared memory")?.len() < offset.saturating_add(len as u64) {
            return Err(CommError::Mismatch("the ranks of a node disagree on their shared memory".into()));
        }
        let map = MmapOptions::new().offset(offset).len(len).map_raw(&self.file).or_system("map shared memory")?;
        Ok(Region { arena: self.clone(), map, offset, members: members as u64 })
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// One member's mapping of a group's memory. The last to be dropped frees the pages.
pub struct Region {
    arena: Arc<Arena>,
    map: MmapRaw,
    offset: u64,
    members: u64,
}

impl Region {
    /// The address of `len` bytes at `offset`. Offset 0 is aligned to 128.
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(REGION_HEADER + offset + len <= self.map.len());
        self.map.as_mut_ptr().wrapping_add(REGION_HEADER + offset)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if first_word(&self.map).fetch_add(1, Ordering::AcqRel) + 1 == self.members {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            // If this fails, the pages are freed with the file.
            let _ = fallocate(&self.arena.file, punch, self.offset as i64, self.map.len() as i64);
        }
    }
}

fn padded(len: usize) -> usize {
    (REGION_HEADER + len).next_multiple_of(GRAIN)
}

fn first_word(map: &MmapRaw) -> &AtomicU64 {
    // SAFETY: a mapping is page-aligned and not empty, and every process uses its first word only as this atomic.
    unsafe { AtomicU64::from_ptr(map.as_mut_ptr().cast()) }
}
