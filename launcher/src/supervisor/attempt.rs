//! One attempt at a job: serves PMI-1, passes signals on, and decides how the attempt ended.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};

use super::{Input, Supervisor, warn};
use crate::error::During;
use crate::network::{self, Network};
use crate::node::Orders;
use crate::status::{self, Desk, Question};
use crate::wire::{LAST_WORDS, Order};
use crate::{Cause, Console, Error, Failure, Fault, Outcome, RankStatus, pmi};

/// How long interrupted ranks have before they are killed.
const GRACE: Duration = Duration::from_secs(5);

/// How long a job that must end now waits for its output. It is longer than the wait for a silent node.
const LAST_OUTPUT: Duration = Duration::from_secs(7);

/// Interrupts this close together are one: `timeout` signals a process and then its group.
const SAME_INTERRUPT: Duration = Duration::from_millis(250);

/// How an attempt ended.
pub struct Ending {
    pub verdict: Result<Outcome, Error>,
    /// Whether no attempt may follow: the user or the time limit has ended the job, or a node is still closing.
    pub was_stopped: bool,
    /// Whether an agent may have left orphans.
    pub lost_an_agent: bool,
}

pub struct Attempt<'a, 'job> {
    supervisor: &'a mut Supervisor<'job>,
    /// By node. Emptying it ends the ranks.
    orders: Vec<Orders>,
    open_nodes: usize,
    /// The port and networks of each node that is ready to start.
    ready: BTreeMap<usize, (u16, Vec<Network>)>,
    finished_ranks: HashSet<usize>,
    pmi: pmi::Server,
    /// The first reason for the job to end.
    verdict: Option<Result<Outcome, Error>>,
    /// The first SIGINT or SIGTERM, and when it came.
    interrupt: Option<(Signal, Instant)>,
    is_out_of_time: bool,
    /// The answers to a timeout's question. Empty until it is asked.
    last_status: Vec<RankStatus>,
    deadline: Option<(Instant, Then)>,
    lost_an_agent: bool,
}

/// What happens at a deadline.
#[derive(Clone, Copy, PartialEq)]
enum Then {
    /// Kill the ranks that an interrupt has not ended, or that have not answered a timeout's question.
    Kill,
    /// Stop waiting for a console that nobody reads.
    Leave,
}

impl<'a, 'job> Attempt<'a, 'job> {
    pub(super) fn new(supervisor: &'a mut Supervisor<'job>, orders: Vec<Orders>) -> Self {
        let ranks_per_node: Vec<_> = supervisor.job.layout.0.iter().map(|(_, ranks)| ranks.len()).collect();
        Self {
            pmi: pmi::Server::new(&supervisor.job_id, &ranks_per_node),
            supervisor,
            open_nodes: orders.len(),
            orders,
            ready: BTreeMap::new(),
            finished_ranks: HashSet::new(),
            verdict: None,
            interrupt: None,
            is_out_of_time: false,
            last_status: Vec::new(),
            deadline: None,
            lost_an_agent: false,
        }
    }

    pub fn supervise(mut self) -> Ending {
        let mut desk = Desk::new(self.supervisor.folder.path());
        let mut next_look = Instant::now() + status::POLL_INTERVAL;
        let mut time_limit = self.supervisor.job.timeout.map(|limit| (self.supervisor.started + limit, limit));
        while self.open_nodes > 0 {
            let wake = [self.deadline.map(|it| it.0), time_limit.map(|it| it.0)]
                .into_iter()
                .flatten()
                .fold(next_look, Ord::min);
            if let Ok(input) = self.supervisor.inputs.recv_timeout(wake.saturating_duration_since(Instant::now())) {
                self.handle(input);
            }
            let now = Instant::now();
            if now >= next_look {
                next_look = now + status::POLL_INTERVAL;
                desk.new_questions().into_iter().for_each(|question| _ = self.send_all(&Order::Ask(question)));
            }
            if let Some((_, limit)) = time_limit.take_if(|(at, _)| now >= *at) {
                self.is_out_of_time = true;
                let logs = self.supervisor.folder.path().into();
                self.end_with_stacks(Outcome::OutOfTime { limit, ranks: Vec::new(), logs });
            }
            match self.deadline.filter(|(at, _)| now >= *at) {
                Some((_, Then::Kill)) => self.enforce(),
                Some((_, Then::Leave)) => break,
                None => {}
            }
        }
        let mut verdict = self.verdict.unwrap_or(Ok(Outcome::Ended(0)));
        if let Ok(Outcome::OutOfTime { ranks, .. }) = &mut verdict {
            *ranks = self.last_status;
        }
        Ending {
            verdict,
            was_stopped: self.interrupt.is_some() || self.is_out_of_time || self.open_nodes > 0,
            lost_an_agent: self.lost_an_agent,
        }
    }

