//! The main loop, on rank 0: take orders, plan a step, run it on all ranks, hand out its tokens.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::time::Duration;

use super::answer::Answer;
use super::rank::{Command, LlmRankRuntime};
use super::{RequestError, RuntimeError};
use crate::backend::Backend;
use crate::sampling::Sampled;
use crate::scheduler::{Progress, RequestId, Scheduler, Sequence};

/// How often an idle leader looks for a failed rank.
const IDLE_CHECK: Duration = Duration::from_millis(250);

/// What callers' threads ask of the leader. It stops when they have all gone.
pub(super) enum Order {
    Answer(Box<(Sequence, Answer)>),
    Cancel(RequestId),
    WarmUp,
}

/// The only rank that decides anything. Open answers are dropped with it, which fails them.
pub(super) struct Leader<'a, B: Backend> {
    rank: &'a mut LlmRankRuntime<B>,
    orders: Receiver<Order>,
    scheduler: Scheduler,
    answers: HashMap<RequestId, Answer>,
}

impl<'a, B: Backend> Leader<'a, B> {
    pub fn new(rank: &'a mut LlmRankRuntime<B>, orders: Receiver<Order>) -> Self {
        Self { scheduler: Scheduler::new(rank.limits, rank.capacity), rank, orders, answers: HashMap::new() }
    }

    pub fn run(mut self) -> Result<(), RuntimeError> {
        while self.take_orders()? {
            // The next step goes out before the last one is awaited, so the device never waits for the host.
            if let Some(step) = self.scheduler.plan() {
                self.rank.announce(Command::Step(step))?;
                if !self.rank.is_full() {
                    continue;
                }
            }
            if self.scheduler.steps_in_flight() > 0 {
                let outcomes = self.rank.collect()?;
                self.scheduler.retire(outcomes).into_iter().for_each(|progress| self.deliver(progress));
            }
        }
        self.answers.drain().for_each(|(_, answer)| answer.fail(RequestError::Cancelled));
        self.rank.announce(Command::Stop)
    }

    /// Carries out the orders that have arrived, sleeping for one when idle. Returns whether to go on.
    fn take_orders(&mut self) -> Result<bool, RuntimeError> {
        loop {
            let order = if self.scheduler.is_idle() { self.await_order()? } else { self.orders.try_recv() };
            match order {
                Ok(Order::Answer(request)) => {
                    let (sequence, answer) = *request;
                    self.answers.insert(sequence.id, answer);
                    self.scheduler.add(sequence);
                }
                Ok(Order::Cancel(id)) => self.cancel(id),
                Ok(Order::WarmUp) => self.rank.announce(Command::WarmUp)?,
                Err(reason) => return Ok(reason == TryRecvError::Empty),
            }
        }
    }

    /// Sleeps until there is an order or none can come, but not past a failure of the group.
    fn await_order(&self) -> Result<Result<Order, TryRecvError>, RuntimeError> {
        let _idle_is_not_stalled = self.rank.comm.busy();
        loop {
            match self.orders.recv_timeout(IDLE_CHECK) {
                Err(RecvTimeoutError::Timeout) => self.rank.comm.check()?,
                order => return Ok(order.map_err(|_| TryRecvError::Disconnected)),
            }
        }
    }

    fn cancel(&mut self, id: RequestId) {
        if let Some(answer) = self.answers.remove(&id) {
            self.scheduler.remove(id);
            answer.fail(RequestError::Cancelled);
        }
    }

    fn deliver(&mut self, Progress { id, sampled, finish }: Progress) {
        let Entry::Occupied(mut answer) = self.answers.entry(id) else { return };
        let Sampled::Token(token, logprobs) = sampled else { return answer.remove().fail(RequestError::NoToken) };
        if let Some(reason) = answer.get_mut().push(token, logprobs, finish) {
            // The scheduler knows nothing of stop strings.
            if finish.is_none() {
                self.scheduler.remove(id);
            }
            answer.remove().finish(reason);
        }
    }
}
