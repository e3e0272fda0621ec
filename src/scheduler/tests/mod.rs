//! The scheduler, led as the runtime leads it, over a toy model.

mod batching;
mod cache;
mod device;
mod mixed;
mod speculation;

use std::time::Duration;

use self::device::{Device, PAGE_TOKENS, VOCAB};
use super::*;
use crate::Token;
use crate::backend::{Input, Limits, Outcome, Step};
use crate::sampling::SamplingParams;

/// One stage with no run-ahead, and a cache of all `pages`.
fn terms(max_seqs: usize, max_step_tokens: usize, pages: usize) -> Terms {
    let limits = Limits { max_seqs, max_step_tokens, max_picks: max_step_tokens, max_len: pages * PAGE_TOKENS };
    let capacity = Capacity { pages, page_tokens: PAGE_TOKENS, cached_pages: pages };
    Terms { limits, capacity, stages: 1, steps_in_flight: 1 }
}

/// A sequence whose prompt is the start of a numbered `text`, and that no token stops.
fn sequence(id: u64, text: u32, prompt_len: usize, answer_len: usize) -> Sequence {
    let prompt = (0..prompt_len as u32).map(|place| Token((text + place * (text / VOCAB + 1)) % VOCAB)).collect();
    let params = SamplingParams { seed: id, ..SamplingParams::default() };
    Sequence { id: RequestId(id), ..Sequence::new(prompt, prompt_len + answer_len, vec![], params) }
}

struct Leader {
    scheduler: Scheduler,
    target: Device,
    draft: Device,
    outcomes: VecDeque<(Outcome, Duration)>,
    /// The microseconds of a step and of each of its rows, for the target and for the draft model.
    costs: [(u64, u64); 2],
    clock: Duration,
    /// Every step, with the number that were in flight before it.
    steps: Vec<(Model, Step, usize)>,
}

impl Leader {
    fn new(terms: Terms, drafting: Option<SpecDecodeDraftingConfig>) -> Self {
        Self {
            scheduler: Scheduler::new(terms, drafting),
            target: Device::default(),
            draft: Device::default(),
            outcomes: VecDeque::new(),
            costs: [(1000, 30), (200, 6)],
            clock: Duration::ZERO,
            steps: Vec::new(),
        }
    }

    /// One turn of the main loop.
    fn turn(&mut self) -> Vec<Progress> {
        let Terms { limits, stages, .. } = self.scheduler.terms;
        let planned = self.scheduler.plan();
        assert!(planned.is_some() || !self.outcomes.is_empty() || self.scheduler.is_idle(), "it is stuck");
        if let Some((model, step)) = planned {
            assert!(stages == 1 || step.feeds.iter().all(|feed| feed.input != Input::LastSampled));
            let masks = if step.masked { self.scheduler.masks() } else { Vec::new() };
            let device = if model == Model::Target { &mut self.target } else { &mut self.draft };
            let (fixed, per_row) = self.costs[model as usize];
            let took = Duration::from_micros(fixed + per_row * step.tokens() as u64);
            self.outcomes.push_back((device.run(&step, &masks, limits), took));
            self.clock += took;
            self.steps.push((model, step, self.outcomes.len() - 1));
            if !self.scheduler.is_full() {
                return Vec::new();
            }
        }
        self.outcomes.pop_front().map_or(Vec::new(), |(outcome, took)| self.scheduler.retire(outcome, took))
    }

    /// Runs sequences to their ends, and returns the tokens that each found in the cache, by id.
    fn run(&mut self, sequences: impl IntoIterator<Item = Sequence>) -> Vec<usize> {
        sequences.into_iter().for_each(|sequence| self.scheduler.add(sequence));
        let mut cached = BTreeMap::new();
        while !self.scheduler.is_idle() {
            cached.extend(self.turn().into_iter().filter_map(|it| Some((it.id, it.prefilled?.cached_tokens))));
        }
        cached.into_values().collect()
    }

    /// The rows of each feed of each step so far.
    fn rows(&self) -> Vec<Vec<usize>> {
        self.steps.iter().map(|(_, step, _)| step.feeds.iter().map(|feed| feed.tokens()).collect()).collect()
    }
}
