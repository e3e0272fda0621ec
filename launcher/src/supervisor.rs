//! Runs a job: serves PMI-1, passes signals on, and decides how the job ended.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};

use crate::error::During;
use crate::logs::{self, LogFolder};
use crate::node::Node;
use crate::output::Output;
use crate::wire::{Assignment, Order};
use crate::{Cause, Console, Error, Failure, Job, Outcome, pmi, process};

/// How long interrupted ranks have before they are killed.
const GRACE: Duration = Duration::from_secs(5);

/// Interrupts this close together are one: `timeout` signals a process and then its group.
const SAME_INTERRUPT: Duration = Duration::from_millis(250);

/// SIGHUP keeps its inherited action, so `nohup` works. If it kills the launcher, the agent ends the ranks.
const FORWARDED: [Signal; 6] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGTSTP, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGWINCH];

/// What the supervisor reacts to.
pub enum Input {
    Signal(i32),
    Pmi {
        rank: usize,
        request: String,
    },
    Failed(Failure),
    Succeeded {
        rank: usize,
    },
    ConsoleFailed(io::Error),
    /// The agent's stream has ended, and all its output has been written.
    Closed(io::Result<()>),
}

pub fn run(job: &Job) -> Result<Outcome, Error> {
    let placement = job.placement()?;
    let job_id = logs::new_job_id();
    let (sender, inputs) = sync_channel(256);
    let _signals = Signals::block().during("take over signals")?;

    // The logs are opened while the agent starts up, and old ones pruned while the ranks do.
    let (mut node, events) = Node::start_local(&placement[0].host, job.console).during("start the node agent")?;
    process::raise_file_limit().during("raise the limit on open files")?;
    let folder = LogFolder::create(job.log_dir.as_deref(), &job_id)?;
    let fields = format!("job={job_id} ranks={}", job.n_ranks);
    let output = Output::open(&folder, &fields, &placement, job.console, sender.clone())?;
    node.send(&Order::Start(Assignment {
        job_id: job_id.clone(),
        program: job.program.clone(),
        args: job.args.clone(),
        env: job.env.clone(),
        n_ranks: job.n_ranks,
        node: 0,
        ranks: 0..job.n_ranks,
        leader_streams: node.leader_streams,
    }));
    thread::Builder::new().spawn(move || output.pump(events)).during("start a thread")?;
    thread::Builder::new().spawn(move || Signals::forward(&sender)).during("start a thread")?;
    folder.prune_old_jobs();

    let pmi = pmi::Server::new(&job_id, &[job.n_ranks]);
    Supervisor { job, node, pmi, verdict: None, interrupt: None, deadline: None }.supervise(&inputs)
}

struct Supervisor<'a> {
    job: &'a Job,
    node: Node,
    pmi: pmi::Server,
    /// The first reason for the job to end.
    verdict: Option<Result<Outcome, Error>>,
    /// The first SIGINT or SIGTERM, and when it came.
    interrupt: Option<(Signal, Instant)>,
    deadline: Option<Deadline>,
}

/// What follows an interrupt that takes too long.
#[derive(Clone, Copy)]
enum Deadline {
    Kill(Instant),
    /// Stop waiting for a console that nobody reads.
    Leave(Instant),
}

