//! Leaves the worlds that are still open when the process exits with status 0.
//!
//! `process::exit` and other threads' handles run no destructors. Without this, a rank that finished first would look
//! dead to those still completing the last collective. Any other exit is a death.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use super::control::Control;
use crate::sync::lock;

/// Each with the process that opened it, since a forked child must not speak for its parent.
static OPEN: Mutex<Vec<(u32, Weak<Control>)>> = Mutex::new(Vec::new());

static FAILED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Runs `handler` with the status when the process exits, before the handlers that were added earlier.
pub fn add_handler(handler: extern "C" fn(c_int, *mut c_void)) {
    // SAFETY: the handler is a function of this program, and ignores the argument.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

pub fn leave_on_exit(control: &Arc<Control>) {
    static ADDED: Once = Once::new();
    ADDED.call_once(|| add_handler(at_exit));
    let mut open = lock(&OPEN);
    open.retain(|(_, control)| control.strong_count() > 0);
    open.push((std::process::id(), Arc::downgrade(control)));
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    if status == 0 {
        leave_all();
    }
}

pub fn note_failure() {
    FAILED.store(true, Ordering::Relaxed);
}

/// Returns whether no world of this process has ever failed.
pub fn leave_all() -> bool {
    let open = lock(&OPEN);
    let ours = open.iter().filter(|(process, _)| *process == std::process::id());
    ours.filter_map(|(_, control)| control.upgrade()).for_each(|control| control.close());
    !FAILED.load(Ordering::Relaxed)
}
