//! A job's log folder, and the pruning of old ones.
//!
//! The default folder has an entry for each job, named by its id: the job's own folder, or a link to the one that the
//! user chose.

mod file;
mod find;
mod own;
mod read;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::civil::DateTime;

pub use self::file::RankLog;
pub use self::find::JobLogs;
pub use self::own::OwnLog;
pub use self::read::{LogReader, Record};
use crate::Error;

/// How many jobs the default folder keeps, besides those still running.
const KEPT_JOBS: usize = 100;

const ID_TIME: &str = "%Y%m%d-%H%M%S%.3f";
const ID_SLURM: &str = "-slurm";

/// Holds a line with the id of the folder's latest job, which keeps a shared lock on it while it runs.
const LOCK_FILE: &str = ".job";

/// An id such as `20270102-143300.123-9f3a`, followed under Slurm by `-slurm4711`. Ids sort by starting time, in UTC.
pub fn new_job_id() -> String {
    let slurm = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse::<u64>().ok());
    let slurm = slurm.map(|id| format!("{ID_SLURM}{id}")).unwrap_or_default();
    format!("{}-{:04x}{slurm}", Timestamp::now().strftime(ID_TIME), RandomState::new().hash_one(()) as u16)
}

fn is_job_id(name: &str) -> bool {
    let name = name.split_once(ID_SLURM).filter(|(_, id)| id.parse::<u64>().is_ok()).map_or(name, |(name, _)| name);
    name.rsplit_once('-').is_some_and(|(time, salt)| {
        DateTime::strptime(ID_TIME, time).is_ok() && salt.len() == 4 && salt.bytes().all(|it| it.is_ascii_hexdigit())
    })
}

/// The default folder for all jobs' logs, which is made if it is missing.
pub fn jobs_folder() -> Result<PathBuf, Error> {
    let path = jobs_path()?;
    create_private(&path).map_err(|source| Error::Logs { path: path.clone(), source })?;
    Ok(path)
}

fn jobs_path() -> Result<PathBuf, Error> {
    Ok(dirs::state_dir().ok_or(Error::NoStateFolder)?.join("rankwise/jobs"))
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// The ids in the default folder, oldest first.
fn job_ids(jobs: &Path) -> Vec<String> {
    let entries = fs::read_dir(jobs).into_iter().flatten().flatten();
    let mut ids: Vec<_> =
        entries.filter_map(|it| it.file_name().into_string().ok()).filter(|it| is_job_id(it)).collect();
    ids.sort_unstable();
    ids
}

/// The id of the job that writes to `folder` now. Where the file system has no locks, its latest job counts as that.
fn running_job(folder: &Path) -> Option<String> {
    let file = File::options().read(true).write(true).open(folder.join(LOCK_FILE)).ok()?;
    let _: TryLockError = file.try_lock().err()?;
    io::read_to_string(file).ok()?.lines().next().map(Into::into)
}

/// The folder of a running job.
pub struct LogFolder {
    path: PathBuf,
    job_id: String,
    _lock: File,
}

impl LogFolder {
    /// Opens `chosen`, or the job's own folder under the user's state folder.
    pub fn create(chosen: Option<&Path>, job_id: &str) -> Result<Self, Error> {
        let path = chosen.map_or_else(|| jobs_path().map(|jobs| jobs.join(job_id)), |path| Ok(path.into()))?;
        let lock = || {
            create_private(&path)?;
            let mut options = File::options();
            options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
            let file = options.open(path.join(LOCK_FILE))?;
            let _ = file.lock_shared();
            file.write_all_at(format!("{job_id}\n").as_bytes(), 0).map(|()| file)
        };
        let lock = lock().map_err(|source| Error::Logs { path: path.clone(), source })?;
        Ok(Self { path, job_id: job_id.into(), _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens a rank's log for one attempt of the job.
    pub fn open(&self, rank: usize, n_ranks: usize, host: &str, attempt: usize) -> Result<RankLog, Error> {
        let path = self.path.join(format!("rank-{rank}.log"));
        let fields = format!("job={} ranks={n_ranks} rank={rank} host={host} attempt={attempt}", self.job_id);
        RankLog::open(path.clone(), &fields).map_err(|source| Error::Logs { path, source })
    }

    /// Lists this job in the default folder, if there is one.
    pub fn register(&self) {
        let Ok(jobs) = jobs_path() else { return };
        if !self.path.ends_with(&self.job_id) {
            let link = |target| std::os::unix::fs::symlink(target, jobs.join(&self.job_id));
            let _ = create_private(&jobs).and_then(|()| std::path::absolute(&self.path)).and_then(link);
        }
    }
}

/// Removes the oldest jobs from the default folder.
pub fn prune_old_jobs() {
    if let Ok(jobs) = jobs_path() {
        prune(&jobs, KEPT_JOBS);
    }
}

fn prune(jobs: &Path, kept: usize) {
    for id in job_ids(jobs).into_iter().rev().skip(kept) {
        let entry = jobs.join(&id);
        // A later job that runs in this folder needs the folder, but not an old link to it.
        if running_job(&entry).is_none_or(|running| running != id && entry.is_symlink()) {
            // This removes a link, and not what it leads to. Another launcher may be removing it too.
            let _ = fs::remove_dir_all(entry);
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
        let names = [
            "20200101-000000.000-aaaa",
            "20200102-000000.000-0000-slurm7",
            "20200103-000000.000-ffff",
            &newest,
            "1-notes",
        ];
        let folders = names.map(|name| LogFolder::create(Some(&jobs.path().join(name)), name).unwrap());
        let [_running, rest @ ..] = folders;
        drop(rest);
        let link = jobs.path().join("20190101-000000.000-bbbb");
        std::os::unix::fs::symlink("1-notes", &link).unwrap();
        let reused = jobs.path().join("20180101-000000.000-cccc");
        let _later = LogFolder::create(Some(&reused), &newest).unwrap();
        prune(jobs.path(), 2);
        assert!(reused.exists());
        assert_eq!(names.map(|name| jobs.path().join(name).join(LOCK_FILE).exists()), [true, false, true, true, true]);
        assert!(!link.exists());
    }
}
