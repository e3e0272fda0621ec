//! The KV pages, and the context cache that keeps the full ones for later requests.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use super::keys::Key;
use super::{Capacity, ContextCacheMetrics};
use crate::{Page, SessionId};

/// Who wants a cached page kept. The first kind is evicted first, unless there are too many pins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Keeper {
    Nobody,
    Session,
    Pin,
}

#[derive(Default)]
struct State {
    /// The running sequences that hold it.
    users: u32,
    /// Set while the index gives this page for the key.
    key: Option<Key>,
    /// Whether steps already planned have filled it as its key says. Until then the key is only a promise.
    filled: bool,
    /// Whether the draft model's page of the same number is full too.
    drafted: bool,
    pinned: bool,
    sessions: u32,
    last_used: u64,
    /// Counts its uses, so that a session's claim lapses when the page is evicted.
    generation: u64,
}

impl State {
    fn keeper(&self) -> Keeper {
        match self {
            Self { pinned: true, .. } => Keeper::Pin,
            Self { sessions: 1.., .. } => Keeper::Session,
            _ => Keeper::Nobody,
        }
    }
}

/// What the cache has under a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Filled(Page),
    /// A running sequence is about to compute it.
    Promised,
    Missing,
}

/// Owns every page. See [`check`](Self::check).
pub(super) struct Pool {
    capacity: Capacity,
    /// The pages used so far. The rest are free.
    states: Vec<State>,
    /// Lowest first, so that the pages in use stay few and the rest are never touched.
    free: BinaryHeap<Reverse<Page>>,
    used: usize,
    /// In the order of eviction.
    cached: BTreeSet<(Keeper, u64, Page)>,
    cached_pins: usize,
    longest_pin: usize,
    index: HashMap<Key, Page>,
    sessions: HashMap<SessionId, Vec<(Page, u64)>>,
    clock: u64,
    evicted: u64,
}

