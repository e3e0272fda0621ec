//! Rank 0's standard input, when it comes through the launcher. One block is under way at a time.

use std::io::PipeWriter;
use std::os::fd::{AsFd, BorrowedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::process;

#[derive(Default)]
pub struct Input {
    pipe: Option<PipeWriter>,
    unwritten: Vec<u8>,
    has_ended: bool,
    /// Whether the launcher has been asked for the next block.
    has_asked: bool,
}

impl Input {
    pub fn attach(&mut self, pipe: PipeWriter) -> nix::Result<()> {
        fcntl(self.pipe.insert(pipe), FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)
    }

    /// Takes a block from the launcher. An empty one is the end.
    pub fn add(&mut self, block: Vec<u8>) {
        (self.has_ended, self.has_asked) = (block.is_empty(), false);
        self.unwritten.extend(block);
    }

    /// The pipe, while bytes wait for room in it.
    pub fn blocked(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().filter(|_| !self.unwritten.is_empty()).map(AsFd::as_fd)
    }

    /// Writes what the rank has room for, and returns whether to ask for more.
    pub fn feed(&mut self) -> bool {
        let Some(pipe) = &mut self.pipe else { return false };
        if process::write_once(pipe, &mut self.unwritten).is_err() || (self.unwritten.is_empty() && self.has_ended) {
            self.pipe = None;
        }
        self.pipe.is_some() && self.unwritten.is_empty() && !std::mem::replace(&mut self.has_asked, true)
    }
}
