//! Finding a job's logs by what a user calls it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use super::{ID_SLURM, job_ids, jobs_path, running_job};
use crate::error::During;
use crate::{Error, RankStatus, status};

/// The logs of one job, or of all the jobs that have used one folder.
#[derive(Clone, Debug)]
pub struct JobLogs {
    /// The job's id. `None` stands for every job in the folder.
    pub id: Option<String>,
    /// The folder of its `rank-N.log` files.
    pub folder: PathBuf,
}

impl JobLogs {
    /// This user's jobs whose logs still exist, oldest first.
    pub fn all() -> Result<Vec<Self>, Error> {
        let jobs = jobs_path()?;
        let job = |id: String| Some(Self { folder: fs::canonicalize(jobs.join(&id)).ok()?, id: Some(id) });
        Ok(job_ids(&jobs).into_iter().filter_map(job).collect())
    }

    /// The jobs that `name` stands for, oldest first: a log folder, a job's id, or the id of a Slurm job, which may
    /// have run several.
    pub fn named(name: &OsStr) -> Result<Vec<Self>, Error> {
        let folder = Self { id: None, folder: Path::new(name).into() };
        if !folder.ranks().is_empty() {
            return Ok(vec![folder]);
        }
        let (name, mut jobs) = (name.to_string_lossy().into_owned(), Self::all()?);
        let slurm = format!("{ID_SLURM}{name}");
        jobs.retain(|job| job.id.as_ref().is_some_and(|id| *id == name || id.ends_with(&slurm)));
        if jobs.is_empty() { Err(Error::NoSuchJob(name)) } else { Ok(jobs) }
    }

    /// The ranks that have a log in the folder, in order.
    pub fn ranks(&self) -> Vec<usize> {
        let rank = |name: &str| name.strip_prefix("rank-")?.strip_suffix(".log")?.parse().ok();
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut ranks: Vec<_> = entries.filter_map(|entry| rank(entry.file_name().to_str()?)).collect();
        ranks.sort_unstable();
        ranks
    }

    /// Whether the job still runs.
    pub fn is_running(&self) -> bool {
        running_job(&self.folder).is_some_and(|running| self.id.as_ref().is_none_or(|id| *id == running))
    }

    /// Asks the running job where its ranks are. The list is empty if it does not answer.
    pub fn status(&self, stacks: bool) -> Result<Vec<RankStatus>, Error> {
        status::ask(&self.folder, stacks).during("leave a question in the job's log folder")
    }
}
