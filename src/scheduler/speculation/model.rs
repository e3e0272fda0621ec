//! Guesses from a draft model, which samples with the sequence's own options and noise.
//!
//! A sequence has the same slot and pages in both models. So the draft model needs no allocator, and what it has
//! computed for a shared or cached page stays with that page.

use std::collections::HashSet;

use super::Guess;
use super::estimates::{CLASSES, Odds};
use crate::backend::{Acceptance, Admission, Draft, Feed, Input, MAX_DRAFTS, Sample, Step};
use crate::sampling::Sampled;
use crate::scheduler::Sequence;
use crate::scheduler::pages::Pool;
use crate::scheduler::running::grant;
use crate::{Page, Slot, Token};

/// The class that all guesses count in. The others divide them by the probability that the draft model gave them.
const ANY: usize = 0;
/// What is assumed of the classes at first.
pub(super) const CHANCES: [f32; CLASSES] = [0.7, 0.25, 0.4, 0.55, 0.65, 0.75, 0.85, 0.95];

/// One token that the draft model sampled.
struct Link {
    token: Token,
    class: usize,
    /// The chance that it and those before it are right.
    chance: f32,
    /// The likeliest other tokens, each with its chance.
    siblings: Vec<(Token, f32)>,
}

/// The draft model's view of one sequence. It falls behind while it is not asked.
pub(in crate::scheduler) struct Drafter {
    /// The sequence's length when the chain began.
    len: usize,
    /// How many of the sequence's tokens are in the draft model's cache.
    fed: usize,
    /// How many its penalties have counted, once it has the slot.
    counted: Option<usize>,
    granted: usize,
    /// How many pages the pool knows it to have filled.
    published: usize,
    /// The guesses after the sequence's tokens. All but the last have been fed.
    chain: Vec<Link>,
    /// Whether the chain has reached the end of the answer.
    closed: bool,
    /// Whether it is to guess once even at a loss, to keep the estimates fresh.
    pub probes: bool,
    branches: usize,
    odds: Odds,
}

/// What the feeds of one draft step share.
#[derive(Default)]
pub(super) struct DraftStep {
    pub step: Step,
    /// The rows left for catching up.
    pub spare_rows: usize,
    /// The pages that feeds write. Sequences that share a page must not both write it.
    written: HashSet<Page>,
}

impl Drafter {
    pub(super) fn new(len: usize, branches: usize, odds: Odds) -> Self {
        let chain = Vec::new();
        Self {
            len,
            fed: 0,
            counted: None,
            granted: 0,
            published: 0,
            chain,
            closed: false,
            probes: false,
            branches,
            odds,
        }
    }

    /// Compares the chain with the tokens that are new, and skips the pages that others have filled.
    pub(super) fn follow(&mut self, tokens: &[Token], pages: &[Page], pool: &mut Pool, all: &mut Odds) {
        if tokens.len() > self.len {
            for (index, (link, &token)) in self.chain.iter().zip(&tokens[self.len..]).enumerate() {
                [ANY, link.class].into_iter().for_each(|class| self.odds.record(all, class, link.token == token));
                if link.token != token {
                    break;
                }
                self.fed += usize::from(index + 1 < self.chain.len());
            }
            self.chain.clear();
            (self.len, self.closed) = (tokens.len(), false);
        }
        // The page with the last token is still the sequence's own, and may be written again.
        let page_tokens = pool.page_tokens();
        for &page in pages.iter().take((self.len - 1) / page_tokens).skip(self.published) {
            let end = (self.published + 1) * page_tokens;
            if self.fed < end && !pool.is_drafted(page) {
                break;
            }
            pool.set_drafted(page);
            (self.fed, self.published) = (self.fed.max(end), self.published + 1);
        }
    }

    /// The guesses in the chain.
    pub(super) fn depth(&self) -> usize {
        self.chain.len()
    }

    /// The tokens to feed before the last.
    pub(super) fn lag(&self) -> usize {
        (self.len - 1).saturating_sub(self.fed)
    }

    /// The chance that one more guess would be accepted, unless there can be none.
    pub(super) fn prospect(&self) -> Option<f32> {
        (!self.closed).then(|| self.reach() * self.odds.chance(ANY))
    }

