//! How the agent follows its ranks: what they write, how they end, and what it can say of them.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::Agent;
use super::rank::Channel;
use crate::reporter::Note;
use crate::status::{self, Question};
use crate::wire::{self, Event, Source};
use crate::{Cause, RankStatus, process};

/// How long the true cause has to show itself once a rank has lost a peer. A dying process closes its sockets well
/// before it can be reaped, above all when it has a GPU to release.
const LOST_PEER_GRACE: Duration = Duration::from_secs(2);

impl Agent<'_> {
    /// Answers with what can be seen of a rank from outside, and asks the rank itself if it can say more.
    pub(super) fn ask(&mut self, index: usize, question: &Question) {
        let mut status = self.status(index);
        status.is_pending = self.ranks[index].listens && status.is_running();
        if status.is_pending {
            self.ranks[index]
                .tell(Channel::Notes, &(serde_json::to_string(question).expect("it is plain data") + "\n"));
        } else if let Some(pid) = self.ranks[index].pid.filter(|_| question.stacks) {
            status.progress.stacks = status::kernel_stacks(pid);
        }
        self.send(Event::Status(question.clone(), status.into()));
    }

    fn status(&self, index: usize) -> RankStatus {
        RankStatus::of(self.ranks[index].number, self.assignment.n_ranks, self.ranks[index].pid)
    }

    pub(super) fn take_signals(&mut self) -> io::Result<()> {
        while let Some(info) = self.signals.read_signal()? {
            if info.ssi_signo == Signal::SIGHUP as u32 {
                return Err(io::Error::other("the node agent got SIGHUP, or its parent was killed"));
            } else if info.ssi_signo != Signal::SIGCHLD as u32 {
                self.winding_down = true;
                self.send(Event::Interrupted { signal: info.ssi_signo as i32 });
            }
        }
        let mut ended: Vec<_> = std::iter::from_fn(reap).collect();
        // Among ranks found dead together, one that was killed took the others with it.
        ended.sort_by_key(|(_, status)| status.signal().is_none());
        for (pid, status) in ended {
            let Some(index) = self.ranks.iter().position(|rank| rank.pid == Some(pid)) else { continue };
            self.ranks[index].pid = None;
            self.drain(index, |_| true);
            match (status.code(), status.signal()) {
                (Some(0), _) => self.send(Event::Succeeded { rank: self.ranks[index].number }),
                (Some(code), _) => self.fail(index, Cause::Exited(code as u8)),
                (None, signal) => self.fail(index, Cause::Killed(signal.unwrap_or_default())),
            }
        }
        Ok(())
    }

    pub(super) fn relay(&mut self, index: usize, channel: Channel, text: Vec<u8>) {
        let rank = self.ranks[index].number;
        match channel {
            _ if text.is_empty() => {}
            Channel::Output(source) => self.send(Event::Output { rank, source, text }),
            Channel::Pmi => {
                String::from_utf8_lossy(&text)
                    .lines()
                    .for_each(|it| self.send(Event::Pmi { rank, request: it.into() }));
            }
            Channel::Notes => {
                // A rank of another release may send notes that this one does not know.
                for note in text.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
                    match note {
                        Note::Log(line) => {
                            self.send(Event::Output { rank, source: Source::Log, text: (line + "\n").into() })
                        }
                        Note::End(cause) => self.fail(index, cause),
                        Note::Listening => self.ranks[index].listens = true,
                        Note::Answer(question, progress) => {
                            self.send(Event::Status(question, RankStatus { progress, ..self.status(index) }.into()));
                        }
                    }
                }
            }
        }
    }

    /// Relays all that a rank has written to the chosen channels.
    fn drain(&mut self, index: usize, chosen: impl Fn(Channel) -> bool) {
        let channels = self.ranks[index].channels.iter_mut().filter(|(channel, _)| chosen(*channel));
        let texts: Vec<_> = channels.map(|(channel, reader)| (*channel, reader.drain())).collect();
        texts.into_iter().for_each(|(channel, text)| self.relay(index, channel, text));
    }

    pub(super) fn fail(&mut self, index: usize, cause: Cause) {
        if std::mem::replace(&mut self.ranks[index].failed, true) {
            return;
        }
        self.drain(index, |channel| matches!(channel, Channel::Output(_)));
        if !self.winding_down {
            self.end_within(match cause {
                Cause::LostPeer(_) => LOST_PEER_GRACE,
                // The launcher first asks where the ranks are.
                Cause::TimedOut(_) => status::ANSWER_TIME,
                _ if self.assignment.leader_drains && self.ranks[0].number == 0 && !self.ranks[0].failed => {
                    wire::LAST_WORDS
                }
                _ => Duration::ZERO,
            });
        }
        self.send(Event::Failed { rank: self.ranks[index].number, cause });
    }

    pub(super) fn end_within(&mut self, delay: Duration) {
        let at = Instant::now() + delay;
        self.deadline = Some(self.deadline.map_or(at, |earlier| earlier.min(at)));
    }

    /// Kills every process below the agent, then collects their last output.
    pub(super) fn end_ranks(&mut self) {
        let mut running: Vec<_> = self.ranks.iter_mut().filter_map(|rank| rank.pid.take()).collect();
        running.retain(|&pid| {
            let _ = killpg(pid, Signal::SIGKILL);
            kill(pid, Signal::SIGKILL).is_ok()
        });
        for pid in running {
            let _ = waitpid(pid, None);
        }
        process::end_descendants(&[]);
        (0..self.ranks.len()).for_each(|index| self.drain(index, |channel| channel != Channel::Pmi));
    }
}

/// Reaps one child, if any has ended. The `nix` call would lose a child that died of a real-time signal.
fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}
