//! A job's log folder, and the pruning of old ones.

mod file;

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::civil::DateTime;

pub use self::file::RankLog;
use crate::Error;

/// How many jobs the default folder keeps, besides those still running.
const KEPT_JOBS: usize = 100;

const ID_TIME: &str = "%Y%m%d-%H%M%S%.3f";

/// An id such as `20270102-143300.123-9f3a`. Ids sort by starting time, in UTC.
pub fn new_job_id() -> String {
    format!("{}-{:04x}", Timestamp::now().strftime(ID_TIME), RandomState::new().hash_one(()) as u16)
}

fn is_job_id(name: &str) -> bool {
    name.rsplit_once('-').is_some_and(|(time, salt)| {
        DateTime::strptime(ID_TIME, time).is_ok() && salt.len() == 4 && salt.bytes().all(|it| it.is_ascii_hexdigit())
    })
}

/// The folder of a running job.
pub struct LogFolder {
    path: PathBuf,
    /// The default folder that holds it, unless the user chose the place.
    jobs: Option<PathBuf>,
    /// A shared lock on the folder marks the job as running.
    _lock: File,
}

impl LogFolder {
    /// Opens `chosen`, or a new folder for the job under the user's state folder.
    pub fn create(chosen: Option<&Path>, job_id: &str) -> Result<Self, Error> {
        let (path, jobs) = match chosen {
            Some(path) => (path.to_owned(), None),
            None => {
                let jobs = dirs::state_dir().ok_or(Error::NoStateFolder)?.join("rankwise/jobs");
                (jobs.join(job_id), Some(jobs))
            }
        };
        let opened = DirBuilder::new().recursive(true).mode(0o700).create(&path).and_then(|()| File::open(&path));
        let lock = opened.map_err(|source| Error::Logs { path: path.clone(), source })?;
        // Where the file system has no locks, the pruner gets none either, and removes nothing.
        let _ = lock.try_lock_shared();
        Ok(Self { path, jobs, _lock: lock })
    }

    /// The path of a rank's log.
    pub fn file(&self, rank: usize) -> PathBuf {
        self.path.join(format!("rank-{rank}.log"))
    }

    /// Removes the oldest jobs from the default folder, if this job is there.
    pub fn prune_old_jobs(&self) {
        if let Some(jobs) = &self.jobs {
            prune(jobs, KEPT_JOBS);
        }
    }
}

fn prune(jobs: &Path, kept: usize) {
    let entries = fs::read_dir(jobs).into_iter().flatten().flatten();
    let mut ids: Vec<_> =
        entries.filter_map(|it| it.file_name().into_string().ok()).filter(|it| is_job_id(it)).collect();
    ids.sort_unstable();
    for folder in ids.iter().rev().skip(kept).map(|id| jobs.join(id)) {
        if File::open(&folder).is_ok_and(|folder| folder.try_lock().is_ok()) {
            // Another launcher may be removing it too.
            let _ = fs::remove_dir_all(folder);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_spares_new_jobs_running_jobs_and_other_folders() {
        let jobs = tempfile::tempdir().unwrap();
        let newest = new_job_id();
        let names =
            ["20200101-000000.000-aaaa", "20200102-000000.000-0000", "20200103-000000.000-ffff", &newest, "1-notes"];
        let folders = names.map(|name| LogFolder::create(Some(&jobs.path().join(name)), name).unwrap());
        let [_running, rest @ ..] = folders;
        drop(rest);
        prune(jobs.path(), 2);
        assert_eq!(names.map(|name| jobs.path().join(name).exists()), [true, false, true, true, true]);
    }
}