    fn reach(&self) -> f32 {
        self.chain.last().map_or(1.0, |link| link.chance)
    }

    /// Adds the feed that makes the next guess, or catches up towards it. It takes up to `depth() + 1` rows and any
    /// spare ones. Returns whether there is one.
    pub(super) fn feed(
        &mut self,
        sequence: &Sequence,
        slot: Slot,
        pages: &[Page],
        pool: &Pool,
        plan: &mut DraftStep,
    ) -> bool {
        let (last, penalized) = (self.len - 1, sequence.params.has_penalties());
        let (start, page_tokens) = (self.fed.min(last), pool.page_tokens());
        let wanted = self.len.min(start + 1 + plan.spare_rows);
        let blocked = (start / page_tokens..wanted.div_ceil(page_tokens))
            .find(|&index| pool.is_drafted(pages[index]) || !plan.written.insert(pages[index]));
        let end = blocked.map_or(wanted, |index| index * page_tokens);
        if end <= start {
            return false;
        }
        plan.spare_rows -= end - start - 1;
        self.fed = end;
        let knows_all = self.count(sequence, slot, &mut plan.step);
        grant(slot, pages, &mut self.granted, &mut plan.step);

        let known = Input::Given(sequence.tokens[start..end].to_vec());
        let (start, input, sample) = match self.chain.last() {
            _ if end < self.len || !knows_all => (start, known, Sample::Nothing),
            // A counted token cannot be taken back, so with penalties the whole chain is tried each time.
            _ if penalized => {
                let links = self.chain.iter().zip(0u32..);
                let drafts = links.map(|(link, index)| Draft { token: link.token, parent: index.checked_sub(1) });
                (start, known, Sample::Trials(drafts.collect()))
            }
            Some(link) => (last + self.chain.len(), Input::Given(vec![link.token]), Sample::Next),
            None => (start, known, Sample::Next),
        };
        plan.step.feeds.push(Feed::new(slot, start as u32, input, sample));
        true
    }

    /// Takes the slot, or tells its penalties of more of the answer. Returns whether they then know all of it.
    fn count(&mut self, sequence: &Sequence, slot: Slot, step: &mut Step) -> bool {
        let counted = match self.counted {
            None => {
                let mut sampling = sequence.sampling();
                sampling.params.logprobs = Some(if self.branches > 1 { self.branches as u32 } else { 0 });
                step.admitted.push(Admission { slot, sampling, adapter: None });
                self.len
            }
            Some(counted) if counted < self.len && sequence.params.has_penalties() => {
                let end = self.len.min(counted + MAX_DRAFTS + 1);
                step.accepted.push(Acceptance { slot, tokens: sequence.tokens[counted..end].to_vec(), moves: vec![] });
                end
            }
            Some(_) => self.len,
        };
        self.counted = Some(counted);
        counted == self.len
    }

    /// Adds what the draft model sampled.
    pub fn extend(&mut self, sampled: &Sampled, sequence: &Sequence) {
        self.probes = false;
        match sampled {
            &Sampled::Token(token, Some(ref logprobs)) if !sequence.stop_tokens.contains(&token) => {
                let probability = logprobs.logprob.exp();
                let class = (1 + (probability * (CLASSES - 1) as f32) as usize).min(CLASSES - 1);
                let chance = self.reach() * self.odds.chance(class);
                let share = |logprob: f32| (logprob.exp() / (1.0 - probability).max(0.0)).min(1.0);
                let others = logprobs.top.iter().filter(|(other, _)| *other != token).take(self.branches - 1);
                let siblings = others.map(|&(other, logprob)| (other, (self.reach() - chance) * share(logprob)));
                self.chain.push(Link { token, class, chance, siblings: siblings.collect() });
            }
            _ => self.closed = true,
        }
    }

    /// The chain, with the siblings as its leaves.
    pub(super) fn guesses(&self) -> Vec<Guess> {
        let (mut guesses, mut parent) = (Vec::new(), None);
        for Link { token, chance, siblings, .. } in &self.chain {
            let own = guesses.len();
            guesses.push(Guess { token: *token, parent, chance: *chance });
            guesses.extend(siblings.iter().map(|&(token, chance)| Guess { token, parent, chance }));
            parent = Some(own);
        }
        guesses
    }
}
