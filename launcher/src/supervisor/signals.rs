//! Takes the signals that the launcher passes on.

use std::sync::mpsc::SyncSender;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use super::Input;

/// SIGHUP keeps its inherited action, so `nohup` works. If it kills the launcher, the agents end the ranks.
const FORWARDED: [Signal; 6] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGTSTP, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGWINCH];

/// Blocks the forwarded signals on this thread, and on those it starts, until dropped.
pub struct Signals {
    before: SigSet,
}

impl Signals {
    pub fn block() -> nix::Result<Self> {
        Ok(Self { before: SigSet::from_iter(FORWARDED).thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }

    pub(super) fn forward(supervisor: &SyncSender<Input>) {
        while SigSet::from_iter(FORWARDED).wait().is_ok_and(|it| supervisor.send(Input::Signal(it as i32)).is_ok()) {}
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let _ = self.before.thread_set_mask();
    }
}
