//! Turns Ctrl-C and SIGTERM into the status of an interrupted job, with finished results written first.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::cli::exit::Status;

/// A process that has not stopped by then exits anyway: its output is blocked, or rank 0 was not signalled. This is
/// within the launcher's own grace.
const GRACE_SECONDS: u32 = 4;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// For rank 0 while it loads, when there is nothing to write.
pub fn exit_at_once() {
    handle(&[Signal::SIGINT, Signal::SIGTERM], exit);
}

/// For every rank: a batch system signals them all at once, and rank 0 needs the others to stop in order.
pub fn catch() {
    handle(&[Signal::SIGALRM], exit);
    handle(&[Signal::SIGINT, Signal::SIGTERM], note);
}

pub fn has_come() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

fn handle(signals: &[Signal], handler: extern "C" fn(libc::c_int)) {
    let action = SigAction::new(SigHandler::Handler(handler), SaFlags::SA_RESTART, SigSet::empty());
    for &signal in signals {
        // SAFETY: the handlers below only set a flag and call `alarm` or `_exit`, which is safe in one.
        let _ = unsafe { sigaction(signal, &action) };
    }
}

extern "C" fn note(_: libc::c_int) {
    if !INTERRUPTED.swap(true, Ordering::Relaxed) {
        nix::unistd::alarm::set(GRACE_SECONDS);
    }
}

extern "C" fn exit(_: libc::c_int) {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(Status::INTERRUPTED.0.into()) }
}
