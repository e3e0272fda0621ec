//! What goes into the next step.

use super::queue::{Entry, Hindrance};
use super::retire::{Fed, Flight};
use super::speculation::{Speculator, Verdict};
use super::{Model, Running, Scheduler};
use crate::backend::{Admission, Step};
use crate::sampling::Mask;
use crate::{Page, Slot};

/// A pipeline does not cut prompts into chunks of fewer pages than this: they would not pay for reading the weights.
const FEWEST_CHUNK_PAGES: usize = 4;

/// A step of the target in the making, with the rows and picks that it still has room for.
struct Plan {
    step: Step,
    flight: Flight,
    rows: usize,
    picks: usize,
}

impl Plan {
    /// Adds as much of a sequence as there is room for, and returns the rows that it took.
    fn feed(&mut self, running: &mut Running) -> usize {
        let scores = running.entry.reports_rows() && running.sequence().scores_prompt;
        running.feed(if scores { self.rows.min(self.picks) } else { self.rows }, &mut self.step);
        let feed = &self.step.feeds[self.step.feeds.len() - 1];
        let fed = Fed::new(running, feed);
        self.rows -= feed.tokens();
        self.picks -= fed.picks();
        self.flight.feeds.push(fed);
        feed.tokens()
    }

    fn has_room(&self) -> bool {
        self.rows > 0 && self.picks > 0
    }
}

impl Scheduler {
    /// The next step, unless all that can run waits for steps in flight.
    pub fn plan(&mut self) -> Option<(Model, Step)> {
        if self.awaits_outcome() {
            return None;
        }
        self.make_room();
        let (limits, stages, running) = (self.terms.limits, self.terms.stages, self.running.len());
        // If only one step can be in flight, the first part of the sequences would get every turn.
        let parts = if self.speculator.as_ref().is_some_and(Speculator::always_drains) { 1 } else { stages };
        let room = self.room_for_drafts();
        let ready = self.running.values_mut().filter(|running| running.is_ready(stages == 1));
        let mut batch: Vec<_> = ready.take(running.div_ceil(parts)).collect();
        if let Some(speculator) = &mut self.speculator {
            match speculator.prepare(&mut batch, &mut self.pool, room, running, !self.in_flight.is_empty()) {
                Verdict::Proceed => {}
                Verdict::Wait => return None,
                Verdict::Draft(step, feeds) => {
                    self.in_flight.push_back(Flight { feeds, rows: step.tokens(), ..Flight::new(Model::Draft) });
                    return Some((Model::Draft, step));
                }
            }
        }

        let (step, flight) = (Step::default(), Flight::new(Model::Target));
        let mut plan = Plan { step, flight, rows: limits.max_step_tokens, picks: limits.max_picks };
        batch.into_iter().for_each(|running| _ = plan.feed(running));
        self.prefill(&mut plan);
        if plan.step.feeds.is_empty() {
            return None;
        }
        self.running.values_mut().for_each(|running| running.publish(&mut self.pool));
        self.totals.generation.steps += 1;
        self.totals.prefill.computed_tokens += plan.flight.prefill_rows as u64;
        self.in_flight.push_back(Flight { rows: plan.step.tokens(), ..plan.flight });
        Some((Model::Target, plan.step))
    }

    /// The masks of the step just planned. They take time, so the step is submitted first.
    pub fn masks(&mut self) -> Vec<Mask> {
        let (mut masks, mut picks) = (Vec::new(), 0);
        for fed in self.in_flight.back().iter().flat_map(|flight| &flight.feeds) {
            let first = picks + fed.scores;
            picks += fed.picks();
            let Some(Running { entry, drafts, .. }) = self.running.get_mut(&fed.id) else { continue };
            let Some(constraint) = &mut entry.sequence.constraint else { continue };
            let mut paths = vec![Vec::new()];
            for draft in drafts {
                let before = &paths[draft.parent.map_or(0, |parent| parent as usize + 1)];
                paths.push([before, &[draft.token][..]].concat());
            }
            let allowed = paths.iter().map(|path| constraint.allowed(path));
            masks.extend((first as u32..picks as u32).zip(allowed).map(|(pick, allowed)| Mask { pick, allowed }));
        }
        masks
    }

