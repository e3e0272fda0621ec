//! Times each feature on the CPU at a usual size and at ten times that, to show whether time and memory keep in step.
//!
//! The model is tiny and has a sliding window, so what is timed is everything around it.

mod cost;
mod interfaces;
mod loads;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::cost::Cost;
use crate::support::binary;

/// What each rank prints, which its two log files still hold.
const RANK_MEGABYTES: usize = 25;

/// Time each feature at a usual size and at ten times that
#[derive(Parser)]
struct Options {
    /// Run only the jobs whose names contain this
    #[arg(default_value = "")]
    filter: String,

    /// Run the job of exactly that name in this process, at this size
    #[arg(long, hide = true, requires = "work")]
    size: Option<usize>,

    #[arg(long, hide = true)]
    work: Option<PathBuf>,

    /// `cargo bench` passes it, and `cargo test` does not
    #[arg(long, hide = true)]
    bench: bool,
}

type Run = dyn Fn(usize, &Path) -> Result<Cost>;

struct Job {
    name: String,
    usual_size: usize,
    run: Box<Run>,
}

fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    let mut add = |name: &str, usual_size, run| jobs.push(Job { name: name.into(), usual_size, run });
    for (kind, usual_size, load) in loads::KINDS {
        for (interface, run) in interfaces::INTERFACES {
            add(&format!("{interface}-{kind}"), usual_size, Box::new(move |size, work| run(load(size), work)));
        }
    }
    add("hostfile-hosts", 1_000, Box::new(read_hostfile));
    add("write-logs-mb", 100, Box::new(write_logs));
    add("read-logs-mb", 100, Box::new(read_logs));
    jobs
}

fn read_hostfile(hosts: usize, work: &Path) -> Result<Cost> {
    let path = work.join("hosts");
    std::fs::write(&path, String::from_iter((0..hosts).map(|host| format!("gpu{host}.example slots=8\n"))))?;
    Cost::of_command(
        Command::new(binary()).args(["launch", "--dry-run", "--hostfile"]).arg(path).args(["--", "true"]),
        0,
    )
}

fn write_logs(megabytes: usize, work: &Path) -> Result<Cost> {
    let (mut command, lines) = (Command::new(binary()), RANK_MEGABYTES * 1_000_000 / 250);
    command.args(["launch", "-n", &(megabytes / RANK_MEGABYTES).to_string(), "--log-dir"]).arg(work.join("logs"));
    Cost::of_command(command.args(["--", "seq", "--format", "step %0244.0f", &lines.to_string()]), 0)
}

/// The peak is the larger of the writer's and the reader's.
fn read_logs(megabytes: usize, work: &Path) -> Result<Cost> {
    write_logs(megabytes, work)?;
    Cost::of_command(Command::new(binary()).arg("logs").arg(work.join("logs")), 0)
}

/// Each run has a process of its own, since a peak of memory never falls.
fn run_apart(job: &Job, size: usize) -> Result<String> {
    let (work, mut command) = (tempfile::tempdir()?, Command::new(std::env::current_exe()?));
    command.env("XDG_STATE_HOME", work.path());
    let output = command.args([&job.name, "--size", &size.to_string(), "--work"]).arg(work.path()).output()?;
    ensure!(output.status.success(), "{}: {}", job.name, String::from_utf8_lossy(&output.stderr));
    Ok(format!("{size:9}: {}", String::from_utf8(output.stdout)?))
}

fn main() -> Result<()> {
    let Options { filter, size, work, bench } = Options::parse();
    if let Some((size, work)) = size.zip(work) {
        let job = jobs().into_iter().find(|job| job.name == filter).context("there is no such job")?;
        print!("{}", (job.run)(size, &work)?);
        return Ok(());
    }
    for job in jobs().iter().filter(|job| bench && job.name.contains(&filter)) {
        println!("{:24}{}  {}", job.name, run_apart(job, job.usual_size)?, run_apart(job, 10 * job.usual_size)?);
    }
    Ok(())
}
