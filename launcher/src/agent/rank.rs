//! Starts one rank's process, with its variables and its channels to the agent.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use nix::unistd::Pid;

use super::lines::LineReader;
use super::spawn::Program;
use crate::process::set_inherited;
use crate::wire::{Assignment, Source, Stream};
use crate::{Cause, reporter};

/// What a stream from a rank carries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Channel {
    Output(Source),
    Pmi,
    Notes,
}

/// A rank as its agent sees it.
pub struct Rank {
    pub number: usize,
    /// Also the id of its process group. `None` once reaped.
    pub pid: Option<Pid>,
    /// Whether its failure has been reported.
    pub failed: bool,
    /// Whether it answers questions about its status.
    pub listens: bool,
    pub channels: Vec<(Channel, LineReader)>,
}

impl Rank {
    /// Writes a line to a socket. Both go in lock-step, so there is room unless the rank is gone or stuck.
    pub fn tell(&self, channel: Channel, line: &str) {
        for (_, reader) in self.channels.iter().filter(|it| it.0 == channel) {
            let _ = reader.stream().write_all(line.as_bytes());
        }
    }
}

/// What the ranks of a node have in common.
pub struct Spawner<'a> {
    assignment: &'a Assignment,
    master: SocketAddr,
    name: OsString,
    program: Program,
    /// The agent's variables: each name, and its `NAME=value`.
    env: Vec<(OsString, CString)>,
    null: File,
}

impl<'a> Spawner<'a> {
    pub fn new(assignment: &'a Assignment, master: SocketAddr) -> io::Result<Self> {
        let name = assignment.program.clone().map_or_else(|| std::env::current_exe().map(Into::into), Ok)?;
        let argv = [&name].into_iter().chain(&assignment.args).map(|arg| CString::new(arg.as_bytes()));
        let program = Program::new(argv.collect::<Result<_, _>>()?, assignment.file_limit)?;
        let env =
            std::env::vars_os().map(|(name, value)| Ok((name.clone(), entry(name.as_bytes(), value.as_bytes())?)));
        let env = env.collect::<io::Result<_>>()?;
        Ok(Self { assignment, master, name, program, env, null: File::open("/dev/null")? })
    }

    /// Starts rank `number`, which is done once. Also returns the pipe to its input, if that is relayed.
    pub fn spawn(&mut self, number: usize) -> Result<(Rank, Option<PipeWriter>), Cause> {
        self.try_spawn(number).map_err(|error| Cause::Error {
            // As a shell reports them.
            status: if error.kind() == ErrorKind::NotFound { 127 } else { 126 },
            message: format!("cannot run {:?}: {error}", self.name),
        })
    }

    fn try_spawn(&mut self, number: usize) -> io::Result<(Rank, Option<PipeWriter>)> {
        let streams = if number == 0 { self.assignment.leader_streams } else { [Stream::Usual; 3] };
        let (mut channels, mut input, mut stdio) = (Vec::new(), None, Vec::new());
        for (stream, source) in streams.into_iter().zip([None, Some(Source::Stdout), Some(Source::Stderr)]) {
            stdio.push(match (stream, source) {
                (Stream::Inherited(fd), _) => {
                    // SAFETY: the launcher left this descriptor open for this process, which takes it only here.
                    let inherited = unsafe { OwnedFd::from_raw_fd(fd) };
                    set_inherited(&inherited, false)?;
                    inherited
                }
                (Stream::Usual, None) => self.null.try_clone()?.into(),
                (Stream::Relayed, None) => {
                    let (reader, writer) = io::pipe()?;
                    input = Some(writer);
                    reader.into()
                }
                (_, Some(source)) => {
                    let (reader, writer) = io::pipe()?;
                    channels.push((Channel::Output(source), LineReader::new(reader)?.raw(stream == Stream::Relayed)));
                    writer.into()
                }
            });
        }
        let ((pmi, ranks_pmi), (notes, ranks_notes)) = (UnixStream::pair()?, UnixStream::pair()?);
        channels.extend([(Channel::Pmi, LineReader::new(pmi)?), (Channel::Notes, LineReader::new(notes)?)]);

        let Assignment { job_id, attempt, n_ranks, n_nodes, node, ranks, .. } = self.assignment;
        let variables = [
            ("RANK", number.to_string()),
            ("WORLD_SIZE", n_ranks.to_string()),
            ("LOCAL_RANK", (number - ranks.start).to_string()),
            ("LOCAL_WORLD_SIZE", ranks.len().to_string()),
            ("GROUP_RANK", node.to_string()),
            ("GROUP_WORLD_SIZE", n_nodes.to_string()),
            ("MASTER_ADDR", self.master.ip().to_string()),
            ("MASTER_PORT", self.master.port().to_string()),
            ("TORCHELASTIC_RESTART_COUNT", attempt.to_string()),
            ("PMI_RANK", number.to_string()),
            ("PMI_SIZE", n_ranks.to_string()),
            ("PMI_FD", ranks_pmi.as_raw_fd().to_string()),
            ("RANKWISE_JOB", job_id.clone()),
            ("RANKWISE_ATTEMPT", attempt.to_string()),
            (reporter::VARIABLE, reporter::address(ranks_notes.as_fd())?),
        ];
        let own = variables.iter().map(|(name, value)| entry(name.as_bytes(), value.as_bytes()));
        let own = own.collect::<io::Result<Vec<_>>>()?;
        let shared = self.env.iter().filter(|(name, _)| variables.iter().all(|it| name != it.0)).map(|it| &it.1);
        let stdio = std::array::from_fn(|index| stdio[index].as_fd());
        let pid = self.program.spawn(shared.chain(&own), stdio, [ranks_pmi.as_fd(), ranks_notes.as_fd()])?;
        Ok((Rank { number, pid: Some(pid), failed: false, listens: false, channels }, input))
    }
}

fn entry(name: &[u8], value: &[u8]) -> io::Result<CString> {
    Ok(CString::new([name, value].join(&b'='))?)
}
