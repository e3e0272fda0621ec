//! The launcher's standard input, on its way to rank 0. A restarted job reads it from the start, or not at all.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::mpsc::SyncSender;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Whence, lseek};

use super::Input;

pub struct Stdin {
    is_relayed: bool,
    /// Where the job began to read, if the input is a file.
    start: Option<i64>,
    /// The thread that reads the next block of a pipe or a terminal.
    reader: Option<JoinHandle<()>>,
    is_used: bool,
}

impl Stdin {
    pub fn new(is_remote: bool, may_restart: bool) -> Self {
        let start = lseek(io::stdin(), 0, Whence::SeekCur).ok().filter(|_| !io::stdin().is_terminal());
        // Only by passing a pipe on itself does the launcher know whether anything was taken from it.
        let is_relayed = is_remote || (may_restart && start.is_none() && !io::stdin().is_terminal());
        Self { is_relayed, start, reader: None, is_used: false }
    }

    /// Whether the bytes pass through the launcher. If not, rank 0 inherits the stream.
    pub fn is_relayed(&self) -> bool {
        self.is_relayed
    }

    /// Returns the next block of a file at once. Any other input's comes to `supervisor` when there is one.
    pub(super) fn request(&mut self, supervisor: &SyncSender<Input>) -> Option<Vec<u8>> {
        if self.start.is_some() {
            return Some(read_block());
        }
        if self.reader.is_none() {
            let supervisor = supervisor.clone();
            self.reader = Some(std::thread::spawn(move || {
                // In the background, reading the terminal then fails, and does not stop the launcher.
                let _ = SigSet::from(Signal::SIGTTIN).thread_block();
                let _ = supervisor.send(Input::Stdin(read_block()));
            }));
        }
        None
    }

    /// Notes that a requested block has come.
    pub fn received(&mut self, block: &[u8]) {
        self.reader = None;
        self.is_used |= !block.is_empty();
    }

    /// Goes back to the start for another attempt, and returns whether that could be done.
    pub fn rewind(&mut self) -> bool {
        match self.start {
            Some(start) => lseek(io::stdin(), start, Whence::SeekSet).is_ok(),
            None => !self.is_used || io::stdin().is_terminal(),
        }
    }
}

/// Empty at the end of the input.
fn read_block() -> Vec<u8> {
    let (stdin, mut block) = (io::stdin(), vec![0; 64 << 10]);
    loop {
        match nix::unistd::read(stdin.as_fd(), &mut block) {
            Err(Errno::EIO) if stdin.is_terminal() => std::thread::sleep(Duration::from_millis(200)),
            Err(Errno::EAGAIN | Errno::EINTR) => std::thread::sleep(Duration::from_millis(10)),
            read => {
                block.truncate(read.unwrap_or(0));
                return block;
            }
        }
    }
}