impl Pool {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            states: Vec::new(),
            free: BinaryHeap::new(),
            used: 0,
            cached: BTreeSet::new(),
            cached_pins: 0,
            longest_pin: 0,
            index: HashMap::new(),
            sessions: HashMap::new(),
            clock: 0,
            evicted: 0,
        }
    }

    /// Each page is free, used by running sequences or cached; and with none running, all that have keys are cached.
    pub fn check(&self, running: usize) {
        assert_eq!(self.free_pages() + self.used + self.cached.len(), self.capacity.pages, "pages are miscounted");
        assert!(self.cached.len() <= self.capacity.cached_pages, "the cache is over its limit");
        assert!(running > 0 || (self.used, self.index.len()) == (0, self.cached.len()), "pages have leaked");
    }

    pub fn page_tokens(&self) -> usize {
        self.capacity.page_tokens
    }

    pub fn metrics(&self, hit_tokens: u64) -> ContextCacheMetrics {
        let [free_pages, used_pages, cached_pages] =
            [self.free_pages(), self.used, self.cached.len()].map(|pages| pages as u64);
        ContextCacheMetrics { free_pages, used_pages, cached_pages, hit_tokens, evicted_pages: self.evicted }
    }

    fn free_pages(&self) -> usize {
        self.free.len() + self.capacity.pages - self.states.len()
    }

    /// How many pages can be taken. Only a sequence that runs `alone` may evict the protected ones.
    pub fn available(&self, alone: bool) -> usize {
        self.free_pages() + self.cached.len() - if alone { 0 } else { self.protected() }
    }

    /// The pinned pages that load leaves alone. Nothing unpins, so with no bound pins could leave room for no batch.
    fn protected(&self) -> usize {
        self.cached_pins.min(self.capacity.pages / 2)
    }

    /// Whether a page may be among those that sequences in company have [available](Self::available).
    pub fn is_available(&self, page: Page) -> bool {
        let State { users, pinned, .. } = self.states[page.index()];
        users == 0 && (!pinned || self.protected() < self.cached_pins)
    }

    /// An empty page, of which one must be available.
    pub fn take(&mut self) -> Page {
        if self.free_pages() == 0 {
            self.evict();
        }
        let Reverse(page) = self.free.pop().unwrap_or_else(|| {
            self.states.push(State::default());
            Reverse(Page(self.states.len() as u32 - 1))
        });
        self.share(page);
        page
    }

    /// Gives a page one more user.
    pub fn share(&mut self, page: Page) {
        self.update(page, |state| state.users += 1);
    }

    pub fn find(&self, key: &Key) -> Found {
        match self.index.get(key) {
            Some(&page) if self.states[page.index()].filled => Found::Filled(page),
            Some(_) => Found::Promised,
            None => Found::Missing,
        }
    }

    /// Notes that a used page will be filled, so that others can wait for it.
    pub fn promise(&mut self, key: Key, page: Page) {
        if *self.index.entry(key).or_insert(page) == page {
            self.states[page.index()].key = Some(key);
        }
    }

    /// Lets steps not yet planned share a used page. Returns the page that has the key: an earlier copy keeps it.
    pub fn fill(&mut self, key: Key, page: Page) -> Page {
        if let Found::Filled(first) = self.find(&key) {
            return first;
        }
        if let Some(promised) = self.index.insert(key, page) {
            self.states[promised.index()].key = None;
        }
        let state = &mut self.states[page.index()];
        (state.key, state.filled) = (Some(key), true);
        page
    }

    pub fn is_drafted(&self, page: Page) -> bool {
        self.states[page.index()].drafted
    }

    pub fn set_drafted(&mut self, page: Page) {
        self.states[page.index()].drafted = true;
    }

    /// Takes back a sequence's pages, of which the first are filled as `keys` say. Of those, the first `pins` are
    /// pinned, and all replace the pages that `session` kept.
    pub fn release(&mut self, pages: &[Page], keys: &[Key], pins: usize, session: Option<&SessionId>) {
        self.longest_pin = self.longest_pin.max(pins);
        let mut claims = Vec::new();
        // A page is of no use without those before it, so the last is made the oldest.
        for (index, &page) in pages.iter().enumerate().rev() {
            if let Some(&key) = keys.get(index) {
                self.clock += 1;
                let (kept, now) = (self.fill(key, page), self.clock);
                self.update(kept, |state| {
                    state.last_used = now;
                    state.pinned |= index < pins;
                    state.sessions += u32::from(session.is_some());
                    claims.extend(session.map(|_| (kept, state.generation)));
                });
            }
            self.update(page, |state| state.users -= 1);
        }
        if let Some(session) = session.filter(|_| !claims.is_empty()) {
            self.end_session(session);
            self.sessions.insert(session.clone(), claims);
        }
        while self.cached.len() > self.capacity.cached_pages {
            self.evict();
        }
    }

    pub fn end_session(&mut self, session: &SessionId) {
        for (page, generation) in self.sessions.remove(session).unwrap_or_default() {
            if self.states[page.index()].generation == generation {
                self.update(page, |state| state.sessions -= 1);
            }
        }
    }

    fn evict(&mut self) {
        // Old pins must not come to fill the cache, but a single one may.
        let next = match self.cached_pins > self.longest_pin.max(self.capacity.cached_pages / 2) {
            true => self.cached.range((Keeper::Pin, 0, Page(0))..).next(),
            false => self.cached.first(),
        };
        let &(.., page) = next.expect("no more pages are taken than are available");
        self.update(page, |state| state.filled = false);
        self.evicted += 1;
    }

    /// Changes a page that is not among the free ones, and files it where it then belongs.
    fn update(&mut self, page: Page, change: impl FnOnce(&mut State)) {
        let state = &mut self.states[page.index()];
        if state.users > 0 {
            self.used -= 1;
        } else if state.filled {
            self.cached.remove(&(state.keeper(), state.last_used, page));
            self.cached_pins -= usize::from(state.pinned);
        }
        change(state);
        if state.users > 0 {
            self.used += 1;
        } else if state.filled {
            self.cached.insert((state.keeper(), state.last_used, page));
            self.cached_pins += usize::from(state.pinned);
        } else {
            if let Some(key) = &state.key {
                self.index.remove(key);
            }
            *state = State { generation: state.generation + 1, ..State::default() };
            self.free.push(Reverse(page));
        }
    }
}
