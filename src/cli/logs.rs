//! `rankwise logs`: lists jobs, and shows their ranks' logs merged by time.

use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use rankwise_launcher::{JobLogs, LogReader, Record};
use regex_automata::meta::Regex;

use super::exit::{Status, Usage};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

/// Read a job's logs, merged by time
#[derive(Args)]
pub struct Logs {
    /// A job's id, a Slurm job id or a log folder [default: the latest job]
    job: Option<OsString>,

    /// Show only these ranks, such as 3 or 0,4
    #[arg(short, long, value_name = "R", value_delimiter = ',')]
    rank: Vec<usize>,

    /// Go on showing new lines until the job ends
    #[arg(short, long)]
    follow: bool,

    /// Show only the lines whose text matches this regular expression
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    grep: Option<String>,

    /// List the jobs instead, oldest first
    #[arg(short, long, conflicts_with_all = ["rank", "follow", "grep"])]
    list: bool,
}

impl Logs {
    pub fn run(self) -> anyhow::Result<Status> {
        let jobs = match &self.job {
            Some(name) => JobLogs::named(name)?,
            None if self.list => JobLogs::all()?,
            None => vec![JobLogs::all()?.pop().context("there are no jobs yet; or name a log folder")?],
        };
        let mut stdout = BufWriter::new(std::io::stdout().lock());
        if self.list { list(&jobs, &mut stdout) } else { self.show(&jobs, &mut stdout) }?;
        stdout.flush()?;
        Ok(Status::SUCCESS)
    }

    fn show(&self, jobs: &[JobLogs], out: &mut impl Write) -> anyhow::Result<()> {
        let pattern = self.grep.as_deref().map(|pattern| {
            Regex::new(pattern).map_err(|error| {
                Usage(format!("--grep: {}", error.syntax_error().map_or(error.to_string(), ToString::to_string)))
            })
        });
        let pattern = pattern.transpose()?;
        let known: Vec<_> = jobs.iter().flat_map(JobLogs::ranks).collect();
        if let Some(rank) = self.rank.iter().find(|rank| !known.contains(rank) && !self.follow) {
            bail!("there is no log of rank {rank} in {}", jobs[0].folder.display());
        }
        let mut reader = LogReader::new(jobs.to_vec(), self.rank.clone());
        loop {
            // Asked first, so that the last lines are read after the job has ended.
            let goes_on = self.follow && jobs.iter().any(JobLogs::is_running);
            reader.read(|Record { time, rank, source, text }| {
                if pattern.as_ref().is_none_or(|pattern| pattern.is_match(&text)) {
                    write!(out, "{time} [{rank}] {source} ")?;
                    out.write_all(&text)?;
                    writeln!(out)?;
                }
                anyhow::Ok(())
            })?;
            if !goes_on {
                return Ok(());
            }
            out.flush()?;
            std::thread::sleep(FOLLOW_INTERVAL);
        }
    }
}

fn list(jobs: &[JobLogs], out: &mut impl Write) -> anyhow::Result<()> {
    let id = |job: &JobLogs| job.id.clone().unwrap_or_else(|| "-".into());
    let width = jobs.iter().map(|job| id(job).len()).max().unwrap_or(0);
    writeln!(out, "{:width$}  STATE    RANKS  FOLDER", "JOB")?;
    for job in jobs {
        let state = if job.is_running() { "running" } else { "ended" };
        writeln!(out, "{:width$}  {state:7}  {:<5}  {}", id(job), job.ranks().len(), job.folder.display())?;
    }
    Ok(())
}
