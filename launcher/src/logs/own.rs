//! The log of a rank that another launcher has started, which the rank writes itself.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::{LogFolder, RankLog};
use crate::status::{self, Desk, Question};
use crate::wire::Source;
use crate::{Cause, Error, Outcome, Progress, RankStatus, network};

/// How much is kept for a log that is not open yet.
const MAX_EARLY_BYTES: usize = 1 << 20;

/// How long a rank at its time limit stays, so that the others write their stacks before they are killed.
const LINGER: Duration = Duration::from_secs(2);

/// This process's log. A full disk costs lines, not the job.
pub struct OwnLog {
    early: String,
    open: Option<(RankLog, LogFolder)>,
}

static LOG: Mutex<OwnLog> = Mutex::new(OwnLog { early: String::new(), open: None });

impl OwnLog {
    fn lock() -> MutexGuard<'static, Self> {
        LOG.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens the log, and starts a thread that answers `rankwise status` with `progress` and ends the process at
    /// `timeout`. All ranks give the same `job_id`. Each node's first rank lists the job and prunes old ones, as nodes
    /// need not share a home folder.
    pub fn open(
        log_dir: Option<&Path>,
        job_id: &str,
        (rank, n_ranks): (usize, usize),
        local_rank: usize,
        timeout: Option<Duration>,
        progress: fn() -> Progress,
    ) -> Result<(), Error> {
        let (folder, host) = (LogFolder::create(log_dir, job_id)?, network::host_name());
        let mut log = folder.open(rank, n_ranks, &host, crate::restart_count())?;
        let _ = log.note(&format!("started with pid {}", Pid::this()));
        if local_rank == 0 {
            folder.register();
            super::prune_old_jobs();
        }
        let logs = folder.path().to_owned();
        let mut own = Self::lock();
        let _ = log.output(Source::Log, std::mem::take(&mut own.early).as_bytes());
        own.open = Some((log, folder));

        let status = move |question: &Question| {
            let (host, progress) = (Some(host.clone()), question.put_to(progress));
            RankStatus { host, progress, ..RankStatus::of(rank, n_ranks, Some(Pid::this())) }
        };
        status::start_answering(move || {
            let (started, mut desk) = (Instant::now(), Desk::new(&logs));
            let limit = loop {
                std::thread::sleep(status::POLL_INTERVAL);
                for question in desk.new_questions() {
                    status::answer(&logs, question.id.as_deref().unwrap_or_default(), &status(&question));
                }
                if let Some(limit) = timeout.filter(|&limit| started.elapsed() >= limit) {
                    break limit;
                }
            };
            let last = status(&Question::LAST);
            Self::note(&last.to_string());
            let outcome = Outcome::OutOfTime { limit, ranks: vec![last], logs };
            if rank == 0 {
                eprintln!("error: {}", outcome.report().unwrap_or_default());
            }
            std::thread::sleep(LINGER);
            Self::end(&Cause::Exited(outcome.status()));
            // SAFETY: it takes no pointers. Exit handlers are skipped, as they may wait for what hangs.
            unsafe { libc::_exit(outcome.status().into()) }
        });
        Ok(())
    }

    /// Adds lines to the log. Before it is open they are kept for it.
    pub fn log(text: &str) {
        let (text, own) = (format!("{}\n", text.trim_end_matches('\n')), &mut *Self::lock());
        match &mut own.open {
            Some((log, _)) => _ = log.output(Source::Log, text.as_bytes()),
            None if own.early.len() < MAX_EARLY_BYTES => own.early += &text,
            None => {}
        }
    }

    /// Records how the rank ends.
    pub fn end(cause: &Cause) {
        Self::note(&cause.to_string());
    }

    fn note(text: &str) {
        if let Some((log, _)) = &mut Self::lock().open {
            let _ = log.note(text);
        }
    }
}
