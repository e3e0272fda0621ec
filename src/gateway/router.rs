//! Picks a replica by session, cached prefix and load. Pure: the time is an argument.
//!
//! What a replica has cached is guessed from the prompts sent to it, so routing never waits for a scheduler. A wrong
//! guess costs only time.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use hashlink::{LinkedHashMap, LruCache};

use crate::{SessionId, Token};

/// Prefixes are compared in blocks of this many tokens.
const BLOCK: usize = 64;
/// An open request weighs as much as this many prompt tokens to compute.
const TOKENS_PER_REQUEST: usize = 256;

/// What routing needs to know of a request.
#[derive(Default)]
pub(crate) struct Route {
    /// The hash of each prefix of whole blocks.
    prefixes: Vec<u64>,
    session: Option<SessionId>,
    replica: Option<usize>,
}

impl Route {
    /// The route of a prompt that shares cached pages only with those of the same `scope`.
    pub fn new(tokens: &[Token], scope: impl Hash, session: Option<SessionId>) -> Self {
        let mut hasher = DefaultHasher::new();
        scope.hash(&mut hasher);
        let prefixes = tokens.chunks_exact(BLOCK).map(|block| {
            hasher.write(bytemuck::cast_slice(block));
            hasher.finish()
        });
        Self { prefixes: prefixes.collect(), session, replica: None }
    }

    /// The same route, to a replica of the caller's choice.
    pub fn to(self, replica: Option<usize>) -> Self {
        Self { replica, ..self }
    }
}

/// One open request.
pub(super) struct Claim {
    pub replica: usize,
    /// Its session, with that session's number: the name may have been killed and used again since.
    session: Option<(SessionId, u64)>,
}

struct Replica {
    open: usize,
    prefixes: LruCache<u64, ()>,
}

struct Session {
    number: u64,
    replica: usize,
    open: usize,
}

pub(super) struct Router {
    replicas: Vec<Replica>,
    sessions: HashMap<SessionId, Session>,
    /// The sessions with no open request, and since when. Longest idle first.
    idle: LinkedHashMap<SessionId, Instant>,
    started_sessions: u64,
    timeout: Duration,
    max_sessions: usize,
}

impl Router {
    pub fn new(replicas: usize, timeout: Duration, max_sessions: usize) -> Self {
        let replicas = (0..replicas).map(|_| Replica { open: 0, prefixes: LruCache::new(0) }).collect();
        Self {
            replicas,
            sessions: HashMap::new(),
            idle: LinkedHashMap::new(),
            started_sessions: 0,
            timeout,
            max_sessions,
        }
    }

    pub fn set_cache_size(&mut self, replica: usize, tokens: usize) {
        // With one replica there is nothing to choose.
        let blocks = if self.replicas.len() > 1 { tokens / BLOCK } else { 0 };
        self.replicas[replica].prefixes.set_capacity(blocks);
    }

    pub fn sessions(&self) -> usize {
        self.sessions.len()
    }

    pub fn claim(&mut self, route: &Route, has_room: impl Fn(usize) -> bool) -> Claim {
        let home = route.session.as_ref().and_then(|session| Some(self.sessions.get(session)?.replica));
        let cost = |&index: &usize| {
            let Replica { open, prefixes } = &self.replicas[index];
            let missing = route.prefixes.iter().skip_while(|prefix| prefixes.contains_key(prefix)).count();
            (!has_room(index), open * TOKENS_PER_REQUEST + missing * BLOCK)
        };
        let replica = route.replica.or(home).or_else(|| (0..self.replicas.len()).min_by_key(cost)).unwrap_or(0);

        let Replica { open, prefixes } = &mut self.replicas[replica];
        *open += 1;
        // A cache drops the end of a prefix before its start.
        route.prefixes.iter().take(prefixes.capacity()).rev().for_each(|&prefix| _ = prefixes.insert(prefix, ()));
        let session = route.session.clone().map(|id| {
            self.started_sessions += 1;
            let fresh = Session { number: self.started_sessions, replica, open: 0 };
            let session = self.sessions.entry(id.clone()).or_insert(fresh);
            session.open += 1;
            self.idle.remove(&id);
            (id, session.number)
        });
        Claim { replica, session }
    }

    pub fn release(&mut self, claim: &Claim, now: Instant) {
        self.replicas[claim.replica].open -= 1;
        if let Some((id, number)) = &claim.session
            && let Some(session) = self.sessions.get_mut(id).filter(|session| session.number == *number)
        {
            session.open -= 1;
            if session.open == 0 {
                self.idle.insert(id.clone(), now);
            }
        }
    }

    /// Drops a session, and returns its replica.
    pub fn forget(&mut self, session: &SessionId) -> Option<usize> {
        self.idle.remove(session);
        Some(self.sessions.remove(session)?.replica)
    }

    /// Drops the longest-idle session if it has timed out, or if there are too many.
    pub fn pop_expired(&mut self, now: Instant) -> Option<(SessionId, usize)> {
        let (id, &since) = self.idle.front()?;
        let has_expired = now.duration_since(since) >= self.timeout || self.sessions.len() > self.max_sessions;
        let id = has_expired.then(|| id.clone())?;
        self.forget(&id).map(|replica| (id, replica))
    }
}
