//! The way from callers to replicas: a queue for each, and the choice among them.

mod queue;
mod router;
#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub use self::queue::{Kill, Popped, QueueError, Queued, RequestQueue};
pub(crate) use self::router::Route;
use self::router::Router;
use crate::sync::lock;
use crate::{RequestId, SessionId};

/// Sends each request to one replica's queue.
pub(crate) struct Gateway<R> {
    queues: Vec<RequestQueue<R>>,
    router: Arc<Mutex<Router>>,
}

/// Counts a request in its replica's load, and keeps its session alive, until it is dropped.
pub(crate) struct Lease {
    router: Arc<Mutex<Router>>,
    claim: router::Claim,
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.router).release(&self.claim, Instant::now());
    }
}

impl<R: Queued> Gateway<R> {
    /// A gateway to `replicas` queues of `bound` requests each.
    pub fn new(replicas: usize, bound: usize, session_timeout: Duration, max_sessions: usize) -> Self {
        let ids = Arc::new(AtomicU64::new(0));
        Self {
            queues: (0..replicas).map(|_| RequestQueue::sharing_ids(bound, ids.clone())).collect(),
            router: Arc::new(Mutex::new(Router::new(replicas, session_timeout, max_sessions))),
        }
    }

    pub fn queues(&self) -> &[RequestQueue<R>] {
        &self.queues
    }

    /// Tells the router how many tokens a replica's context cache holds.
    pub fn set_cache_size(&self, replica: usize, tokens: usize) {
        lock(&self.router).set_cache_size(replica, tokens);
    }

    /// Picks a replica, and queues the request that `make` builds around its lease. A refused one is handed back.
    pub fn submit(&self, route: &Route, make: impl FnOnce(Lease) -> R) -> Result<RequestId, (QueueError, R)> {
        // The lock orders a session's requests and its end in the queue as they are ordered here.
        let mut router = self.expire_sessions();
        let claim = router.claim(route, |replica| self.queues[replica].has_room());
        let queue = &self.queues[claim.replica];
        queue.push(make(Lease { router: self.router.clone(), claim }))
    }

    /// Cancels a request, wherever it is.
    pub fn cancel(&self, id: RequestId) {
        self.queues.iter().for_each(|queue| _ = queue.kill(Kill::Request(id)));
    }

    /// Ends a session, and says whether there was one.
    pub fn kill_session(&self, session: &SessionId) -> bool {
        let mut router = self.expire_sessions();
        let replica = router.forget(session);
        replica.is_some_and(|replica| self.queues[replica].kill(Kill::Session(session.clone())).is_ok())
    }

    /// The number of live sessions.
    pub fn sessions(&self) -> usize {
        self.expire_sessions().sessions()
    }

    pub fn close(&self) {
        self.queues.iter().for_each(RequestQueue::close);
    }

    fn expire_sessions(&self) -> MutexGuard<'_, Router> {
        let mut router = lock(&self.router);
        while let Some((session, replica)) = router.pop_expired(Instant::now()) {
            let _ = self.queues[replica].expire(session);
        }
        router
    }
}
