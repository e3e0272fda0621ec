//! The sequences that wait, and their way into a slot.

use hashlink::LinkedHashMap;

use super::keys::{self, Key};
use super::pages::{Found, Pool};
use super::{Prefilled, Sequence, SpeculationMetrics};
use crate::{Page, RequestId};

/// A sequence, with all that outlasts a preemption.
pub(super) struct Entry {
    pub sequence: Sequence,
    /// Whether it uses the context cache.
    pub caches: bool,
    /// The keys of its first pages.
    pub keys: Vec<Key>,
    /// Whether it has ever held a slot.
    pub started: bool,
    /// Grows with the prompt, and leaves with the first token.
    pub prefilled: Option<Box<Prefilled>>,
    pub speculation: SpeculationMetrics,
    /// What kept it waiting last time. That is checked first, as a lookup takes longer the longer the prompt.
    hindrance: Option<Hindrance>,
}

/// Why a sequence cannot start.
#[derive(Clone, Copy)]
pub(super) enum Hindrance {
    /// It needs this many pages.
    Pages(usize),
    /// Another is computing its page of this index.
    Prefix(usize),
}

impl Entry {
    pub fn new(sequence: Sequence, cache_is_on: bool) -> Self {
        Self {
            caches: cache_is_on && !sequence.reuse.bypass,
            sequence,
            keys: Vec::new(),
            started: false,
            prefilled: Some(Box::default()),
            speculation: SpeculationMetrics::default(),
            hindrance: None,
        }
    }

    /// Whether the caller still waits for something from each row of the prompt.
    pub fn reports_rows(&self) -> bool {
        self.prefilled.is_some() && (self.sequence.scores_prompt || !self.sequence.observed.is_empty())
    }

    /// The cached pages to start from, if the rest of its tokens leave a page to spare for each of the `running`.
    pub fn look_up(&mut self, pool: &Pool, running: usize) -> Result<Vec<Page>, Hindrance> {
        let room = pool.available(running == 0).saturating_sub(running);
        let found = match self.hindrance {
            Some(hindrance @ Hindrance::Pages(pages)) if pages > room => Err(hindrance),
            Some(hindrance @ Hindrance::Prefix(page)) if pool.find(&self.keys[page]) == Found::Promised => {
                Err(hindrance)
            }
            _ => self.cached_prefix(pool).and_then(|hits| {
                let held = hits.iter().filter(|&&page| !pool.is_available(page)).count();
                let pages = self.sequence.tokens.len().div_ceil(pool.page_tokens()) - held;
                if pages <= room { Ok(hits) } else { Err(Hindrance::Pages(pages)) }
            }),
        };
        self.hindrance = found.as_ref().err().copied();
        found
    }

    fn cached_prefix(&mut self, pool: &Pool) -> Result<Vec<Page>, Hindrance> {
        if !self.caches {
            return Ok(Vec::new());
        }
        let (len, page_tokens) = (self.sequence.tokens.len(), pool.page_tokens());
        keys::extend(&mut self.keys, &self.sequence, len / page_tokens, page_tokens);
        // The last token is always computed, for its logits.
        let usable = if self.reports_rows() { 0 } else { (len - 1) / page_tokens };
        let found = self.keys[..usable].iter().map(|key| pool.find(key)).take_while(|&found| found != Found::Missing);
        let (mut hits, mut awaited) = (Vec::new(), None);
        for (index, found) in found.enumerate() {
            match found {
                Found::Filled(page) => hits.push(page),
                _ => awaited = Some(Hindrance::Prefix(index)),
            }
        }
        awaited.map_or(Ok(hits), Err)
    }
}

/// Entries in the order in which they are to start.
#[derive(Default)]
pub(super) struct Queue {
    entries: LinkedHashMap<RequestId, Entry>,
    tokens: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The tokens of all entries.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn push_back(&mut self, entry: Entry) {
        self.tokens += entry.sequence.tokens.len();
        self.entries.insert(entry.sequence.id, entry);
    }

    pub fn push_front(&mut self, entry: Entry) {
        let id = entry.sequence.id;
        self.push_back(entry);
        self.entries.to_front(&id);
    }

    pub fn pop_front(&mut self) -> Option<Entry> {
        self.remove(*self.entries.front()?.0)
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Entry> {
        self.entries.remove(&id).inspect(|entry| self.tokens -= entry.sequence.tokens.len())
    }
}
