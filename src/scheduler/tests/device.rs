//! A toy model, both as a formula and as a device that keeps to the contract of a step and checks the scheduler's part.

use std::collections::HashMap;

use crate::backend::{Feed, Input, Limits, Observation, Outcome, Sample, Step};
use crate::sampling::{Constraint, Logprobs, Mask, Picking, Sampled, SequenceSampling};
use crate::scheduler::{Prefilled, Sequence};
use crate::{Adapter, Page, Slot, Token};

pub const PAGE_TOKENS: usize = 4;
pub const VOCAB: u32 = 23;
pub const STOP: Token = Token(0);
/// The values in a row of media.
pub const WIDTH: usize = 2;

fn mix(a: u64, b: u64) -> u64 {
    let product = (a.rotate_left(23) ^ b).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    product ^ product >> 29
}

/// What the cache holds at one place. Its `state` depends on all that came before.
#[derive(Clone, Copy, Default)]
struct Cell {
    before: u64,
    state: u64,
    token: u32,
}

impl Cell {
    fn then(self, token: Token, embedded: Option<&[f32]>, position: u32, adapter: Option<Adapter>) -> Self {
        let input = embedded.map_or(token.0.into(), |row| row.iter().fold(99, |hash, &value| mix(hash, value as u64)));
        let setting = mix(position.into(), adapter.map_or(0, |adapter| u64::from(adapter.0) + 1));
        Self { before: self.state, state: mix(mix(self.state, input), setting), token: token.0 }
    }

    fn value(self, salt: u32) -> f32 {
        (mix(self.state, salt.into()) % 4096) as f32
    }

    fn logprobs(self, token: Token, sampling: &SequenceSampling) -> Option<Logprobs> {
        let top = (0..sampling.params.logprobs?).map(|rank| (Token((token.0 + VOCAB - rank) % VOCAB), -2.0));
        Some(Logprobs { logprob: -self.value(token.0) / 4096.0, top: top.collect() })
    }

    /// Mostly a function of the last token, so that texts repeat. It is off by one for `errors` in 8 states.
    fn sample(self, sampling: &SequenceSampling, position: u32, answer: &[Token], mask: u32, errors: u64) -> Sampled {
        let counted = answer.iter().filter(|_| sampling.params.has_penalties());
        let noise = counted.fold(mix(sampling.params.seed, position.into()), |hash, token| mix(hash, token.0.into()));
        let hash = mix(self.state, noise);
        let first = if hash.is_multiple_of(4) { (hash >> 8) as u32 % VOCAB } else { self.token % 5 + 1 };
        let first = first + u32::from((hash >> 40) % 8 < errors);
        let token = (first..first + VOCAB).map(|token| Token(token % VOCAB)).find(|token| mask >> token.0 & 1 == 1);
        token.map_or(Sampled::Failed, |token| Sampled::Token(token, self.logprobs(token, sampling)))
    }
}

/// Forbids a third of the tokens, by the sum of the answer.
#[derive(Default)]
pub struct Rule(u32);

impl Constraint for Rule {
    fn allowed(&mut self, ahead: &[Token]) -> Vec<u32> {
        let allowed = |sum: u32| (0..VOCAB).filter(|token| token % 3 != sum % 3).map(|token| 1 << token).sum::<u32>();
        let sum =
            ahead.iter().try_fold(self.0, |sum, token| (allowed(sum) >> token.0 & 1 == 1).then_some(sum + token.0));
        vec![sum.map_or(0, allowed)]
    }

    fn advance(&mut self, token: Token) {
        assert_ne!(self.allowed(&[token]), [0], "a forbidden token was accepted");
        self.0 += token.0;
    }
}

/// A sequence's answer and the reports on its prompt, computed with no cache.
pub fn alone(mut sequence: Sequence) -> (Vec<Sampled>, Prefilled) {
    let sampling = sequence.sampling();
    let (mut cell, mut position, mut answer, mut prefilled) = (Cell::default(), 0, Vec::new(), Prefilled::default());
    for place in 0..sequence.max_len - 1 {
        position = sequence.positions.get(place).copied().unwrap_or(position + u32::from(place > 0));
        let media = sequence.media.iter().find(|media| media.places.contains(&place));
        let row = media.map(|media| &media.values[(place - media.places.start) * WIDTH..][..WIDTH]);
        cell = cell.then(sequence.tokens[place], row, position, sequence.adapter);
        for &point in sequence.observed.iter().filter(|_| place < sequence.prompt_len) {
            prefilled.states.entry(point).or_default().push(cell.value(point));
        }
        if let Some(&next) = sequence.tokens.get(place + 1) {
            prefilled.logprobs.extend(cell.logprobs(next, &sampling).filter(|_| sequence.scores_prompt));
            continue;
        }
        let so_far = &sequence.tokens[sequence.prompt_len..];
        let mask = sequence.constraint.as_mut().map_or(!0, |rule| rule.allowed(so_far)[0]);
        answer.push(cell.sample(&sampling, place as u32 + 1, so_far, mask, 0));
        match answer[answer.len() - 1] {
            Sampled::Token(token, _) if !sequence.stop_tokens.contains(&token) => sequence.tokens.push(token),
            _ => break,
        }
    }
    (answer, prefilled)
}