impl Supervisor<'_> {
    fn supervise(mut self, inputs: &Receiver<Input>) -> Result<Outcome, Error> {
        loop {
            let input = match self.deadline {
                None => inputs.recv().ok(),
                Some(Deadline::Kill(at) | Deadline::Leave(at)) => {
                    at.checked_duration_since(Instant::now()).and_then(|left| inputs.recv_timeout(left).ok())
                }
            };
            match input {
                Some(Input::Signal(number)) => Signal::try_from(number).into_iter().for_each(|it| self.signal(it)),
                Some(Input::Pmi { rank, request }) => self.serve_pmi(rank, &request),
                Some(Input::Failed(failure)) => self.fail(failure),
                Some(Input::Succeeded { rank }) => self.succeed(rank),
                Some(Input::ConsoleFailed(error)) if error.kind() == ErrorKind::BrokenPipe => {
                    self.end(Ok(ended_by(Signal::SIGPIPE)));
                }
                Some(Input::ConsoleFailed(error)) => self.end(Err(error).during("write the ranks' output")),
                Some(Input::Closed(stream)) => {
                    stream.during("read from the node agent")?;
                    self.node.finish()?;
                    break;
                }
                None if matches!(self.deadline, Some(Deadline::Kill(_))) => self.enforce(),
                None => break,
            }
        }
        self.verdict.unwrap_or(Ok(Outcome::Ended(0)))
    }

    fn serve_pmi(&mut self, rank: usize, request: &str) {
        match self.pmi.handle(rank, request) {
            Ok(replies) => replies.into_iter().for_each(|(rank, reply)| self.node.send(&Order::Pmi { rank, reply })),
            Err(cause) => self.node.send(&Order::Fail { rank, cause }),
        }
        self.check_barrier();
    }

    fn check_barrier(&mut self) {
        if let Some(rank) = self.pmi.deserter() {
            self.node.send(&Order::Fail { rank, cause: Cause::Deserted });
        }
    }

    fn succeed(&mut self, rank: usize) {
        if let Err(cause) = self.pmi.exit(rank) {
            self.node.send(&Order::Fail { rank, cause });
        }
        self.check_barrier();
        if self.interrupt.is_some() && self.job.console == Console::Leader && rank == 0 {
            self.node.end();
        }
    }

    fn fail(&mut self, failure: Failure) {
        let lost_peer = failure.cause.is_lost_peer();
        let outcome = match (&failure.cause, self.interrupt) {
            (Cause::LostPeer(_), Some(_)) => return,
            (Cause::Finished(status), _) | (Cause::Exited(status), Some(_)) => Outcome::Ended(*status),
            (Cause::Killed(number), Some((signal, _))) if *number == signal as i32 => ended_by(signal),
            _ => Outcome::Failed(failure),
        };
        // The true cause may yet come, and interrupted ranks each get their time unless rank 0 stands for them.
        if lost_peer {
            self.verdict.get_or_insert(Ok(outcome));
        } else if self.interrupt.is_some() && self.job.console == Console::Tagged {
            self.decide(Ok(outcome));
        } else {
            self.end(Ok(outcome));
        }
    }

    /// Keeps `verdict` unless there is an earlier one that is more than a lost peer.
    fn decide(&mut self, verdict: Result<Outcome, Error>) {
        self.verdict.take_if(|it| matches!(it, Ok(Outcome::Failed(failure)) if failure.cause.is_lost_peer()));
        self.verdict.get_or_insert(verdict);
    }

    fn end(&mut self, verdict: Result<Outcome, Error>) {
        self.decide(verdict);
        self.node.end();
    }

    fn signal(&mut self, signal: Signal) {
        let all = 0..self.job.n_ranks;
        let addressed = if self.job.console == Console::Leader { 0..1 } else { all.clone() };
        match (signal, self.interrupt) {
            (Signal::SIGINT | Signal::SIGTERM, None) => {
                self.interrupt = Some((signal, Instant::now()));
                self.deadline = Some(Deadline::Kill(Instant::now() + GRACE));
                self.node.send(&Order::WindDown);
                self.forward(signal, addressed);
            }
            (Signal::SIGINT | Signal::SIGTERM, Some((_, first))) if first.elapsed() < SAME_INTERRUPT => {}
            (Signal::SIGINT | Signal::SIGTERM, Some(_)) => self.enforce(),
            (Signal::SIGTSTP, _) => {
                self.forward(Signal::SIGSTOP, all.clone());
                let _ = raise(Signal::SIGSTOP);
                self.forward(Signal::SIGCONT, all);
            }
            _ => self.forward(signal, addressed),
        }
    }

    fn forward(&mut self, signal: Signal, ranks: Range<usize>) {
        self.node.send(&Order::Signal { signal: signal as i32, ranks });
    }

    /// Kills the ranks that an interrupt has not ended.
    fn enforce(&mut self) {
        if let (Some((signal, _)), Some(Deadline::Kill(_))) = (self.interrupt, self.deadline) {
            self.end(Ok(ended_by(signal)));
            self.deadline = Some(Deadline::Leave(Instant::now() + GRACE));
        }
    }
}

fn ended_by(signal: Signal) -> Outcome {
    Outcome::Ended(Cause::Killed(signal as i32).status())
}

/// Blocks the forwarded signals on this thread, and on those it starts, until dropped.
struct Signals {
    before: SigSet,
}

impl Signals {
    fn block() -> nix::Result<Self> {
        Ok(Self { before: SigSet::from_iter(FORWARDED).thread_swap_mask(SigmaskHow::SIG_BLOCK)? })
    }

    fn forward(supervisor: &SyncSender<Input>) {
        while SigSet::from_iter(FORWARDED).wait().is_ok_and(|it| supervisor.send(Input::Signal(it as i32)).is_ok()) {}
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let _ = self.before.thread_set_mask();
    }
}