    fn handle(&mut self, input: Input) {
        match input {
            Input::Interrupted(_) if self.interrupt.is_some() => {}
            Input::Signal(number) | Input::Interrupted(number) => {
                Signal::try_from(number).into_iter().for_each(|it| self.signal(it))
            }
            Input::Ready { node, port, networks } => {
                self.ready.insert(node, (port, networks));
                self.start_if_ready();
            }
            Input::Pmi { rank, request } => self.serve_pmi(rank, &request),
            Input::Failed(failure) => self.fail(failure),
            Input::Succeeded { rank } => self.succeed(rank),
            Input::Status(status) => self.take_status(*status),
            Input::WantsStdin => {
                if let Some(block) = self.supervisor.stdin.request(&self.supervisor.sender) {
                    self.send(0, &Order::Input(block));
                }
            }
            Input::Stdin(block) => {
                self.supervisor.stdin.received(&block);
                self.send(0, &Order::Input(block));
            }
            Input::ConsoleFailed(error) if error.kind() == ErrorKind::BrokenPipe => {
                self.end(Ok(ended_by(Signal::SIGPIPE)))
            }
            Input::ConsoleFailed(error) => self.end(Err(error).during("write the ranks' output")),
            Input::Closed(result) => self.close_node(result),
        }
    }

    /// Sends an order to the node of `rank`.
    fn send(&mut self, rank: usize, order: &Order) {
        if let Some(orders) = self.orders.get_mut(self.supervisor.job.layout.node_of(rank)) {
            orders.send(order);
        }
    }

    fn send_all(&mut self, order: &Order) -> Vec<Receiver<()>> {
        self.orders.iter_mut().map(|orders| orders.send(order)).collect()
    }

    fn has_started(&self) -> bool {
        let n_nodes = self.supervisor.job.layout.0.len();
        n_nodes == 1 || self.ready.len() == n_nodes
    }

    /// No rank starts before every node is known to be usable.
    fn start_if_ready(&mut self) {
        if !self.has_started() {
            return;
        }
        let (job, port) = (self.supervisor.job, self.ready[&0].0);
        let networks: Vec<_> = self.ready.values().map(|(_, networks)| &networks[..]).collect();
        match network::master_address(&networks, job.site.interface.as_deref()) {
            Some(ip) => _ = self.send_all(&Order::Start { master: Some((ip, port).into()) }),
            None => self.end(Err(Error::Node {
                host: job.layout.0[0].0.name.clone(),
                fault: Fault::Refused("has no address on the --interface: `ip address` lists the interfaces".into()),
                said: String::new(),
            })),
        }
    }

    /// An agent leaves only when the job is over, so the others must follow.
    fn close_node(&mut self, result: Result<(), Error>) {
        self.open_nodes -= 1;
        self.lost_an_agent |= matches!(result, Err(Error::Node { fault: Fault::Died(_), .. }));
        match result {
            Err(error) if !self.is_decided() => self.decide(Err(error)),
            Err(error) if self.has_started() && self.interrupt.is_none() => warn(&error.to_string()),
            _ => {}
        }
        // The other nodes get their time to answer a timeout's question.
        if self.last_status.is_empty() {
            self.end_after_leader();
        }
    }

    /// Whether rank 0 may still have clients to answer.
    fn awaits_leader(&self) -> bool {
        self.supervisor.job.drain.is_some() && self.has_started() && !self.finished_ranks.contains(&0)
    }

    /// Ends the ranks, once rank 0 has had its last words.
    fn end_after_leader(&mut self) {
        if !self.awaits_leader() || self.orders.is_empty() {
            return self.orders.clear();
        }
        let at = Instant::now() + LAST_WORDS;
        self.deadline = Some((self.deadline.map_or(at, |(earlier, _)| earlier.min(at)), Then::Kill));
    }

    fn serve_pmi(&mut self, rank: usize, request: &str) {
        match self.pmi.handle(rank, request) {
            Ok(replies) => replies.into_iter().for_each(|(rank, reply)| self.send(rank, &Order::Pmi { rank, reply })),
            Err(cause) => self.send(rank, &Order::Fail { rank, cause }),
        }
        self.check_barrier();
    }

    fn check_barrier(&mut self) {
        if let Some(rank) = self.pmi.deserter() {
            self.send(rank, &Order::Fail { rank, cause: Cause::Deserted });
        }
    }

    fn succeed(&mut self, rank: usize) {
        if let Err(cause) = self.pmi.exit(rank) {
            self.send(rank, &Order::Fail { rank, cause });
        }
        self.check_barrier();
        self.note_finished(rank);
        if self.interrupt.is_some() && self.supervisor.job.console == Console::Leader && rank == 0 {
            self.orders.clear();
        }
    }

    fn note_finished(&mut self, rank: usize) {
        self.finished_ranks.insert(rank);
        let was_awaited = rank == 0 && self.supervisor.job.drain.is_some() && self.is_decided() && self.have_answered();
        if was_awaited || self.finished_ranks.len() == self.supervisor.job.layout.n_ranks() {
            self.orders.clear();
        }
    }