struct Seat {
    sampling: SequenceSampling,
    adapter: Option<Adapter>,
    table: Vec<Page>,
    answer: Vec<Token>,
    last: Option<Token>,
}

impl Seat {
    fn address(&self, place: u32) -> (Page, usize) {
        (self.table[place as usize / PAGE_TOKENS], place as usize % PAGE_TOKENS)
    }
}

#[derive(Default)]
pub struct Device {
    /// How far it is from the formula: see [`Cell::sample`].
    pub errors: u64,
    /// The keys and values moved so far.
    pub moves: usize,
    seats: HashMap<Slot, Seat>,
    cache: HashMap<(Page, usize), Cell>,
}

impl Device {
    pub fn run(&mut self, step: &Step, masks: &[Mask], limits: Limits) -> Outcome {
        assert!(step.tokens() <= limits.max_step_tokens && step.picks().count() <= limits.max_picks);
        self.apply(step);
        let mut writers = HashMap::new();
        for feed in &step.feeds {
            let end = feed.start + feed.tokens() as u32;
            assert!(end as usize <= limits.max_len && feed.slot.index() < limits.max_seqs && feed.input_len() > 0);
            assert_eq!(step.feeds.iter().filter(|other| other.slot == feed.slot).count(), 1);
            for place in feed.start..end {
                let writer = *writers.entry(self.seats[&feed.slot].address(place).0).or_insert(feed.slot);
                assert_eq!(writer, feed.slot, "two sequences write one page");
            }
        }
        let mut outcome = Outcome::default();
        for feed in &step.feeds {
            let rows = self.forward(feed, &writers);
            let seat = self.seats.get_mut(&feed.slot).unwrap();
            for &point in &feed.observed {
                let values = rows[..feed.input_len()].iter().map(|cell| cell.value(point)).collect();
                outcome.observations.push(Observation { slot: feed.slot, point, values });
            }
            for (row, pick) in feed.picks() {
                let mask = masks.iter().find(|mask| mask.pick as usize == outcome.sampled.len());
                let sample = |path: &[Token]| {
                    let (answer, mask) = ([&seat.answer, path].concat(), mask.map_or(!0, |mask| mask.allowed[0]));
                    rows[row].sample(&seat.sampling, pick.position, &answer, mask, self.errors)
                };
                let sampled = match &pick.picking {
                    Picking::Score(token) => Sampled::Token(*token, rows[row].logprobs(*token, &seat.sampling)),
                    Picking::Trial(path) => sample(path),
                    Picking::Next => sample(&[]),
                };
                if let (Picking::Next, &Sampled::Token(token, _)) = (&pick.picking, &sampled) {
                    seat.last = Some(token);
                    seat.answer.push(token);
                }
                outcome.sampled.push(sampled);
            }
            if matches!(feed.sample, Sample::Trials(_)) {
                seat.last = None;
            }
        }
        outcome
    }

    fn apply(&mut self, step: &Step) {
        for acceptance in &step.accepted {
            let seat = self.seats.get_mut(&acceptance.slot).unwrap();
            seat.answer.extend(&acceptance.tokens);
            for &(from, to) in &acceptance.moves {
                self.cache.insert(seat.address(to), self.cache[&seat.address(from)]);
                self.moves += 1;
            }
        }
        for admission in &step.admitted {
            let sampling = admission.sampling.clone();
            let answer = sampling.history.iter().skip(sampling.prompt_len as usize).copied().collect();
            let seat = Seat { sampling, adapter: admission.adapter, table: Vec::new(), answer, last: None };
            self.seats.insert(admission.slot, seat);
        }
        for grant in &step.pages {
            let table = &mut self.seats.get_mut(&grant.slot).unwrap().table;
            assert_eq!(table.len(), grant.index as usize);
            table.push(grant.page);
        }
    }

    fn forward(&mut self, feed: &Feed, writers: &HashMap<Page, Slot>) -> Vec<Cell> {
        let seat = &self.seats[&feed.slot];
        let context = (0..feed.start).map(|place| seat.address(place)).fold(Cell::default(), |before, address| {
            assert!(writers.get(&address.0).is_none_or(|&slot| slot == feed.slot), "a page is read as it is written");
            assert_eq!(self.cache[&address].before, before.state, "the cache holds another sequence's keys");
            self.cache[&address]
        });
        let input = match &feed.input {
            Input::Given(tokens) => tokens.clone(),
            Input::LastSampled => vec![seat.last.unwrap()],
        };
        let inputs = input.iter().enumerate().map(|(row, &token)| (token, row.checked_sub(1)));
        let drafts = (feed.drafts().iter()).map(|draft| {
            (draft.token, Some(draft.parent.map_or(input.len() - 1, |index| input.len() + index as usize)))
        });
        let embedded: HashMap<_, _> =
            feed.embedded.iter().flat_map(|part| (part.row as usize..).zip(part.values.chunks(WIDTH))).collect();
        assert!(embedded.keys().all(|&row| row < input.len()));
        let mut rows: Vec<Cell> = Vec::new();
        for ((token, parent), position) in inputs.chain(drafts).zip(feed.row_positions()) {
            let before = parent.map_or(context, |parent| rows[parent]);
            let cell = before.then(token, embedded.get(&rows.len()).copied(), position, seat.adapter);
            self.cache.insert(seat.address(feed.start + rows.len() as u32), cell);
            rows.push(cell);
        }
        rows
    }
}
