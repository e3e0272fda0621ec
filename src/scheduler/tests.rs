//! The scheduler against a device whose next token is a hash of what it finds in its paged cache.

use std::collections::HashMap;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::Token;
use crate::backend::Input;
use crate::sampling::SamplingParams;

const PAGE_TOKENS: usize = 4;
const STOP: Token = Token(0);

fn next_token(tokens: impl Iterator<Item = Token>) -> Token {
    Token((tokens.fold(7u64, |hash, token| (hash * 131 + u64::from(token.0)) % 1_000_003) % 23) as u32)
}

fn sequence(id: usize, prompt: Vec<Token>, max_len: usize) -> Sequence {
    Sequence { id: RequestId(id as u64), ..Sequence::new(prompt, max_len, vec![STOP], SamplingParams::default()) }
}

fn new(limits: Limits, pages: usize) -> Scheduler {
    let capacity = Capacity { pages, page_tokens: PAGE_TOKENS, cached_pages: 0 };
    Scheduler::new(Terms { limits, capacity, stages: 1, steps_in_flight: 3 }, None)
}

fn alone(sequence: &Sequence) -> Vec<Token> {
    let mut tokens = sequence.tokens.clone();
    while tokens.len() < sequence.max_len && tokens[sequence.prompt_len..].last() != Some(&STOP) {
        tokens.push(next_token(tokens.iter().copied()));
    }
    tokens.split_off(sequence.prompt_len)
}

#[derive(Default)]
struct Device {
    tables: HashMap<Slot, Vec<Page>>,
    cache: HashMap<(Page, usize), Token>,
    last: HashMap<Slot, Token>,
    admissions: usize,
}

impl Device {
    fn run(&mut self, step: &Step) -> Outcome {
        for Admission { slot, .. } in &step.admitted {
            self.tables.insert(*slot, Vec::new());
            self.last.remove(slot);
            self.admissions += 1;
        }
        for grant in &step.pages {
            let table = self.tables.get_mut(&grant.slot).unwrap();
            assert_eq!(table.len(), grant.index as usize);
            table.push(grant.page);
        }
        let outcomes = step.feeds.iter().filter_map(|feed| {
            let place = |position: usize| (self.tables[&feed.slot][position / PAGE_TOKENS], position % PAGE_TOKENS);
            let tokens = match &feed.input {
                Input::Given(tokens) => tokens.clone(),
                Input::LastSampled => vec![self.last[&feed.slot]],
            };
            self.cache.extend((feed.start as usize..).zip(tokens).map(|(position, token)| (place(position), token)));
            (feed.sample == Sample::Next).then(|| {
                let token = next_token((0..feed.end() as usize).map(|position| self.cache[&place(position)]));
                self.last.insert(feed.slot, token);
                Sampled::Token(token, None)
            })
        });
        Outcome { sampled: outcomes.collect(), observations: vec![] }
    }
}

#[test]
fn answers_do_not_depend_on_batching_chunking_preemption_or_run_ahead() {
    let mut readmissions = 0;
    for seed in 0..200 {
        let mut random = StdRng::seed_from_u64(seed);
        let max_seqs = random.random_range(1..6);
        let limits = Limits { max_seqs, max_step_tokens: random.random_range(max_seqs..20), max_picks: 8, max_len: 40 };
        let mut scheduler = new(limits, random.random_range(10..24));
        let depth = random.random_range(1..4);
        let sequences: Vec<Sequence> = (0..12)
            .map(|id| {
                let prompt: Vec<Token> =
                    (0..random.random_range(1..40)).map(|_| Token(random.random_range(0..23))).collect();
                let max_len = random.random_range(prompt.len() + 1..=40);
                sequence(id, prompt, max_len)
            })
            .collect();

        let (mut device, mut outcomes) = (Device::default(), VecDeque::new());
        let (mut added, mut answers, mut ended) = (0, vec![Vec::new(); 12], [false; 12]);
        let mut cancelled = Vec::new();
        for turn in 0.. {
            assert!(turn < 5000, "seed {seed} makes no progress");
            if added < 12 && random.random_bool(0.5) {
                scheduler.add(sequence(added, sequences[added].tokens.clone(), sequences[added].max_len));
                added += 1;
            } else if added == 12 && scheduler.is_idle() {
                break;
            } else if added > 0 && random.random_bool(0.02) {
                let id = random.random_range(0..added);
                scheduler.remove(RequestId(id as u64));
                cancelled.push(id);
                ended[id] = true;
            }
            let step = scheduler.plan();
            if let Some(step) = &step {
                assert!(step.tokens() <= limits.max_step_tokens && step.feeds.len() <= max_seqs);
                outcomes.push_back(device.run(step));
            }
            if outcomes.len() == depth || (step.is_none() && !outcomes.is_empty()) {
                for Progress { id, sampled, finish, .. } in scheduler.retire(outcomes.pop_front().unwrap()) {
                    let Sampled::Token(token, _) = sampled else { panic!("no step fails") };
                    assert!(!std::mem::replace(&mut ended[id.0 as usize], finish.is_some()), "a token after the end");
                    assert_eq!(finish == Some(FinishReason::Stop), token == STOP);
                    answers[id.0 as usize].push(token);
                }
            }
        }

        assert_eq!(ended, [true; 12]);
        for (id, (sequence, answer)) in sequences.iter().zip(&answers).enumerate() {
            let whole = alone(sequence);
            let len = if cancelled.contains(&id) { answer.len() } else { whole.len() };
            assert_eq!(answer, &whole[..len], "seed {seed}, request {id}");
        }
        readmissions += device.admissions.saturating_sub(12);
    }
    assert!(readmissions > 20, "preemption was hardly exercised");
}

#[test]
fn a_long_prompt_is_chunked_without_holding_up_decodes() {
    let limits = Limits { max_seqs: 2, max_step_tokens: 8, max_picks: 8, max_len: 40 };
    let mut scheduler = new(limits, 20);
    scheduler.add(sequence(0, vec![Token(1); 3], 40));
    scheduler.add(sequence(1, vec![Token(2); 15], 40));
    let mut feeds = || {
        scheduler
            .plan()
            .unwrap()
            .feeds
            .iter()
            .map(|feed| (feed.tokens(), feed.sample == Sample::Next))
            .collect::<Vec<_>>()
    };
    assert_eq!(feeds(), [(3, true), (5, false)]);
    assert_eq!(feeds(), [(1, true), (7, false)]);
    assert_eq!(feeds(), [(1, true), (3, true)]);
}

#[test]
fn a_failed_sample_ends_only_its_own_sequence() {
    let limits = Limits { max_seqs: 2, max_step_tokens: 8, max_picks: 8, max_len: 8 };
    let mut scheduler = new(limits, 8);
    (0..2).for_each(|id| scheduler.add(sequence(id, vec![Token(1)], 8)));
    scheduler.plan().unwrap();
    let progress = scheduler
        .retire(Outcome { sampled: vec![Sampled::Failed, Sampled::Token(Token(5), None)], observations: vec![] });
    assert_eq!((progress[0].id, &progress[0].sampled), (RequestId(0), &Sampled::Failed));
    let feeds = scheduler.plan().unwrap().feeds;
    assert_eq!(feeds.iter().map(|feed| &feed.input).collect::<Vec<_>>(), [&Input::Given(vec![Token(5)])]);
}
