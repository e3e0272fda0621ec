//! A futex that costs its ringer one load while nobody sleeps.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::comm::wait::NAP;

/// A count of rings, odd while someone sleeps. It lives in shared memory, on a cache line of its own.
#[repr(C, align(128))]
pub struct Bell(AtomicU32);

impl Bell {
    /// Wakes the sleepers. Call it after the store that they wait for.
    ///
    /// There is no fence between that store and this load, as one would stall every message for a cache miss. So a
    /// sleeper that announces itself at the same instant can be missed. It covers that by watching for the store a
    /// little longer, and in the worst case finds it after its nap.
    #[inline]
    pub fn ring(&self) {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
        let count = self.0.load(Ordering::Relaxed);
        if count & 1 == 1 {
            self.wake(count);
        }
    }

    #[cold]
    fn wake(&self, count: u32) {
        if self.0.compare_exchange(count, count.wrapping_add(1), Ordering::SeqCst, Ordering::Relaxed).is_ok() {
            self.futex(libc::FUTEX_WAKE, i32::MAX as u32);
        }
    }

    /// Sleeps until the bell rings or a nap is over, unless `ready` comes true first.
    pub fn sleep(&self, ready: impl Fn() -> bool) {
        let count = self.0.fetch_or(1, Ordering::SeqCst) | 1;
        for _ in 0..32 {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        self.futex(libc::FUTEX_WAIT, count);
    }

    fn futex(&self, op: i32, value: u32) {
        let nap = libc::timespec { tv_sec: 0, tv_nsec: NAP.subsec_nanos().into() };
        // SAFETY: the word and the timeout outlive the call. Every way it can end is a reason to look again.
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), op, value, &raw const nap) };
    }
}
