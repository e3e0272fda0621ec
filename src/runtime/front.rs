//! What callers' threads share with the replicas' leaders.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::answer::Answer;
use super::images::Pictures;
use super::{Metrics, RuntimeConfig, SpecDecodeDraftingConfig};
use crate::gateway::{Gateway, Queued};
use crate::scheduler::Sequence;
use crate::sync::lock;
use crate::{RequestId, SessionId};

/// A validated request on its way to a leader.
pub(super) struct Job {
    pub sequence: Sequence,
    pub answer: Answer,
    /// What the sequence still lacks.
    pub pictures: Option<Pictures>,
}

impl Queued for Job {
    fn set_id(&mut self, id: RequestId) {
        self.sequence.id = id;
    }

    fn session(&self) -> Option<&SessionId> {
        self.sequence.reuse.session.as_ref()
    }
}

/// What one leader and the callers tell each other besides requests.
#[derive(Default)]
pub(super) struct Board {
    pub wants_warm_up: AtomicBool,
    /// The leader's latest metrics, and when it last set to work unless it is idle.
    pub report: Mutex<(Metrics, Option<Instant>)>,
}

/// The gateway, and a board for each replica.
pub(super) struct Front {
    pub gateway: Gateway<Job>,
    pub boards: Vec<Board>,
    pub drafting: Option<SpecDecodeDraftingConfig>,
}

impl Front {
    pub fn new(config: &RuntimeConfig, replicas: usize) -> Arc<Self> {
        let (cache, bound) = (&config.context_cache, config.max_queued_requests.map_or(usize::MAX, usize::from));
        Arc::new(Self {
            gateway: Gateway::new(replicas, bound, cache.session_timeout, cache.max_sessions),
            boards: (0..replicas).map(|_| Board::default()).collect(),
            drafting: config.drafting.clone(),
        })
    }

    /// Stops the leaders.
    pub fn close(&self) {
        self.gateway.close();
    }

    pub fn ask_for_warm_up(&self) {
        for (board, queue) in self.boards.iter().zip(self.gateway.queues()) {
            board.wants_warm_up.store(true, Ordering::Release);
            queue.notify();
        }
    }

    pub fn metrics(&self) -> Metrics {
        let mut total = Metrics::default();
        total.requests.sessions = self.gateway.sessions() as u64;
        for (board, queue) in self.boards.iter().zip(self.gateway.queues()) {
            total += lock(&board.report).0;
            total.requests.waiting += queue.waiting() as u64;
        }
        total
    }

    pub fn time_without_progress(&self) -> Duration {
        self.boards.iter().filter_map(|board| Some(lock(&board.report).1?.elapsed())).max().unwrap_or_default()
    }
}
