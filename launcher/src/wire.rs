//! The messages between the launcher and an agent. A frame is a little-endian `u32` length, then postcard.

use std::ffi::OsString;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::RawFd;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Cause;

/// Larger than any command line with its environment, and than any block of output.
const MAX_FRAME: usize = 64 << 20;

/// One node's part of a job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub job_id: String,
    pub program: OsString,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub n_ranks: usize,
    /// The node's number in the job.
    pub node: usize,
    /// The ranks that it runs.
    pub ranks: Range<usize>,
    /// Descriptors that the agent has inherited, to be rank 0's standard input, output and error.
    pub leader_streams: [Option<RawFd>; 3],
}

/// From the launcher to an agent. Closing the stream is the order to end everything.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Always the first order.
    Start(Assignment),
    /// The answer to a rank's PMI-1 request.
    Pmi { rank: usize, reply: String },
    /// Sends a signal to the process groups of some ranks.
    Signal { signal: i32, ranks: Range<usize> },
    /// Fails a rank for a cause that only the launcher can see.
    Fail { rank: usize, cause: Cause },
    /// From now on, one rank's failure leaves the others to finish.
    WindDown,
}

/// Where a piece of a rank's output came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Stdout,
    Stderr,
    /// Its [`Reporter`](crate::Reporter).
    Log,
}

/// From an agent to the launcher. A rank's output always precedes the news of its end.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Started {
        rank: usize,
        pid: i32,
    },
    /// Whole lines, but for the last one if it is too long to hold or its stream has ended.
    Output {
        rank: usize,
        source: Source,
        text: Vec<u8>,
    },
    Pmi {
        rank: usize,
        request: String,
    },
    /// Sent at most once for a rank, and never for one that the agent itself has killed.
    Failed {
        rank: usize,
        cause: Cause,
    },
    /// The rank has exited with status 0.
    Succeeded {
        rank: usize,
    },
    /// The agent itself got SIGINT or SIGTERM.
    Interrupted {
        signal: i32,
    },
}

/// Appends `message` to `stream` as one frame.
pub fn encode(message: &impl Serialize, stream: &mut Vec<u8>) {
    let start = stream.len();
    stream.extend([0; 4]);
    postcard::to_io(message, &mut *stream).expect("messages are plain data");
    let length = (stream.len() - start - 4) as u32;
    stream[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// Cuts a stream into messages.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
}

impl Inbox {
    /// Reads once from `stream`. Returns whether it is still open.
    pub fn fill(&mut self, stream: &mut impl Read) -> io::Result<bool> {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        Ok(crate::process::read_once(stream, &mut self.bytes)? != Some(0))
    }

    /// The next message, if all of it has arrived.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((length, rest)) = self.bytes[self.taken..].split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > MAX_FRAME {
            return Err(io::Error::other("the stream is not in the launcher's protocol"));
        }
        let Some(frame) = rest.get(..length) else { return Ok(None) };
        self.taken += 4 + length;
        postcard::from_bytes(frame).map(Some).map_err(io::Error::other)
    }

    /// Waits for the next message of a blocking stream. `None` when it has closed.
    pub fn receive<T: DeserializeOwned>(&mut self, stream: &mut impl Read) -> io::Result<Option<T>> {
        loop {
            let message = self.take()?;
            if message.is_some() || !self.fill(stream)? {
                return Ok(message);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_a_cut_at_any_byte() {
        let events =
            [Event::Output { rank: 300, source: Source::Log, text: vec![0, 255, 10] }, Event::Succeeded { rank: 1 }];
        let mut bytes = Vec::new();
        events.iter().for_each(|event| encode(event, &mut bytes));
        for cut in 1..bytes.len() {
            let mut stream = bytes[..cut].chain(&bytes[cut..]);
            let mut inbox = Inbox::default();
            let received: Vec<Event> = std::iter::from_fn(|| inbox.receive(&mut stream).unwrap()).collect();
            assert_eq!(received, events);
        }
    }

    #[test]
    fn text_is_refused_before_its_supposed_length_arrives() {
        assert!(Inbox::default().receive::<Event>(&mut &b"Welcome to the cluster\n"[..]).is_err());
    }
}
