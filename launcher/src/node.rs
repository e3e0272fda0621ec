//! The launcher's end of one node: its agent's process and stream of orders.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{Pid, dup};

use crate::error::During;
use crate::wire::{self, Order};
use crate::{AGENT_SUBCOMMAND, Console, Error, process};

/// An agent on this machine. Dropping it orders the end of its ranks.
pub struct Node {
    host: String,
    agent: Child,
    /// The numbers under which the agent has inherited our standard streams.
    pub leader_streams: [Option<RawFd>; 3],
    /// Children that this process had before the job, such as a shell's `>(tee file)`.
    strangers: Vec<Pid>,
}

impl Node {
    /// Starts the agent, and returns it with its stream of events.
    pub fn start_local(host: &str, console: Console) -> io::Result<(Self, ChildStdout)> {
        // If the agent is killed, what its ranks had started comes to this process.
        nix::sys::prctl::set_child_subreaper(true)?;
        // An inherited "ignore" would discard the exit statuses of the agent and its ranks.
        // SAFETY: the default action runs no code in this process.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let strangers = process::children();

        let streams: [Option<OwnedFd>; 3] = match console {
            Console::Tagged => [Some(dup(io::stdin())?), None, None],
            Console::Leader => [Some(dup(io::stdin())?), Some(dup(io::stdout())?), Some(dup(io::stderr())?)],
        };
        let mut command = Command::new(std::env::current_exe()?);
        let mut agent = command.arg(AGENT_SUBCOMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let events = agent.stdout.take().expect("it is piped");
        let leader_streams = streams.map(|fd| fd.map(|fd| fd.as_raw_fd()));
        Ok((Self { host: host.into(), agent, leader_streams, strangers }, events))
    }

    /// Sends an order. An agent that is gone is noticed by the end of its events, not here.
    pub fn send(&mut self, order: &Order) {
        if let Some(orders) = &mut self.agent.stdin {
            let mut frame = Vec::new();
            wire::encode(order, &mut frame);
            let _ = orders.write_all(&frame);
        }
    }

    /// Makes the agent kill whatever still runs.
    pub fn end(&mut self) {
        self.agent.stdin = None;
    }

    /// Ends the agent and waits for it. If it died instead, ends what it has left behind.
    pub fn finish(&mut self) -> Result<(), Error> {
        let status = self.agent.wait().during("wait for the node agent")?;
        if status.success() {
            return Ok(());
        }
        process::end_descendants(&self.strangers);
        Err(Error::AgentDied { host: self.host.clone(), status })
    }
}
