//! The messages between the launcher and an agent.
//!
//! The agent first writes a line with its version. After that a frame is a little-endian `u32` length, postcard, and
//! a newline, without which `srun` would hold it back.

use std::ffi::OsString;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::network::Network;
use crate::status::Question;
use crate::{Cause, RankStatus};

/// Larger than any command line with its environment, and than any block of output.
const MAX_FRAME: usize = 64 << 20;

/// The most that a login may print before the agent starts.
const MAX_BANNER: usize = 1 << 20;

/// Starts the agent's first line in every release.
pub const GREETING: &str = "rankwise-agent ";

/// Ends that line. The protocol's number goes up with any change to the messages.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 2)");

/// How long a rank 0 that has clients may outlive a failed rank, to tell them.
pub const LAST_WORDS: Duration = Duration::from_secs(2);

/// How often each end of a remote stream shows that it is alive, when the other waits `patience` for that.
pub fn beat_interval(patience: Duration) -> Duration {
    (patience / 4).min(Duration::from_secs(1))
}

/// One node's part of a job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub job_id: String,
    /// How many times the job has been restarted.
    pub attempt: usize,
    /// `None` means the agent's own executable.
    pub program: Option<OsString>,
    pub args: Vec<OsString>,
    pub surroundings: Surroundings,
    pub n_ranks: usize,
    pub n_nodes: usize,
    /// The node's number in the job.
    pub node: usize,
    /// The ranks that it runs.
    pub ranks: Range<usize>,
    /// Rank 0's standard input, output and error.
    pub leader_streams: [Stream; 3],
    /// Whether rank 0 gets [`LAST_WORDS`] after another rank's failure.
    pub leader_drains: bool,
    /// The ranks' soft limit on open files, where the agent has inherited the launcher's raised one.
    pub file_limit: Option<u64>,
}

/// What an agent sets up for itself and its ranks.
#[derive(Debug, Serialize, Deserialize)]
pub struct Surroundings {
    /// Later values replace earlier ones.
    pub env: Vec<(OsString, OsString)>,
    pub directory: Option<OsString>,
    pub gpus: Option<Vec<usize>>,
    /// On a remote node, how long the launcher may be silent.
    pub patience: Option<Duration>,
}

/// Where one of a rank's standard streams leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Input is empty, and output goes to the launcher in whole lines.
    Usual,
    /// To a descriptor that the agent has inherited.
    Inherited(RawFd),
    /// To or from the launcher, as the bytes come.
    Relayed,
}

/// From the launcher to an agent. Closing the stream is the order to end everything.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The first order but for beats.
    Prepare(Box<Assignment>),
    /// Starts the ranks. Without `master`, the node is the only one.
    Start { master: Option<SocketAddr> },
    /// Bytes for rank 0's relayed input. None at all are its end.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Asks where the ranks are.
    Ask(Question),
    /// The launcher is alive.
    Beat,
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
    /// The ranks can start. The port is held for the job.
    Ready {
        port: u16,
        networks: Vec<Network>,
    },
    /// They cannot, for this reason.
    Refused(String),
    Started {
        rank: usize,
        pid: i32,
    },
    /// Whole lines, but for the last one if it is too long to hold or its stream has ended.
    Output {
        rank: usize,
        source: Source,
        #[serde(with = "serde_bytes")]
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
    /// Rank 0 has been given all input so far.
    WantsInput,
    Status(Question, Box<RankStatus>),
    /// The agent is alive.
    Beat,
    /// The last event: nothing runs on the node any more.
    Done {
        /// Whether that is because the stream of orders has closed.
        was_ordered: bool,
    },
}

/// `message` as one frame.
pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::new();
    encode(message, &mut frame);
    frame
}

/// Appends `message` to `stream` as one frame.
pub fn encode(message: &impl Serialize, stream: &mut Vec<u8>) {
    let start = stream.len();
    stream.extend([0; 4]);
    postcard::to_io(message, &mut *stream).expect("messages are plain data");
    let length = (stream.len() - start - 4) as u32;
    stream[start..start + 4].copy_from_slice(&length.to_le_bytes());
    stream.push(b'\n');
}

/// Cuts a stream into messages.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
    /// The length of the lines dropped before the greeting.
    banner: usize,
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
        let Some(frame) = rest.get(..=length) else { return Ok(None) };
        self.taken += 4 + frame.len();
        postcard::from_bytes(frame).map(Some).map_err(io::Error::other)
    }

    /// The agent's version, once it has arrived. What a login script has printed before it is dropped.
    pub fn take_greeting(&mut self) -> io::Result<Option<String>> {
        loop {
            let rest = &self.bytes[self.taken..];
            let end = rest.iter().position(|&byte| byte == b'\n');
            if self.banner + end.unwrap_or(rest.len()) > MAX_BANNER {
                return Err(io::Error::other(format!("over {} MiB came before it started", MAX_BANNER >> 20)));
            }
            let Some(line) = end.map(|end| &rest[..end]) else { return Ok(None) };
            self.taken += line.len() + 1;
            self.banner += line.len() + 1;
            if let Some(version) = line.strip_prefix(GREETING.as_bytes()) {
                return Ok(Some(String::from_utf8_lossy(version).into_owned()));
            }
        }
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