    /// Whether to wait for a step in flight, rather than plan one without the sequences that need its outcome.
    ///
    /// Waiting idles the device for the moment that planning takes. Going ahead halves the speed of those left out.
    fn awaits_outcome(&self) -> bool {
        let Some(last) = self.in_flight.back() else { return false };
        if last.model == Model::Draft || self.terms.stages > 1 {
            return last.model == Model::Draft;
        }
        let (mut constrained, mut left_out) = (0, false);
        for running in self.running.values() {
            if running.is_verifying() {
                return true;
            }
            constrained += usize::from(running.sequence().constraint.is_some());
            left_out |= running.decodes() && !running.is_ready(true);
        }
        left_out && 4 * constrained > self.running.len()
    }

    /// The most drafts in a step: the rows and picks that the running sequences leave, or half if a prompt could use them.
    fn room_for_drafts(&self) -> usize {
        let spare = self.terms.limits.max_picks.min(self.terms.limits.max_step_tokens) - self.running.len();
        let could_admit = self.waiting.len() > 0 && !self.free_slots.is_empty();
        if could_admit || self.prefill_left() > 0 { spare / 2 } else { spare }
    }

    /// The tokens still to feed of a prompt that has begun.
    fn prefill_left(&self) -> usize {
        self.running.back().map_or(0, |(_, running)| running.prefill_left())
    }

    /// Gives each sequence the pages for its next token. While there are too few, the youngest goes back to the queue.
    fn make_room(&mut self) {
        let page_tokens = self.pool.page_tokens();
        let mut short: usize = self.running.values().map(|running| running.pages_short(page_tokens)).sum();
        while short > self.pool.available(self.running.len() == 1)
            && let Some((&id, youngest)) = self.running.back()
        {
            short -= youngest.pages_short(page_tokens);
            self.release(id, false).into_iter().for_each(|entry| self.waiting.push_front(entry));
            self.totals.generation.preemptions += 1;
        }
        if short > 0 {
            self.running.values_mut().for_each(|running| running.take_pages(&mut self.pool));
        }
    }

    /// Fills the rest of a step with prompts, cutting the last one short.
    fn prefill(&mut self, plan: &mut Plan) {
        let left = self.prefill_left();
        if self.terms.stages > 1 {
            let in_flight: usize = self.in_flight.iter().map(|flight| flight.prefill_rows).sum();
            let share = (in_flight + left + self.waiting.tokens()).div_ceil(self.terms.stages);
            plan.rows = plan.rows.min(share.max(FEWEST_CHUNK_PAGES * self.pool.page_tokens()));
        }
        if left > 0 && plan.has_room() {
            self.feed_youngest(plan);
        }
        // Those that wait for another to compute their prefix keep their turn, and a slot each.
        let mut passed = Vec::new();
        while plan.has_room()
            && passed.len() < self.free_slots.len()
            && let Some(&slot) = self.free_slots.last()
            && let Some(mut entry) = self.waiting.pop_front()
        {
            match entry.look_up(&self.pool, self.running.len()) {
                Ok(hits) => {
                    let (sampling, adapter) = (entry.sequence.sampling(), entry.sequence.adapter);
                    plan.step.admitted.push(Admission { slot, sampling, adapter });
                    self.start(entry, slot, hits);
                    self.feed_youngest(plan);
                }
                Err(Hindrance::Prefix(_)) => passed.push(entry),
                Err(Hindrance::Pages(_)) => {
                    passed.push(entry);
                    break;
                }
            }
        }
        passed.into_iter().rev().for_each(|entry| self.waiting.push_front(entry));
    }

    fn feed_youngest(&mut self, plan: &mut Plan) {
        plan.flight.prefill_rows += self.running.values_mut().next_back().map_or(0, |running| plan.feed(running));
    }

    fn start(&mut self, mut entry: Entry, slot: Slot, hits: Vec<Page>) {
        if let Some(prefilled) = &mut entry.prefilled {
            // After a preemption within the prompt, its rows are reported afresh.
            prefilled.logprobs.clear();
            prefilled.states.clear();
            if !std::mem::replace(&mut entry.started, true) {
                prefilled.cached_tokens = hits.len() * self.pool.page_tokens();
                self.totals.context_cache.hit_tokens += prefilled.cached_tokens as u64;
                self.totals.prefill.prompts += 1;
                self.totals.prefill.prompt_tokens += entry.sequence.prompt_len as u64;
            }
        }
        self.running.insert(entry.sequence.id, Running::new(entry, self.next_ticket, slot, hits, &mut self.pool));
        self.free_slots.pop();
        self.next_ticket += 1;
    }
}
