//! Aligned memory: buffers for activations, and lazily backed regions for weights and the KV cache.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use memmap2::{Advice, MmapOptions, MmapRaw};

use super::ThreadPool;
use super::simd::{LANES, Lanes};

const HUGE_PAGE: usize = 2 << 20;
/// The least that an arena maps at once, in bytes.
const CHUNK: usize = 256 << 20;
/// The most huge pages that an arena backs before they are asked for.
const MAX_BACKED_AHEAD: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line(Lanes);

/// Floats that start on a cache line. It keeps its memory when it shrinks, so a steady workload allocates nothing.
#[derive(Default)]
pub struct Floats {
    lines: Vec<Line>,
    len: usize,
}

impl Floats {
    /// Sets the length. Values that it had no place for before are arbitrary.
    pub fn resize(&mut self, len: usize) {
        if self.lines.len() * LANES < len {
            self.lines.resize(len.div_ceil(LANES), Line::zeroed());
        }
        self.len = len;
    }

    /// Sets the length to `count` vectors, and returns them.
    pub(crate) fn vectors(&mut self, count: usize) -> &mut [Lanes] {
        self.resize(count * LANES);
        self.as_chunks_mut().0
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Floats {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

/// Hands out regions side by side, so that matrices smaller than a huge page still lie in huge pages.
#[derive(Default)]
pub(crate) struct Arena {
    chunk: Option<Arc<MmapRaw>>,
    used: usize,
    /// The huge pages of the chunk that are backed.
    backed: usize,
}

/// Zeroed words that start on a cache line, and cost no memory until they are written.
pub(crate) struct Region {
    chunk: Arc<MmapRaw>,
    offset: usize,
    words: usize,
}

impl Arena {
    pub(crate) fn take(&mut self, words: usize) -> io::Result<Region> {
        let bytes = (words * size_of::<f32>()).next_multiple_of(size_of::<Line>());
        let chunk = match &self.chunk {
            Some(chunk) if bytes <= chunk.len() - self.used => chunk,
            _ => {
                let map = MmapOptions::new()
                    .len(bytes.max(CHUNK).next_multiple_of(HUGE_PAGE))
                    .no_reserve_swap()
                    .map_anon()?;
                // Only a hint: a kernel without huge pages refuses it.
                let _ = map.advise(Advice::HugePage);
                (self.used, self.backed) = (0, 0);
                self.chunk.insert(Arc::new(map.into()))
            }
        };
        let region = Region { chunk: Arc::clone(chunk), offset: self.used, words };
        self.used += bytes;
        Ok(region)
    }

    /// Backs what has been taken, a huge page to a thread. Threads that fault on the same one would each clear a page.
    pub(crate) fn back(&mut self, pool: &ThreadPool) {
        let Some(chunk) = &self.chunk else { return };
        let missing = self.used.div_ceil(HUGE_PAGE).saturating_sub(self.backed);
        let pages =
            missing.next_multiple_of(pool.threads().min(MAX_BACKED_AHEAD)).min(chunk.len() / HUGE_PAGE - self.backed);
        // If the kernel is too old for this, the first write backs the page.
        pool.run(pages, |page| {
            _ = chunk.advise_range(Advice::PopulateWrite, (self.backed + page) * HUGE_PAGE, HUGE_PAGE)
        });
        self.backed += pages;
    }
}

impl Deref for Region {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        // SAFETY: the arena gave these aligned, initialized bytes of the mapping to this region alone.
        unsafe { std::slice::from_raw_parts(self.chunk.as_ptr().add(self.offset).cast(), self.words) }
    }
}

impl DerefMut for Region {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as in `deref`, and the region is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.chunk.as_mut_ptr().add(self.offset).cast(), self.words) }
    }
}
