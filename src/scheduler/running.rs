//! A sequence that holds a slot: its pages, and what it is fed.

use std::ops::Range;

use super::pages::Pool;
use super::queue::Entry;
use super::speculation::{Drafter, Lookup};
use super::{Sequence, Ticket, keys};
use crate::backend::{Acceptance, Draft, Embedded, Feed, Input, PageGrant, Sample, Step};
use crate::{Page, Slot};

pub(super) struct Running {
    pub entry: Entry,
    pub ticket: Ticket,
    pub slot: Slot,
    pub pages: Vec<Page>,
    /// The places that planned steps put in the cache, less any drafts not yet accepted.
    pub fed: usize,
    /// The steps in flight that sample it.
    pub unseen: usize,
    /// The drafts of its next feed, until that retires.
    pub drafts: Vec<Draft>,
    /// What became of its last drafts, until the ranks are told.
    pub acceptance: Option<Acceptance>,
    /// Its n-grams, if they make its drafts.
    pub lookup: Option<Lookup>,
    /// Its state in the draft model, if that makes them.
    pub drafter: Option<Drafter>,
    /// The tokens that it had when it took the slot.
    prefill_len: usize,
    /// How many of its pages the ranks know of.
    granted: usize,
    /// How many of its pages the cache knows to be full.
    published: usize,
}

impl Running {
    /// Starts from the cached `pages`, and takes those that its other tokens need.
    pub fn new(entry: Entry, ticket: Ticket, slot: Slot, pages: Vec<Page>, pool: &mut Pool) -> Self {
        pages.iter().for_each(|&page| pool.share(page));
        let mut running = Self {
            fed: pages.len() * pool.page_tokens(),
            prefill_len: entry.sequence.tokens.len(),
            published: pages.len(),
            entry,
            ticket,
            slot,
            pages,
            unseen: 0,
            drafts: Vec::new(),
            acceptance: None,
            lookup: None,
            drafter: None,
            granted: 0,
        };
        running.take_pages(pool);
        let promises = running.entry.keys.iter().zip(&running.pages).skip(running.published);
        promises.for_each(|(&key, &page)| pool.promise(key, page));
        running
    }

    pub fn sequence(&self) -> &Sequence {
        &self.entry.sequence
    }

    /// The places to have in the cache before the next token can be sampled. The last of all is never fed.
    fn wanted(&self) -> usize {
        (self.sequence().tokens.len() + self.unseen).min(self.sequence().max_len - 1)
    }

    /// The tokens that it brought and that are still to be fed.
    pub fn prefill_left(&self) -> usize {
        self.prefill_len.saturating_sub(self.fed)
    }

    /// Whether it is past its prefill, and its last token is not yet being sampled.
    pub fn decodes(&self) -> bool {
        self.prefill_left() == 0 && self.fed < self.wanted()
    }

    pub fn is_verifying(&self) -> bool {
        self.unseen > 0 && !self.drafts.is_empty()
    }

    /// Whether it can be fed a token now, given whether the ranks can feed one that the leader has not seen.
    pub fn is_ready(&self, runs_ahead: bool) -> bool {
        self.decodes()
            && (self.unseen == 0 || runs_ahead && self.drafts.is_empty() && self.sequence().constraint.is_none())
    }

    pub fn pages_short(&self, page_tokens: usize) -> usize {
        self.wanted().div_ceil(page_tokens).saturating_sub(self.pages.len())
    }

    /// Takes the pages that it is short of, which must be available.
    pub fn take_pages(&mut self, pool: &mut Pool) {
        let short = self.pages_short(pool.page_tokens());
        self.pages.extend((0..short).map(|_| pool.take()));
    }

    /// Takes pages for up to `drafts` places after its tokens, leaving `spare`. Returns how many it has room for.
    pub fn reserve(&mut self, drafts: usize, pool: &mut Pool, spare: usize) -> usize {
        let len = self.sequence().tokens.len();
        while self.pages.len() * pool.page_tokens() < len + drafts && pool.available(false) > spare {
            self.pages.push(pool.take());
        }
        drafts.min(self.pages.len() * pool.page_tokens() - len)
    }

    /// Adds its next tokens to a step: at most `rows` of them, then its drafts.
    pub fn feed(&mut self, rows: usize, step: &mut Step) {
        step.accepted.extend(self.acceptance.take());
        grant(self.slot, &self.pages, &mut self.granted, step);
        let places = self.fed..self.wanted().min(self.fed + rows);
        let sample = match places.end == self.wanted() {
            false => Sample::Nothing,
            true if self.drafts.is_empty() => Sample::Next,
            true => Sample::Trials(self.drafts.clone()),
        };
        self.fed = places.end;
        self.unseen += usize::from(sample != Sample::Nothing);

        let sequence = self.sequence();
        step.masked |= sequence.constraint.is_some() && sample != Sample::Nothing;
        let known = sequence.tokens.get(places.clone());
        let input = known.map_or(Input::LastSampled, |tokens| Input::Given(tokens.to_vec()));
        let mut feed = Feed::new(self.slot, places.start as u32, input, sample);
        feed.positions = sequence.positions_at(places.clone());
        feed.embedded = embedded(sequence, &places);
        if self.entry.reports_rows() && places.start < sequence.prompt_len {
            feed.observed = sequence.observed.clone();
            if sequence.scores_prompt {
                feed.scored = sequence.tokens[places.start + 1..sequence.prompt_len.min(places.end + 1)].to_vec();
            }
        }
        step.feeds.push(feed);
    }

    /// How many of its pages planned steps have filled with tokens that are known to be its own. They get keys.
    fn full_pages(&mut self, page_tokens: usize) -> usize {
        let Entry { sequence, keys, caches: true, .. } = &mut self.entry else { return 0 };
        let unmoved = self.acceptance.as_ref().and_then(|acceptance| acceptance.moves.first());
        let pages = unmoved.map_or(self.fed, |&(_, to)| to as usize).min(sequence.tokens.len()) / page_tokens;
        keys::extend(keys, sequence, pages, page_tokens);
        pages
    }

    /// Offers its full pages to later steps.
    pub fn publish(&mut self, pool: &mut Pool) {
        for index in self.published..self.full_pages(pool.page_tokens()) {
            pool.fill(self.entry.keys[index], self.pages[index]);
            self.published += 1;
        }
    }

    /// Gives up its pages. If it has `ended`, its session keeps them.
    pub fn release(mut self, pool: &mut Pool, ended: bool) -> Entry {
        let full = self.full_pages(pool.page_tokens());
        let reuse = &self.sequence().reuse;
        let (pins, session) = (reuse.pinned / pool.page_tokens(), reuse.session.as_ref().filter(|_| ended));
        pool.release(&self.pages, &self.entry.keys[..full], pins, session);
        self.entry
    }
}

/// Tells the ranks of the pages after the first `granted`.
pub(super) fn grant(slot: Slot, pages: &[Page], granted: &mut usize, step: &mut Step) {
    step.pages.extend((*granted..pages.len()).map(|index| PageGrant { slot, index: index as u32, page: pages[index] }));
    *granted = pages.len();
}

fn embedded(sequence: &Sequence, places: &Range<usize>) -> Vec<Embedded> {
    let parts = sequence.media_at(places.clone()).map(|media| {
        let (start, end) = (places.start.max(media.places.start), places.end.min(media.places.end));
        let offset = |place: usize| (place - media.places.start) * (media.values.len() / media.places.len());
        Embedded { row: (start - places.start) as u32, values: media.values[offset(start)..offset(end)].to_vec() }
    });
    parts.collect()
}
