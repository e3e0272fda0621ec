//! Which guesses to make, and which of them to verify. The choice changes the time that an answer takes, never its tokens.

mod estimates;
mod model;
mod ngram;
mod rounds;

use std::time::Duration;

use self::estimates::{Cost, Odds, Timings};
pub(super) use self::model::Drafter;
pub(super) use self::ngram::Lookup;
use super::pages::Pool;
use super::retire::{Fed, Flight};
use super::{DraftSource, Model, Running, Sequence, SpecDecodeDraftingConfig, Terms};
use crate::Token;
use crate::backend::{Draft, Step};

/// Verifying must promise this many times the speed of a plain step, since the leader cannot run ahead of it.
const LEAST_SPEEDUP: f64 = 1.03;
/// The share of the time that a draft model which does not pay may use to find out whether it would again.
const PROBING_SHARE: f64 = 0.01;

/// A token that may come.
struct Guess {
    token: Token,
    /// The earlier guess that it follows.
    parent: Option<usize>,
    /// The chance that it is accepted: no more than its parent's.
    chance: f32,
}

/// What must happen before a batch is fed.
pub(super) enum Verdict {
    /// Nothing: its sequences have their drafts, if any.
    Proceed,
    /// The steps in flight must retire.
    Wait,
    /// This step of the draft model.
    Draft(Step, Vec<Fed>),
}

pub(super) struct Speculator {
    config: SpecDecodeDraftingConfig,
    terms: Terms,
    /// Those of all sequences, which a new one starts from.
    odds: Odds,
    target: Timings,
    draft: Timings,
    /// The time that probing may take.
    credit: f64,
}

impl Speculator {
    pub fn new(config: SpecDecodeDraftingConfig, terms: Terms) -> Self {
        let odds = Odds::new(if config.source == DraftSource::Ngram { ngram::CHANCES } else { model::CHANCES });
        Self { config, terms, odds, target: Timings::default(), draft: Timings::default(), credit: 0.0 }
    }

    /// Whether every step waits for those in flight, as the draft model runs before it whatever that costs.
    pub fn always_drains(&self) -> bool {
        self.config.source != DraftSource::Ngram && !self.config.adaptive
    }

    /// Learns from the time of a step. Only one that `could_draft` earns time for probing, or a request would pay for
    /// all those before it that opted out.
    pub fn time(&mut self, flight: &Flight, took: Duration, could_draft: bool) {
        let (rows, seconds) = (flight.rows as f64, took.as_secs_f64());
        if flight.model == Model::Draft {
            self.draft.record(rows, seconds);
            self.credit = 0.0;
        } else if flight.prefill_rows == 0 {
            self.target.record(rows, seconds);
            self.credit += if could_draft { PROBING_SHARE * seconds } else { 0.0 };
        }
    }

    /// Gives at most `room` drafts to the sequences of `batch`, which are about to decode. They leave a page for each of
    /// the `running`.
    pub fn prepare(
        &mut self,
        batch: &mut [&mut Running],
        pool: &mut Pool,
        room: usize,
        running: usize,
        busy: bool,
    ) -> Verdict {
        let answering = batch.iter_mut().filter(|member| member.entry.prefilled.is_none());
        answering.for_each(|member| self.follow(member, pool));
        // A step of the draft model would empty the pipeline.
        let may_draft = !(busy && self.terms.stages > 1 && self.config.adaptive);
        if self.config.source != DraftSource::Ngram && may_draft {
            let chosen = self.choose_drafters(batch, room);
            if busy && !chosen.is_empty() {
                return Verdict::Wait;
            }
            if let Some(verdict) = self.draft_step(batch, &chosen, pool, running) {
                return verdict;
            }
        }
        let drafts = self.choose_drafts(batch, room);
        if batch.iter().zip(&drafts).any(|(member, drafts)| member.unseen > 0 && !drafts.is_empty()) {
            return Verdict::Wait;
        }
        for (member, mut drafts) in batch.iter_mut().zip(drafts).filter(|(_, drafts)| !drafts.is_empty()) {
            drafts.truncate(member.reserve(drafts.len(), pool, running));
            member.drafts = drafts;
        }
        Verdict::Proceed
    }

