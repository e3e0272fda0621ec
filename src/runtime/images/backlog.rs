//! The bound on decoded images that wait for the encoder.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use crate::runtime::RequestError;
use crate::sync::lock;

/// No more is decoded while this many bytes of pixels wait for the encoder.
const MOST_WAITING_BYTES: usize = 512 << 20;

/// What becomes of a request whose images would have to be decoded while the backlog is full.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenFull {
    Wait,
    Refuse,
}

/// The bytes of pixels that wait for the encoder.
pub(super) struct Backlog {
    bytes: Mutex<usize>,
    shrunk: Condvar,
    when_full: WhenFull,
}

/// One request's part of the backlog.
pub(super) struct Room(Arc<Backlog>, usize);

impl Backlog {
    pub fn new(when_full: WhenFull) -> Arc<Self> {
        Arc::new(Self { bytes: Mutex::default(), shrunk: Condvar::new(), when_full })
    }

    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Room, RequestError> {
        let is_full = |waiting: &mut usize| bytes > 0 && *waiting >= MOST_WAITING_BYTES;
        let mut waiting = lock(&self.bytes);
        if self.when_full == WhenFull::Refuse && is_full(&mut waiting) {
            return Err(RequestError::Overloaded);
        }
        *self.shrunk.wait_while(waiting, is_full).unwrap_or_else(PoisonError::into_inner) += bytes;
        Ok(Room(self.clone(), bytes))
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        *lock(&self.0.bytes) -= self.1;
        self.0.shrunk.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full(when_full: WhenFull) -> (Arc<Backlog>, Room) {
        let backlog = Backlog::new(when_full);
        (backlog.clone(), backlog.reserve(MOST_WAITING_BYTES).unwrap())
    }

    #[test]
    fn a_full_backlog_refuses_only_what_needs_decoding() {
        let (backlog, room) = full(WhenFull::Refuse);
        assert!(matches!(backlog.reserve(1), Err(RequestError::Overloaded)));
        assert!(backlog.reserve(0).is_ok());
        drop(room);
        assert!(backlog.reserve(1).is_ok());
    }

    #[test]
    fn a_caller_that_waits_gets_the_room_that_is_freed() {
        let (backlog, room) = full(WhenFull::Wait);
        let waiting = std::thread::spawn(move || backlog.reserve(7).map(|room| *lock(&room.0.bytes)));
        drop(room);
        assert_eq!(waiting.join().unwrap().unwrap(), 7);
    }
}
