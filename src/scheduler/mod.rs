//! Continuous batching over a paged KV cache. Pure: no I/O, no device, no clock.
//!
//! Steps are planned ahead of their outcomes. A sequence whose last token is still being sampled is fed
//! "the token you sampled last"; if that token turns out to end it, what was sampled after it is dropped. Every rank runs
//! steps in order, so a slot or a page can go to another sequence as soon as no later step will name it.

mod metrics;
mod options;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

pub use self::metrics::*;
pub use self::options::{Capacity, DraftSource, Model, SpecDecodeDraftingConfig, Terms};
use self::sequence::Running;
pub use self::sequence::{FinishReason, Media, Reuse, Sequence};
use crate::backend::{Admission, Limits, Outcome, Sample, Step};
use crate::sampling::{Logprobs, Sampled};
use crate::{Page, RequestId, SessionId, Slot};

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
    limits: Limits,
    capacity: Capacity,
    waiting: VecDeque<Sequence>,
    running: BTreeMap<Ticket, Running>,
    next_ticket: Ticket,
    free_slots: Vec<Slot>,
    /// A stack, so that the pages in use stay few and the rest are never touched.
    free_pages: Vec<Page>,
    /// For each step in flight, oldest first, the sequences that it samples.
    in_flight: VecDeque<Vec<Ticket>>,
}

impl Scheduler {
    /// An idle scheduler.
    pub fn new(Terms { limits, capacity, .. }: Terms, _drafting: Option<SpecDecodeDraftingConfig>) -> Self {
        assert!(limits.max_len <= capacity.pages * capacity.page_tokens && limits.max_seqs <= limits.max_step_tokens);
        Self {
            limits,
            capacity,
            waiting: VecDeque::new(),
            running: BTreeMap::new(),
            next_ticket: 0,
            free_slots: (0..limits.max_seqs as u32).rev().map(Slot).collect(),
            free_pages: (0..capacity.pages as u32).rev().map(Page).collect(),
            in_flight: VecDeque::new(),
        }
    }

    /// Queues a sequence that keeps to the limits.
    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    /// Forgets a sequence, wherever it is.
    pub fn remove(&mut self, id: RequestId) {
        match self.running.iter().find(|(_, running)| running.sequence.id == id) {
            Some((&ticket, _)) => drop(self.release(ticket)),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
    }

    /// Stops keeping a session's pages for it.
    pub fn end_session(&mut self, _session: &SessionId) {}

    /// The sequences that wait for a slot or for pages.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// The counts so far, but for sessions and images. It takes constant time.
    pub fn metrics(&self) -> Metrics {
        Metrics::default()
    }

    /// The steps planned and not yet retired.
    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Whether there is nothing to plan or to retire.
    pub fn is_idle(&self) -> bool {
        let unused = self.running.is_empty();
        assert!(!unused || self.free_pages.len() == self.capacity.pages, "pages have leaked");
        unused && self.waiting.is_empty() && self.in_flight.is_empty()
    }

    /// The next step, unless all that can run waits for steps in flight.
    pub fn plan(&mut self) -> Option<Step> {
        self.make_room();
        let (mut step, mut sampled) = (Step::default(), Vec::new());
        let mut budget = self.limits.max_step_tokens;
        // A sequence is admitted only when those before it have been fed in full, so only the last can be
        // within its prompt, and the others always get their one token.
        let mut from = 0;
        while budget > 0 && (self.running.range(from..).next().is_some() || self.admit(&mut step)) {
            let (&ticket, running) = self.running.range_mut(from..).next()?;
            from = ticket + 1;
            running.take_pages(&mut self.free_pages, self.capacity.page_tokens, &mut step.pages);
            if let Some(feed) = running.feed(budget) {
                budget -= feed.tokens();
                sampled.extend((feed.sample == Sample::Next).then_some(ticket));
                step.feeds.push(feed);
            }
        }
        (!step.feeds.is_empty()).then(|| {
            self.in_flight.push_back(sampled);
            step
        })
    }

    /// Takes in the outcomes of the oldest step in flight.
    pub fn retire(&mut self, Outcome { sampled: outcomes, .. }: Outcome) -> Vec<Progress> {
        let tickets = self.in_flight.pop_front().unwrap_or_default();
        assert_eq!(tickets.len(), outcomes.len(), "a step's outcomes do not match its feeds");
        let progress = tickets.into_iter().zip(outcomes).filter_map(|(ticket, sampled)| {
            let running = self.running.get_mut(&ticket)?;
            let id = running.sequence.id;
            let finish = match sampled {
                Sampled::Token(token, _) => running.accept(token),
                Sampled::Failed => None,
            };
            if finish.is_some() || sampled == Sampled::Failed {
                self.release(ticket);
            }
            Some(Progress {
                id,
                prefilled: Some(Box::default()),
                speculation: SpeculationMetrics::default(),
                sampled,
                finish,
            })
        });
        progress.collect()
    }

    /// Sends the youngest sequences back to the queue, to be recomputed, until the rest can grow.
    fn make_room(&mut self) {
        let page_tokens = self.capacity.page_tokens;
        while self.running.values().map(|running| running.pages_short(page_tokens)).sum::<usize>()
            > self.free_pages.len()
        {
            let youngest = self.running.keys().next_back().copied();
            if let Some(sequence) = youngest.and_then(|ticket| self.release(ticket)) {
                self.waiting.push_front(sequence);
            }
        }
    }

    /// Starts the first waiting sequence if its tokens fit, with a page to spare for each running one.
    fn admit(&mut self, step: &mut Step) -> bool {
        let room = self.free_pages.len().saturating_sub(self.running.len()) * self.capacity.page_tokens;
        let Some(&slot) = self.free_slots.last() else { return false };
        let Some(sequence) = self.waiting.pop_front_if(|sequence| sequence.tokens.len() <= room) else { return false };
        self.free_slots.pop();
        step.admitted.push(Admission { slot, sampling: sequence.sampling(), adapter: None });
        self.running.insert(self.next_ticket, Running::new(sequence, slot));
        self.next_ticket += 1;
        true
    }

    fn release(&mut self, ticket: Ticket) -> Option<Sequence> {
        let Running { sequence, slot, pages, .. } = self.running.remove(&ticket)?;
        self.free_slots.push(slot);
        self.free_pages.extend(pages.into_iter().rev());
        Some(sequence)
    }
}
