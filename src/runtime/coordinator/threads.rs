//! The threads of this process's ranks, and how they are brought to an end.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::comm::{CommError, HostComm};
use crate::runtime::front::Front;
use crate::runtime::{ParallelExecutionConfig, RuntimeError};
use crate::sync::lock;

/// The least that ranks get to end once the job has timed out, unless the timeout is shorter.
const PATIENCE: Duration = Duration::from_secs(5);

/// Dropping it stops the ranks, and waits for them.
pub(super) struct RankThreads {
    /// The way to the leaders. Closing it stops the ranks.
    pub front: Arc<Front>,
    by_rank: Vec<(usize, JoinHandle<Result<(), RuntimeError>>)>,
    /// Any of the ranks' handles on the group of all.
    comm: HostComm,
    /// Each thread holds a clone. Nothing is sent, and `ended` closes with the last of them.
    running: Option<Sender<()>>,
    ended: Mutex<Receiver<()>>,
    /// Whether the ranks use something that the caller may free after the shutdown.
    borrows: bool,
}

impl RankThreads {
    pub fn new(front: Arc<Front>, comm: HostComm, parallel: &ParallelExecutionConfig) -> Self {
        let ((running, ended), borrows) = (mpsc::channel(), !parallel.local_rank_resources.is_empty());
        Self { front, by_rank: Vec::new(), comm, running: Some(running), ended: Mutex::new(ended), borrows }
    }

    pub fn start(
        &mut self,
        rank: usize,
        run: impl FnOnce() -> Result<(), RuntimeError> + Send + 'static,
    ) -> Result<(), RuntimeError> {
        let running = self.running.clone();
        let thread = std::thread::Builder::new().name(format!("rank-{rank}")).spawn(move || {
            let _running = running;
            run()
        });
        self.by_rank.push((rank, thread.map_err(|_| RuntimeError::Thread(rank))?));
        Ok(())
    }

    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        self.by_rank.iter().map(|(rank, _)| *rank)
    }

    pub fn have_stopped(&self) -> bool {
        self.comm.check().is_err() || self.by_rank.iter().any(|(_, thread)| thread.is_finished())
    }

    /// Stops the ranks, and returns their first failure. After one, a rank that may never return is left behind: soon
    /// if the failure is a timeout, and otherwise after as long as a timeout takes.
    pub fn join(&mut self) -> Result<(), RuntimeError> {
        self.front.close();
        self.running = None;
        let (threads, mut failure) = (std::mem::take(&mut self.by_rank), None);
        let patience = PATIENCE.min(self.comm.timeout());
        let mut left = self.comm.timeout();
        while !threads.is_empty() && lock(&self.ended).recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            if let Some(failure) = failure.filter(|_| !self.borrows) {
                left = left.saturating_sub(patience);
                if left.is_zero() || matches!(failure, CommError::Timeout { .. }) {
                    return Err(failure.into());
                }
            }
            failure = self.comm.check().err();
        }
        first_failure(
            threads.into_iter().map(|(rank, thread)| thread.join().unwrap_or(Err(RuntimeError::Thread(rank)))),
        )
    }
}

impl Drop for RankThreads {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

/// The failure that caused the others.
pub(super) fn first_failure(endings: impl Iterator<Item = Result<(), RuntimeError>>) -> Result<(), RuntimeError> {
    let echo =
        |error: &RuntimeError| (error.is_peer_failure(), matches!(error, RuntimeError::Comm(CommError::Aborted(_))));
    endings.filter_map(Result::err).min_by_key(echo).map_or(Ok(()), Err)
}
