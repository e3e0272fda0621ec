//! A question is a folder under `.status` in the job's log folder, and each answer is a file in it.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{ANSWER_TIME, Question, RankStatus};
use crate::new_job_id;

const QUESTIONS: &str = ".status";
const WITH_STACKS: &str = "-stacks";

/// How often a job looks for questions.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Finds each question to a job once.
pub struct Desk {
    logs: PathBuf,
    seen: Vec<String>,
}

impl Desk {
    pub fn new(logs: &Path) -> Self {
        Self { logs: logs.into(), seen: Vec::new() }
    }

    pub fn new_questions(&mut self) -> Vec<Question> {
        // Opening the folder makes NFS forget what was missing from it.
        drop(File::open(&self.logs));
        let entries = fs::read_dir(self.logs.join(QUESTIONS)).into_iter().flatten().flatten();
        let open = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let seen = std::mem::replace(&mut self.seen, open);
        let new = self.seen.iter().filter(|id| !seen.contains(id));
        new.map(|id| Question { id: Some(id.clone()), stacks: id.ends_with(WITH_STACKS) }).collect()
    }
}

/// Leaves an answer, in place of an earlier one. It is dropped if the asker has left.
pub fn answer(logs: &Path, id: &str, status: &RankStatus) {
    let path = logs.join(QUESTIONS).join(id).join(status.rank.to_string());
    let (draft, text) = (path.with_extension("draft"), serde_json::to_vec(status).expect("it is plain data"));
    let _ = fs::write(&draft, text).and_then(|()| fs::rename(draft, path));
}

/// Asks the job that writes to `logs`, and waits for its answers. With no answer at all, the list is empty.
pub fn ask(logs: &Path, stacks: bool) -> io::Result<Vec<RankStatus>> {
    let folder = logs.join(QUESTIONS).join(new_job_id() + if stacks { WITH_STACKS } else { "" });
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let (started, mut ranks) = (Instant::now(), Vec::<RankStatus>::new());
    while started.elapsed() < ANSWER_TIME && (ranks.is_empty() || ranks.iter().any(|rank| rank.is_pending)) {
        std::thread::sleep(Duration::from_millis(20));
        for entry in fs::read_dir(&folder)?.flatten() {
            let Some(rank) = entry.file_name().to_str().and_then(|name| name.parse::<usize>().ok()) else { continue };
            if ranks.get(rank).is_none_or(|known| known.is_pending)
                && let Ok(status) = serde_json::from_slice::<RankStatus>(&fs::read(entry.path()).unwrap_or_default())
            {
                if ranks.is_empty() {
                    ranks = RankStatus::awaited(status.n_ranks);
                }
                if let Some(known) = ranks.get_mut(rank) {
                    *known = status;
                }
            }
        }
    }
    let _ = fs::remove_dir_all(&folder).and_then(|()| fs::remove_dir(logs.join(QUESTIONS)));
    Ok(ranks)
}
