//! Turns Ctrl-C and SIGTERM into a request to stop, so that finished results are written first.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// A process that has not stopped by then, such as one whose output is blocked, ends with SIGALRM.
const GRACE_SECONDS: u32 = 10;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn note(_: libc::c_int) {
    if !INTERRUPTED.swap(true, Ordering::Relaxed) {
        nix::unistd::alarm::set(GRACE_SECONDS);
    }
}

/// Every rank calls this: a batch system signals them all at once, and rank 0 needs the others to stop in order.
/// Rank 0 calls it only once it has loaded, so until then a signal ends it, and with it the job, at once.
pub fn catch() {
    let action = SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: the handler only sets a flag and calls `alarm`, which is safe in one.
        let _ = unsafe { sigaction(signal, &action) };
    }
}

pub fn has_come() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}
