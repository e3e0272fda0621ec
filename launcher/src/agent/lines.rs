//! Reads a rank's stream in whole lines, without blocking.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::process::read_once;

/// An unfinished line is passed on once it is this long.
const MAX_LINE: usize = 1 << 20;

/// By default, Linux lets a pipe grow no larger than this.
const MAX_PIPE: usize = 1 << 20;

pub struct LineReader {
    stream: File,
    open: bool,
    /// Whether bytes are passed on as they come.
    is_raw: bool,
    unfinished: Vec<u8>,
}

impl LineReader {
    pub fn new(stream: impl Into<OwnedFd>) -> nix::Result<Self> {
        let stream = File::from(stream.into());
        fcntl(&stream, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self { stream, open: true, is_raw: false, unfinished: Vec::new() })
    }

    /// Chooses not to wait for the ends of lines.
    pub fn raw(self, is_raw: bool) -> Self {
        Self { is_raw, ..self }
    }

    /// What to poll, until the stream ends.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.open.then(|| self.stream.as_fd())
    }

    /// The stream, for answering on a socket.
    pub fn stream(&self) -> &File {
        &self.stream
    }

    /// Reads once, and returns the lines that are now complete.
    pub fn read(&mut self) -> Vec<u8> {
        let searched = self.unfinished.len();
        self.fill();
        let end = match self.unfinished[searched..].iter().rposition(|&byte| byte == b'\n') {
            _ if self.is_raw => self.unfinished.len(),
            Some(newline) => searched + newline + 1,
            None if !self.open || self.unfinished.len() >= MAX_LINE => self.unfinished.len(),
            None => return Vec::new(),
        };
        let rest = self.unfinished.split_off(end);
        std::mem::replace(&mut self.unfinished, rest)
    }

    /// Returns all that has been written so far. A writer that goes on writing cannot hold this up.
    pub fn drain(&mut self) -> Vec<u8> {
        let limit = self.unfinished.len() + MAX_PIPE;
        while self.unfinished.len() < limit && self.fill() {}
        std::mem::take(&mut self.unfinished)
    }

    /// Returns whether any bytes came.
    fn fill(&mut self) -> bool {
        // A socket whose peer died with a reply unread ends with an error.
        let length = read_once(&mut self.stream, &mut self.unfinished).unwrap_or(Some(0));
        self.open &= length != Some(0);
        length > Some(0)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn half_a_line_waits_for_the_rest_or_the_end() {
        let (reader, mut writer) = std::io::pipe().unwrap();
        let mut lines = LineReader::new(reader).unwrap();
        writer.write_all(b"one\ntw").unwrap();
        assert_eq!(lines.read(), b"one\n");
        assert_eq!(lines.read(), b"");
        writer.write_all(b"o\nthree\nfo").unwrap();
        assert_eq!(lines.read(), b"two\nthree\n");
        drop(writer);
        assert_eq!(lines.read(), b"fo");
        assert!(lines.fd().is_none());
    }

    #[test]
    fn an_endless_line_is_passed_on_in_pieces() {
        let mut lines = LineReader::new(File::open("/dev/zero").unwrap()).unwrap();
        let piece = std::iter::repeat_with(|| lines.read()).find(|piece| !piece.is_empty()).unwrap();
        assert_eq!(piece.len(), MAX_LINE);
        assert_eq!(lines.drain().len(), MAX_PIPE);
    }
}