    /// Brings a sequence's source of guesses up to its tokens.
    fn follow(&mut self, Running { entry, lookup, drafter, pages, .. }: &mut Running, pool: &mut Pool) {
        let Sequence { tokens, media, speculates: true, .. } = &entry.sequence else { return };
        let (branches, odds) = (self.config.drafting_top_k, &mut self.odds);
        match self.config.source {
            DraftSource::Ngram => {
                lookup.get_or_insert_with(|| Lookup::new(tokens, branches, odds.fork())).follow(tokens, odds);
            }
            DraftSource::Model(_) if media.is_empty() => {
                let drafter = drafter.get_or_insert_with(|| Drafter::new(tokens.len(), branches, odds.fork()));
                drafter.follow(tokens, pages, pool, odds);
            }
            // The draft model cannot see images.
            DraftSource::Model(_) => {}
        }
    }

    /// The most drafts that a sequence can use, and the most in a row. The answer's last token needs none.
    fn bounds(&self, sequence: &Sequence) -> (usize, usize) {
        let most = (self.config.verify_size - 1).min(sequence.max_len - 1 - sequence.tokens.len());
        (most, most.min(self.config.drafting_step))
    }

    /// The drafts of each member: the likeliest guesses of all, for as long as each raises the tokens per second.
    fn choose_drafts(&self, batch: &[&mut Running], room: usize) -> Vec<Vec<Draft>> {
        let cost = self.target.cost().unwrap_or(Cost::USUAL);
        let (mut tokens, mut time) = (batch.len() as f64, cost.of(batch.len() as f64));
        let plain_speed = tokens / time;
        let floor = if self.config.adaptive { (plain_speed * cost.per_row) as f32 } else { 0.0 };
        let mut offers = Vec::new();
        for (index, member) in batch.iter().enumerate() {
            let (sequence, (most, depth)) = (member.sequence(), self.bounds(member.sequence()));
            let guesses = match (&member.lookup, &member.drafter) {
                (Some(lookup), _) => lookup.guesses(&sequence.tokens, depth, floor),
                (_, Some(drafter)) => drafter.guesses(),
                _ => continue,
            };
            offers.extend(likeliest_first(&guesses, sequence).take(most).map(|(chance, draft)| (chance, index, draft)));
        }
        offers.sort_by(|(a, ..), (b, ..)| b.total_cmp(a));

        let mut drafts = vec![Vec::new(); batch.len()];
        for (chance, index, draft) in offers.into_iter().take(room) {
            if self.config.adaptive && f64::from(chance) * time <= tokens * cost.per_row {
                break;
            }
            (tokens, time) = (tokens + f64::from(chance), time + cost.per_row);
            drafts[index].push(draft);
        }
        if self.config.adaptive && tokens / time < LEAST_SPEEDUP * plain_speed { Vec::new() } else { drafts }
    }
}

/// Guesses as drafts, each with its chance. Any number of the first make a tree. Nothing follows a stop token, so
/// there is no use in guessing one.
fn likeliest_first(guesses: &[Guess], sequence: &Sequence) -> impl Iterator<Item = (f32, Draft)> {
    let mut order: Vec<_> = (0..guesses.len()).collect();
    order.sort_by(|&a, &b| guesses[b].chance.total_cmp(&guesses[a].chance));
    let (mut numbers, mut next) = (vec![None; guesses.len()], 0..);
    order.into_iter().filter(|&index| !sequence.stop_tokens.contains(&guesses[index].token)).filter_map(move |index| {
        let Guess { token, parent, chance } = guesses[index];
        let parent = parent.map_or(Some(None), |parent| numbers[parent].map(Some))?;
        numbers[index] = next.next();
        Some((chance, Draft { token, parent }))
    })
}
