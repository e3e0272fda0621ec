//! Continuous batching over a paged KV cache. Pure: no I/O, no device, no clock.
//!
//! Steps are planned ahead of their outcomes. A sequence whose last token is still being sampled is fed
//! "the token you sampled last"; if that token turns out to end it, what was sampled after it is dropped. Every rank runs
//! steps in order, so a slot or a page can go to another sequence as soon as no later step will name it, and a page can
//! be shared as soon as the step that fills it is planned.

mod keys;
mod metrics;
mod options;
mod pages;
mod plan;
mod queue;
mod retire;
mod running;
mod sequence;
mod speculation;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use hashlink::LinkedHashMap;

pub use self::metrics::*;
pub use self::options::{Capacity, DraftSource, Model, SpecDecodeDraftingConfig, Terms};
use self::pages::Pool;
use self::queue::{Entry, Queue};
use self::retire::Flight;
use self::running::Running;
pub use self::sequence::{FinishReason, Media, Reuse, Sequence};
use self::speculation::Speculator;
use crate::sampling::{Logprobs, Sampled};
use crate::{RequestId, SessionId, Slot};

/// What is known of a prompt once it has been computed.
#[derive(Debug, Default, PartialEq)]
pub struct Prefilled {
    /// The tokens that the context cache had.
    pub cached_tokens: usize,
    /// One for each token but the first, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// For each observed point, a row for each token.
    pub states: BTreeMap<u32, Vec<f32>>,
}

/// One more token of one request. A step may give a request several.
#[derive(Debug, PartialEq)]
pub struct Progress {
    /// The request.
    pub id: RequestId,
    /// Set with its first token.
    pub prefilled: Option<Box<Prefilled>>,
    /// The drafts made for it so far.
    pub speculation: SpeculationMetrics,
    /// Its next token. After a failure the sequence is gone.
    pub sampled: Sampled,
    /// Set if the token was its last.
    pub finish: Option<FinishReason>,
}

/// Numbers each admission, so that an outcome for a sequence since ended or preempted finds nobody.
type Ticket = u64;

/// Decides what each step feeds to which sequence: first come, first served.
pub struct Scheduler {
    terms: Terms,
    waiting: Queue,
    /// In order of admission. A sequence is admitted only when those before it have been fed in full, so only the last
    /// can be within its prefill.
    running: LinkedHashMap<RequestId, Running>,
    next_ticket: Ticket,
    free_slots: Vec<Slot>,
    pool: Pool,
    speculator: Option<Speculator>,
    /// Oldest first.
    in_flight: VecDeque<Flight>,
    /// The totals. What describes the present is filled in on demand.
    totals: Metrics,
}

impl Scheduler {
    /// An idle scheduler.
    pub fn new(terms: Terms, drafting: Option<SpecDecodeDraftingConfig>) -> Self {
        let Terms { limits, capacity, .. } = terms;
        assert!(limits.max_len <= capacity.pages * capacity.page_tokens);
        assert!(limits.max_seqs <= limits.max_step_tokens.min(limits.max_picks));
        Self {
            terms,
            waiting: Queue::default(),
            running: LinkedHashMap::new(),
            next_ticket: 0,
            free_slots: (0..limits.max_seqs as u32).rev().map(Slot).collect(),
            pool: Pool::new(capacity),
            speculator: drafting.map(|config| Speculator::new(config, terms)),
            in_flight: VecDeque::new(),
            totals: Metrics::default(),
        }
    }

    /// Queues a sequence that keeps to the limits.
    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(Entry::new(sequence, self.terms.capacity.cached_pages > 0));
    }

    /// Forgets a sequence, wherever it is.
    pub fn remove(&mut self, id: RequestId) {
        self.release(id, true).or_else(|| self.waiting.remove(id));
    }

    /// Stops keeping a session's pages for it.
    pub fn end_session(&mut self, session: &SessionId) {
        self.pool.end_session(session);
    }

    /// The sequences that wait for a slot or for pages.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// The counts so far, but for sessions and images. It takes constant time.
    pub fn metrics(&self) -> Metrics {
        Metrics {
            requests: RequestMetrics {
                waiting: self.waiting() as u64,
                running: self.running.len() as u64,
                sessions: 0,
            },
            context_cache: self.pool.metrics(self.totals.context_cache.hit_tokens),
            ..self.totals
        }
    }

    /// Whether a step must be retired before another is planned.
    pub fn is_full(&self) -> bool {
        // More steps than stages would only make each smaller, and every step reads all the weights.
        self.in_flight.len() >= if self.terms.stages > 1 { self.terms.stages } else { self.terms.steps_in_flight }
    }

    /// Whether there is nothing to plan or to retire.
    pub fn is_idle(&self) -> bool {
        self.pool.check(self.running.len());
        self.running.is_empty() && self.waiting() == 0 && self.in_flight.is_empty()
    }

    fn release(&mut self, id: RequestId, ended: bool) -> Option<Entry> {
        let running = self.running.remove(&id)?;
        self.free_slots.push(running.slot);
        Some(running.release(&mut self.pool, ended))
    }
}
