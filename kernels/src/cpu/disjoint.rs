//! A slice that several threads write, each in its own places.

use std::marker::PhantomData;

/// A mutable slice that can be shared between threads.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands out mutable references that don't overlap, which is sending the elements.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), borrow: PhantomData }
    }

    /// Where an element is, for prefetching.
    #[inline(always)]
    pub(crate) fn address(&self, index: usize) -> *const T {
        self.start.wrapping_add(index)
    }

    /// The `len` elements from `start`.
    ///
    /// # Safety
    /// No other slice that overlaps them is in use while the result is.
    #[inline(always)]
    pub(crate) unsafe fn slice(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range is inside the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