    fn fail(&mut self, failure: Failure) {
        self.note_finished(failure.rank);
        let cause = failure.cause.clone();
        let outcome = match (&cause, self.interrupt) {
            (Cause::LostPeer(_), Some(_)) => return,
            (Cause::Finished(status), _) | (Cause::Exited(status), Some(_)) => Outcome::Ended(*status),
            (Cause::Killed(number), Some((signal, _))) if *number == signal as i32 => ended_by(signal),
            _ => Outcome::Failed(failure),
        };
        match cause {
            // The true cause may yet come.
            Cause::LostPeer(_) => _ = self.verdict.get_or_insert(Ok(outcome)),
            // Interrupted ranks each get their time, unless rank 0 stands for them.
            _ if self.interrupt.is_some() && self.supervisor.job.console == Console::Tagged => self.decide(Ok(outcome)),
            Cause::TimedOut(_) => self.end_with_stacks(outcome),
            _ if !self.last_status.is_empty() => {}
            _ => {
                self.decide(Ok(outcome));
                self.end_after_leader();
            }
        }
    }

    /// Whether there is a verdict that is more than a lost peer.
    fn is_decided(&self) -> bool {
        self.verdict
            .as_ref()
            .is_some_and(|it| !matches!(it, Ok(Outcome::Failed(failure)) if failure.cause.is_lost_peer()))
    }

    fn decide(&mut self, verdict: Result<Outcome, Error>) {
        if !self.is_decided() {
            self.verdict = Some(verdict);
        }
    }

    fn end(&mut self, verdict: Result<Outcome, Error>) {
        self.decide(verdict);
        self.orders.clear();
    }

    /// Has every rank's status and stacks written to its log, and then ends the job.
    fn end_with_stacks(&mut self, outcome: Outcome) {
        self.decide(Ok(outcome));
        if self.last_status.is_empty() {
            self.last_status = RankStatus::awaited(self.supervisor.job.layout.n_ranks());
            self.send_all(&Order::WindDown);
            self.send_all(&Order::Ask(Question::LAST));
            let wait = if self.has_started() && !self.orders.is_empty() { status::ANSWER_TIME } else { Duration::ZERO };
            self.deadline.get_or_insert((Instant::now() + wait, Then::Kill));
        }
    }

    fn take_status(&mut self, status: RankStatus) {
        if let Some(known) = self.last_status.get_mut(status.rank) {
            *known = status;
        }
        if self.have_answered() && !self.awaits_leader() {
            self.enforce();
        }
    }

    /// Whether no rank still owes an answer to a timeout's question.
    fn have_answered(&self) -> bool {
        self.last_status.iter().all(|it| !it.is_pending || self.finished_ranks.contains(&it.rank))
    }

    fn signal(&mut self, signal: Signal) {
        let all = 0..self.supervisor.job.layout.n_ranks();
        let addressed = if self.supervisor.job.console == Console::Leader { 0..1 } else { all.clone() };
        match (signal, self.interrupt) {
            (Signal::SIGINT | Signal::SIGTERM, None) => {
                let wait = if self.has_started() { self.supervisor.job.drain.unwrap_or(GRACE) } else { Duration::ZERO };
                self.interrupt = Some((signal, Instant::now()));
                self.deadline.get_or_insert((Instant::now() + wait, Then::Kill));
                self.send_all(&Order::WindDown);
                self.forward(signal, addressed);
            }
            (Signal::SIGINT | Signal::SIGTERM, Some((_, first))) if first.elapsed() < SAME_INTERRUPT => {}
            (Signal::SIGINT | Signal::SIGTERM, Some(_)) => self.enforce(),
            (Signal::SIGTSTP, _) => {
                let until = Instant::now() + Duration::from_secs(1);
                for receipt in self.forward(Signal::SIGSTOP, all.clone()) {
                    let _ = receipt.recv_timeout(until.saturating_duration_since(Instant::now()));
                }
                let _ = raise(Signal::SIGSTOP);
                self.forward(Signal::SIGCONT, all);
            }
            _ => _ = self.forward(signal, addressed),
        }
    }

    fn forward(&mut self, signal: Signal, ranks: Range<usize>) -> Vec<Receiver<()>> {
        self.send_all(&Order::Signal { signal: signal as i32, ranks })
    }

    /// Kills the ranks that a deadline is set for.
    fn enforce(&mut self) {
        if let Some((_, Then::Kill)) = self.deadline {
            if let Some((signal, _)) = self.interrupt {
                self.decide(Ok(ended_by(signal)));
            }
            self.orders.clear();
            self.deadline = Some((Instant::now() + LAST_OUTPUT, Then::Leave));
        }
    }
}

fn ended_by(signal: Signal) -> Outcome {
    Outcome::Ended(Cause::Killed(signal as i32).status())
}
