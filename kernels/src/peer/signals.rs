//! The words of host memory through which a thread watches over waiting kernels.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::cuda::{Device, DevicePtr, Pinned, Result};

/// The places of the fields of the kernels' `Signals`.
const GIVE_UP: usize = 0;
const LATE: usize = 1;

/// What one rank's exchanges and its host tell each other. Any thread may use it, and no use calls the driver.
pub struct Signals(Pinned<u32>);

// SAFETY: the memory is accessed only atomically.
unsafe impl Sync for Signals {}

impl Signals {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self(Pinned::zeroed(device, 2)?))
    }

    pub(super) fn ptr(&self) -> DevicePtr<u32> {
        self.0.ptr()
    }

    /// Ends every wait, now and later. Exchanges then leave garbage, and send nothing more.
    pub fn give_up(&self) {
        self.word(GIVE_UP).store(1, Ordering::SeqCst);
    }

    /// A rank that has kept this one waiting past the deadline. Unless told to give up, the kernel will trap.
    pub fn late_rank(&self) -> Option<usize> {
        (self.word(LATE).load(Ordering::Relaxed) as usize).checked_sub(1)
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the address is the host's too, is aligned and lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.ptr().at(index).address() as *mut u32) }
    }
}
