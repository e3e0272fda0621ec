//! A leader's dealings with callers: requests and kills come in, tokens and metrics go out.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::answer::Answer;
use super::front::{Front, Job};
use super::images::Pictures;
use super::replica::Replica;
use super::{RequestError, RuntimeError, SpecDecodeDraftingConfig};
use crate::gateway::{Kill, Popped, RequestQueue};
use crate::sampling::Sampled;
use crate::scheduler::{Progress, Scheduler, Sequence};
use crate::sync::lock;
use crate::{RequestId, SessionId};

/// How often an idle leader looks for a failed rank.
const IDLE_CHECK: Duration = Duration::from_millis(250);

/// One replica's open answers. Dropping it closes the replica's queue, and fails what is open or queued.
pub(super) struct Desk {
    front: Arc<Front>,
    replica: usize,
    open: HashMap<RequestId, (Answer, Option<SessionId>)>,
    /// Open requests whose images wait for the encoder.
    unencoded: VecDeque<(Sequence, Pictures)>,
}

impl Desk {
    pub fn new(front: Arc<Front>, replica: usize) -> Self {
        Self { front, replica, open: HashMap::new(), unencoded: VecDeque::new() }
    }

    pub fn drafting(&self) -> Option<SpecDecodeDraftingConfig> {
        self.front.drafting.clone()
    }

    /// Carries out the orders that have arrived, sleeping for one while there is no work. Returns whether to go on.
    pub fn take_orders(&mut self, scheduler: &mut Scheduler, replica: &mut dyn Replica) -> Result<bool, RuntimeError> {
        let terms = replica.terms();
        loop {
            // What cannot start soon stays in the queue, where it counts against the bound.
            let room = terms.limits.max_seqs.saturating_sub(scheduler.waiting() + self.unencoded.len());
            let Popped { kills, cancelled, requests, closed } = if scheduler.is_idle() && self.unencoded.is_empty() {
                self.report(scheduler, None);
                self.front
                    .gateway
                    .set_cache_size(self.replica, terms.capacity.cached_pages * terms.capacity.page_tokens);
                let _idle_is_not_stalled = replica.comm().busy();
                replica.comm().check()?;
                self.queue().pop_within(room, IDLE_CHECK)
            } else {
                self.queue().pop(room, false)
            };
            cancelled.into_iter().for_each(|job| job.answer.fail(RequestError::Cancelled));
            kills.into_iter().for_each(|kill| self.kill(scheduler, kill));
            if closed {
                self.open.drain().for_each(|(_, (answer, _))| answer.fail(RequestError::Cancelled));
                return Ok(false);
            }
            if self.front.boards[self.replica].wants_warm_up.swap(false, Ordering::Acquire) {
                replica.warm_up()?;
            }
            for Job { sequence, answer, pictures } in requests {
                self.open.insert(sequence.id, (answer, sequence.reuse.session.clone()));
                match pictures {
                    Some(pictures) => self.unencoded.push_back((sequence, pictures)),
                    None => scheduler.add(sequence),
                }
            }
            self.encode_next(scheduler, replica)?;
            if !scheduler.is_idle() {
                self.report(scheduler, Some(Instant::now()));
                return Ok(true);
            }
        }
    }

    /// Hands a step's results to their callers.
    pub fn deliver(&mut self, scheduler: &mut Scheduler, progress: Vec<Progress>) {
        // A caller who has its answer finds it counted.
        self.report(scheduler, Some(Instant::now()));
        for Progress { id, prefilled, speculation, sampled, finish } in progress {
            let Some((answer, _)) = self.open.get_mut(&id) else { continue };
            answer.note(prefilled, speculation);
            let ending = match sampled {
                Sampled::Token(token, logprobs) => answer.push(token, logprobs, finish).map(Ok),
                Sampled::Failed => Some(Err(RequestError::NoToken)),
            };
            if let Some(ending) = ending
                && let Some((answer, _)) = self.open.remove(&id)
            {
                // The scheduler knows nothing of stop strings.
                if finish.is_none() {
                    scheduler.remove(id);
                }
                answer.end(ending);
            }
        }
    }

    /// Encodes one image, so that steps and orders go on between images, and many do not look like a stall.
    fn encode_next(&mut self, scheduler: &mut Scheduler, replica: &mut dyn Replica) -> Result<(), RuntimeError> {
        let Some((mut sequence, mut pictures)) = self.unencoded.pop_front() else { return Ok(()) };
        self.report(scheduler, Some(Instant::now()));
        if !pictures.encode_next(|pixels| replica.encode(pixels))? {
            self.unencoded.push_front((sequence, pictures));
            return Ok(());
        }
        pictures.attach(&mut sequence)?;
        self.open.entry(sequence.id).and_modify(|(answer, _)| answer.set_input(&sequence.tokens));
        scheduler.add(sequence);
        Ok(())
    }

    fn kill(&mut self, scheduler: &mut Scheduler, kill: Kill) {
        let mut cancel = |id, (answer, _): (Answer, _)| {
            scheduler.remove(id);
            answer.fail(RequestError::Cancelled);
        };
        match kill {
            Kill::Request(id) => self.open.remove(&id).into_iter().for_each(|open| cancel(id, open)),
            Kill::Session(session) => {
                let members = self.open.extract_if(|_, (_, its)| its.as_ref() == Some(&session));
                members.for_each(|(id, open)| cancel(id, open));
                scheduler.end_session(&session);
            }
        }
        self.unencoded.retain(|(sequence, _)| self.open.contains_key(&sequence.id));
    }

    fn report(&self, scheduler: &Scheduler, working_since: Option<Instant>) {
        let mut metrics = scheduler.metrics();
        metrics.requests.waiting += self.unencoded.len() as u64;
        *lock(&self.front.boards[self.replica].report) = (metrics, working_since);
    }

    fn queue(&self) -> &RequestQueue<Job> {
        &self.front.gateway.queues()[self.replica]
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        self.queue().close();
        drop(self.queue().pop(0, false));
    }
}
