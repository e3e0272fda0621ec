//! Starts one rank's process, with its variables and its channels to the agent.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Pid, getppid};

use super::lines::LineReader;
use crate::process::set_inherited;
use crate::wire::{Assignment, Source};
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
    pub channels: Vec<(Channel, LineReader)>,
}

/// What the ranks of a node have in common.
pub struct Spawner<'a> {
    pub assignment: &'a Assignment,
    pub master_port: u16,
    /// The user's limits on open files, which the agent has raised for itself.
    pub file_limit: (u64, u64),
}

impl Spawner<'_> {
    /// Starts rank `number`. Standard streams that are not given are `/dev/null` for input, and pipes for output.
    pub fn spawn(&self, number: usize, streams: [Option<OwnedFd>; 3]) -> Result<Rank, Cause> {
        self.try_spawn(number, streams).map_err(|error| Cause::Error {
            // As a shell reports them.
            status: if error.kind() == ErrorKind::NotFound { 127 } else { 126 },
            message: format!("cannot run {:?}: {error}", self.assignment.program),
        })
    }

    fn try_spawn(&self, number: usize, [stdin, stdout, stderr]: [Option<OwnedFd>; 3]) -> io::Result<Rank> {
        let Assignment { job_id, program, args, env, n_ranks, node, ranks, .. } = self.assignment;
        let (pmi, ranks_pmi) = UnixStream::pair()?;
        let (notes, ranks_notes) = io::pipe()?;
        set_inherited(&ranks_pmi, true)?;
        set_inherited(&ranks_notes, true)?;

        let numbers = [
            ("RANK", number),
            ("WORLD_SIZE", *n_ranks),
            ("LOCAL_RANK", number - ranks.start),
            ("LOCAL_WORLD_SIZE", ranks.len()),
            ("GROUP_RANK", *node),
            ("MASTER_PORT", self.master_port.into()),
            ("PMI_RANK", number),
            ("PMI_SIZE", *n_ranks),
        ];
        let mut command = Command::new(program);
        command
            .args(args)
            .envs(env.iter().cloned())
            .envs(numbers.map(|(name, value)| (name, value.to_string())))
            .env("MASTER_ADDR", "127.0.0.1")
            .env("PMI_FD", ranks_pmi.as_raw_fd().to_string())
            .env("RANKWISE_JOB", job_id)
            .env(reporter::VARIABLE, reporter::address(ranks_notes.as_fd())?)
            .stdin(stdin.map_or_else(Stdio::null, Stdio::from))
            .stdout(stdout.map_or_else(Stdio::piped, Stdio::from))
            .stderr(stderr.map_or_else(Stdio::piped, Stdio::from))
            .process_group(0);
        let (agent, file_limit) = (Pid::this(), self.file_limit);
        // SAFETY: `prepare` only makes system calls, which are safe between fork and exec.
        unsafe { command.pre_exec(move || prepare(agent, file_limit)) };
        let mut child = command.spawn()?;

        let streams = [
            (Channel::Output(Source::Stdout), child.stdout.take().map(OwnedFd::from)),
            (Channel::Output(Source::Stderr), child.stderr.take().map(OwnedFd::from)),
            (Channel::Pmi, Some(pmi.into())),
            (Channel::Notes, Some(notes.into())),
        ];
        let mut channels = Vec::new();
        for (channel, stream) in streams {
            channels.extend(stream.map(LineReader::new).transpose()?.map(|reader| (channel, reader)));
        }
        Ok(Rank { number, pid: Some(Pid::from_raw(child.id() as i32)), failed: false, channels })
    }
}

/// Ties the new process's life to the agent's, and undoes the agent's own settings.
fn prepare(agent: Pid, (soft, hard): (u64, u64)) -> io::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != agent {
        return Err(ErrorKind::BrokenPipe.into());
    }
    // A shell script starts its background commands with SIGINT ignored, which would defeat forwarding it.
    // SAFETY: the default action runs no code in this process.
    unsafe { signal(Signal::SIGINT, SigHandler::SigDfl) }?;
    SigSet::empty().thread_set_mask()?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?)
}
