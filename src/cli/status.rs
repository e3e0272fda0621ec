//! `rankwise status`, and a rank's own part of the answer.

use std::ffi::OsString;
use std::io::Write;

use anyhow::{Context, ensure};
use clap::Args;
use rankwise::runtime::activity;
use rankwise_launcher::{JobLogs, Progress, RankStatus, status_table};

use super::exit::Status;

/// Show where each rank of a running job is
#[derive(Args)]
pub struct ShowStatus {
    /// A job's id, a Slurm job id or a log folder [default: the latest job that runs]
    job: Option<OsString>,

    /// Add the stacks of every rank's threads
    #[arg(long)]
    stacks: bool,

    /// Print a JSON line per rank
    #[arg(long)]
    json: bool,
}

impl ShowStatus {
    pub fn run(self) -> anyhow::Result<Status> {
        let jobs = self.job.as_deref().map_or_else(JobLogs::all, JobLogs::named)?;
        let missing = if self.job.is_some() { "that job is not running" } else { "no job is running" };
        let job = jobs.into_iter().rfind(JobLogs::is_running);
        let job = job.with_context(|| format!("{missing}; `rankwise logs` shows how a job ended"))?;
        let ranks = job.status(self.stacks)?;
        ensure!(
            !ranks.is_empty(),
            "the job does not answer: it may be suspended, or waiting for its output to be read"
        );

        let mut stdout = std::io::stdout().lock();
        if self.json {
            ranks.into_iter().try_for_each(|rank| writeln!(stdout, "{}", json(rank)))?;
            return Ok(Status::SUCCESS);
        }
        write!(stdout, "{}", status_table(&ranks, ""))?;
        for rank in ranks.iter().filter(|rank| !rank.progress.stacks.is_empty()) {
            write!(stdout, "\nrank {}:\n{}", rank.rank, rank.progress.stacks)?;
        }
        Ok(Status::SUCCESS)
    }
}

fn json(RankStatus { rank, host, pid, state, progress, .. }: RankStatus) -> serde_json::Value {
    let Progress { gpu, step, entered, completed, awaited, stacks } = progress;
    serde_json::json!({
        "rank": rank, "host": host, "pid": pid, "state": state,
        "gpu": gpu, "step": step, "entered": entered, "completed": completed, "awaits": awaited, "stacks": stacks,
    })
}

/// Where this process is.
pub fn progress() -> Progress {
    let [entered, completed] = activity::collectives();
    let gpu = activity::gpu().map(|ordinal| {
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        visible.split_terminator(',').nth(ordinal).map_or_else(|| ordinal.to_string(), Into::into)
    });
    Progress { gpu, step: activity::steps(), entered, completed, awaited: activity::awaited(), stacks: String::new() }
}
