//! A bounded queue of requests, with kills that overtake them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use hashlink::LinkedHashMap;

use crate::sync::lock;
use crate::{RequestId, SessionId};

/// What a queue needs of a request.
pub trait Queued {
    /// Gives the request its id.
    fn set_id(&mut self, id: RequestId);

    /// The session that it belongs to, if any.
    fn session(&self) -> Option<&SessionId>;
}

/// An order to end requests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kill {
    /// One request.
    Request(RequestId),
    /// A session, with the requests that it has so far.
    Session(SessionId),
}

/// Why a queue takes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueueError {
    /// It holds as many requests as it may.
    #[error("the queue is full")]
    Full,
    /// It has been closed.
    #[error("the queue is closed")]
    Closed,
}

/// What one [`RequestQueue::pop`] returns. Each request that was pushed comes out once: to run, or to be refused.
#[derive(Debug)]
pub struct Popped<R> {
    /// Every pending kill. They concern only requests of earlier pops.
    pub kills: Vec<Kill>,
    /// Requests that were killed, or closed in, while they waited. They must not run.
    pub cancelled: Vec<R>,
    /// Live requests, oldest first.
    pub requests: Vec<R>,
    /// Whether the queue has closed, so that nothing more will come.
    pub closed: bool,
}

/// Requests on their way to one replica. Any thread may push or kill, and one pops.
///
/// ```
/// use rankwise::gateway::{Kill, Queued, RequestQueue};
/// use rankwise::{RequestId, SessionId};
///
/// struct Job(&'static str);
/// impl Queued for Job {
///     fn set_id(&mut self, _: RequestId) {}
///     fn session(&self) -> Option<&SessionId> { None }
/// }
///
/// let queue = RequestQueue::new(8);
/// let [first, _] = ["first", "second"].map(|name| queue.push(Job(name)).ok().unwrap());
/// queue.kill(Kill::Request(first))?;
/// let popped = queue.pop(8, false);
/// assert_eq!((popped.cancelled[0].0, popped.requests[0].0), ("first", "second"));
/// # Ok::<(), rankwise::gateway::QueueError>(())
/// ```
pub struct RequestQueue<R> {
    state: Mutex<State<R>>,
    changed: Condvar,
    bound: usize,
    next_id: Arc<AtomicU64>,
}

struct State<R> {
    waiting: LinkedHashMap<RequestId, R>,
    cancelled: Vec<R>,
    kills: Vec<Kill>,
    closed: bool,
    notified: bool,
}

impl<R: Queued> RequestQueue<R> {
    /// An open queue for at most `bound` waiting requests.
    pub fn new(bound: usize) -> Self {
        Self::sharing_ids(bound, Arc::default())
    }

    pub(super) fn sharing_ids(bound: usize, next_id: Arc<AtomicU64>) -> Self {
        let state =
            State { waiting: LinkedHashMap::new(), cancelled: vec![], kills: vec![], closed: false, notified: false };
        Self { state: Mutex::new(state), changed: Condvar::new(), bound, next_id }
    }

    /// Gives each request an id above all earlier ones, and returns the first. `push` does it for its own.
    pub fn assign_unique_ids(&self, requests: &mut [R]) -> RequestId {
        let first = self.next_id.fetch_add(requests.len() as u64, Ordering::Relaxed);
        requests.iter_mut().zip(first..).for_each(|(request, id)| request.set_id(RequestId(id)));
        RequestId(first)
    }

    /// Adds a request and returns its id, or hands it back.
    pub fn push(&self, mut request: R) -> Result<RequestId, (QueueError, R)> {
        let mut state = lock(&self.state);
        if state.closed {
            return Err((QueueError::Closed, request));
        }
        if state.waiting.len() >= self.bound {
            return Err((QueueError::Full, request));
        }
        let id = self.assign_unique_ids(std::slice::from_mut(&mut request));
        state.waiting.insert(id, request);
        self.changed.notify_one();
        Ok(id)
    }

    /// Cancels the waiting requests that `kill` names, and passes it on for those already popped.
    pub fn kill(&self, kill: Kill) -> Result<(), QueueError> {
        let state = &mut *lock(&self.state);
        let named = match &kill {
            Kill::Request(id) => vec![*id],
            Kill::Session(session) => {
                state.waiting.iter().filter(|(_, it)| it.session() == Some(session)).map(|(id, _)| *id).collect()
            }
        };
        state.cancelled.extend(named.iter().filter_map(|id| state.waiting.remove(id)));
        self.pass_on(state, kill)
    }

    /// Kills a session that is known to have no request, without a search for one.
    pub(super) fn expire(&self, session: SessionId) -> Result<(), QueueError> {
        self.pass_on(&mut lock(&self.state), Kill::Session(session))
    }

    fn pass_on(&self, state: &mut State<R>, kill: Kill) -> Result<(), QueueError> {
        if state.closed {
            return Err(QueueError::Closed);
        }
        state.kills.push(kill);
        self.changed.notify_one();
        Ok(())
    }

    /// Takes up to `max_infer` live requests and every pending kill. If `blocking`, it first waits until there is
    /// something to take, the queue closes or [`notify`](Self::notify) is called.
    pub fn pop(&self, max_infer: usize, blocking: bool) -> Popped<R> {
        self.pop_within(max_infer, if blocking { Duration::MAX } else { Duration::ZERO })
    }

    /// Like a blocking [`pop`](Self::pop) that waits no longer than `patience`.
    pub(crate) fn pop_within(&self, max_infer: usize, patience: Duration) -> Popped<R> {
        let is_quiet = |state: &mut State<R>| {
            let has_news = state.closed || state.notified || !state.kills.is_empty();
            !patience.is_zero() && !has_news && state.waiting.len().min(max_infer) == 0
        };
        let waited = self.changed.wait_timeout_while(lock(&self.state), patience, is_quiet);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.notified = false;
        Popped {
            kills: std::mem::take(&mut state.kills),
            cancelled: std::mem::take(&mut state.cancelled),
            requests: std::iter::from_fn(|| Some(state.waiting.pop_front()?.1)).take(max_infer).collect(),
            closed: state.closed,
        }
    }

    /// Refuses further requests and kills, and cancels the requests that wait.
    pub fn close(&self) {
        let state = &mut *lock(&self.state);
        state.closed = true;
        state.cancelled.extend(state.waiting.drain().map(|(_, request)| request));
        self.changed.notify_all();
    }

    /// Makes the current or the next blocking pop return.
    pub fn notify(&self) {
        lock(&self.state).notified = true;
        self.changed.notify_all();
    }

    /// The number of requests that wait.
    pub fn waiting(&self) -> usize {
        lock(&self.state).waiting.len()
    }

    pub(super) fn has_room(&self) -> bool {
        self.waiting() < self.bound
    }
}
