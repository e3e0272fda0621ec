//! What comes of a step.

use std::time::Duration;

use super::{Model, Progress, Running, Scheduler, SpeculationMetrics, Ticket};
use crate::backend::{Acceptance, Feed, Observation, Outcome, Sample};
use crate::sampling::Sampled;
use crate::{RequestId, Slot};

/// A step that is planned and not yet retired.
pub(super) struct Flight {
    pub model: Model,
    pub feeds: Vec<Fed>,
    pub rows: usize,
    /// Those of its rows that are prompts, or are recomputed.
    pub prefill_rows: usize,
}

impl Flight {
    pub fn new(model: Model) -> Self {
        Self { model, feeds: Vec::new(), rows: 0, prefill_rows: 0 }
    }
}

/// One feed of a step in flight.
pub(super) struct Fed {
    pub id: RequestId,
    ticket: Ticket,
    slot: Slot,
    /// Its first picks, which score the prompt.
    pub scores: usize,
    /// The picks after those.
    samples: usize,
}

impl Fed {
    pub fn new(running: &Running, feed: &Feed) -> Self {
        let samples = usize::from(feed.sample != Sample::Nothing) + feed.drafts().len();
        Self { id: running.sequence().id, ticket: running.ticket, slot: feed.slot, scores: feed.scored.len(), samples }
    }

    pub fn picks(&self) -> usize {
        self.scores + self.samples
    }
}

impl Scheduler {
    /// Takes in the outcome of the oldest step in flight, and the time that the ranks spent on it.
    pub fn retire(&mut self, Outcome { mut sampled, mut observations }: Outcome, took: Duration) -> Vec<Progress> {
        let flight = self.in_flight.pop_front().expect("a step is planned before it is retired");
        let picks: usize = flight.feeds.iter().map(Fed::picks).sum();
        assert_eq!(picks, sampled.len(), "a step's outcomes do not match its feeds");
        if let Some(speculator) = &mut self.speculator {
            let has_drafter = |fed: &Fed| self.running.get(&fed.id).is_some_and(|running| running.drafter.is_some());
            speculator.time(&flight, took, flight.feeds.iter().any(has_drafter));
        }
        let (mut progress, mut rest) = (Vec::with_capacity(flight.feeds.len()), &mut sampled[..]);
        for fed in &flight.feeds {
            let own;
            (own, rest) = rest.split_at_mut(fed.picks());
            let Some(running) = self.running.get_mut(&fed.id).filter(|running| running.ticket == fed.ticket) else {
                continue;
            };
            if flight.model == Model::Draft {
                if let (Some(drafter), Some(guess)) = (&mut running.drafter, own.last()) {
                    drafter.extend(guess, &running.entry.sequence);
                }
                continue;
            }
            let (scores, samples) = own.split_at_mut(fed.scores);
            let observed = observations.extract_if(.., |observation| observation.slot == fed.slot);
            let (before, speculation) = (progress.len(), &mut self.totals.speculation);
            let ended = if running.report(scores, observed) {
                !samples.is_empty() && running.accept(samples, &mut progress, speculation)
            } else {
                running.accept(&mut [Sampled::Failed], &mut progress, &mut SpeculationMetrics::default())
            };
            let tokens = progress[before..].iter().filter(|progress| progress.sampled != Sampled::Failed);
            self.totals.generation.tokens += tokens.count() as u64;
            if ended {
                self.release(fed.id, true);
            }
        }
        progress
    }
}

impl Running {
    /// Keeps what a chunk of the prompt has reported. Returns whether all its tokens could be scored.
    fn report(&mut self, scores: &mut [Sampled], observed: impl Iterator<Item = Observation>) -> bool {
        let Some(prefilled) = &mut self.entry.prefilled else { return true };
        observed
            .for_each(|Observation { point, values, .. }| prefilled.states.entry(point).or_default().extend(values));
        scores.iter_mut().all(|score| match score {
            Sampled::Token(_, logprobs) => logprobs.take().map(|logprobs| prefilled.logprobs.push(logprobs)).is_some(),
            Sampled::Failed => false,
        })
    }

    /// Adds the token sampled after the input, and while that is a draft, the one sampled after it. Returns whether the
    /// answer has ended.
    fn accept(&mut self, samples: &mut [Sampled], progress: &mut Vec<Progress>, all: &mut SpeculationMetrics) -> bool {
        self.unseen = self.unseen.saturating_sub(1);
        let (drafts, entry) = (std::mem::take(&mut self.drafts), &mut self.entry);
        let (first_draft, known) = (self.fed as u32, entry.sequence.tokens.len());
        let (mut parent, mut moves) = (None, Vec::new());
        let mut count = |change: SpeculationMetrics, own: &mut SpeculationMetrics| {
            *own += change;
            *all += change;
        };
        if !drafts.is_empty() {
            let verified =
                SpeculationMetrics { iterations: 1, drafted_tokens: drafts.len() as u64, accepted_tokens: 0 };
            count(verified, &mut entry.speculation);
        }
        let ended = loop {
            let sampled =
                std::mem::replace(&mut samples[parent.map_or(0, |draft| draft as usize + 1)], Sampled::Failed);
            let (finish, guessed) = match sampled {
                Sampled::Token(token, _) => (
                    entry.sequence.push(token),
                    drafts.iter().position(|draft| draft.parent == parent && draft.token == token),
                ),
                Sampled::Failed => (None, None),
            };
            if guessed.is_some() {
                count(SpeculationMetrics { accepted_tokens: 1, ..Default::default() }, &mut entry.speculation);
            }
            let ended = finish.is_some() || sampled == Sampled::Failed;
            let (id, prefilled, speculation) = (entry.sequence.id, entry.prefilled.take(), entry.speculation);
            progress.push(Progress { id, prefilled, speculation, sampled, finish });
            let Some(draft) = guessed.filter(|_| !ended) else { break ended };
            let (from, to) = (first_draft + draft as u32, self.fed as u32);
            moves.extend((from != to).then_some((from, to)));
            self.fed += 1;
            parent = Some(draft as u32);
        };
        if !drafts.is_empty() {
            let tokens = entry.sequence.tokens[known..].to_vec();
            self.acceptance = Some(Acceptance { slot: self.slot, tokens, moves });
        }
        ended
    }
}
