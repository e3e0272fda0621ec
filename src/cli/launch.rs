//! `rankwise launch`, and the options that every command that starts ranks shares with it.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{OsStringValueParser, RangedU64ValueParser, TypedValueParser};
use rankwise_launcher::{Console, Job, MAX_LOCAL_RANKS};
use tracing::level_filters::LevelFilter;

use super::exit::{self, Status};
use super::logging;

/// Start any program as ranks
#[derive(Args)]
pub struct Launch {
    #[command(flatten)]
    job: JobOptions,

    /// Print where each rank would run, and start nothing
    #[arg(long)]
    dry_run: bool,

    /// Print the placement as a JSON array
    #[arg(long, requires = "dry_run")]
    json: bool,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required_unless_present = "dry_run", trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Launch {
    pub fn run(self, log_level: Option<LevelFilter>) -> anyhow::Result<Status> {
        let mut command = self.command.into_iter();
        let mut job = self.job.job(command.next().unwrap_or_default(), command.collect(), Console::Tagged);
        job.env.extend(log_level.map(|level| (logging::LEVEL_VARIABLE.into(), level.to_string().into())));
        if !self.dry_run {
            return Ok(exit::report_job(job.run()?));
        }
        let (placement, mut stdout) = (job.placement()?, std::io::stdout().lock());
        if self.json {
            writeln!(stdout, "{}", serde_json::to_string(&placement)?)?;
        } else {
            for place in placement {
                writeln!(stdout, "rank {} on {}, local rank {}", place.rank, place.host, place.local_rank)?;
            }
        }
        Ok(Status::SUCCESS)
    }
}

// How many processes to start, and in what surroundings.
#[derive(Args, Clone, Debug)]
pub struct JobOptions {
    /// The number of ranks (also -np) [default: 1]
    #[arg(short = 'n', value_name = "N", help_heading = RANKS)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_LOCAL_RANKS as u64))]
    pub n_ranks: Option<usize>,

    /// Set a variable in every rank, to VALUE or else to its value here
    #[arg(short = 'x', value_name = "VAR[=VALUE]", help_heading = RANKS)]
    #[arg(value_parser = OsStringValueParser::new().try_map(variable))]
    pub variables: Vec<(OsString, Option<OsString>)>,

    /// The folder for the rank-N.log files [default: a new one under ~/.local/state/rankwise/jobs]
    #[arg(long, value_name = "DIR", help_heading = RANKS)]
    pub log_dir: Option<PathBuf>,
}

/// The heading of the rank options in `--help`.
pub const RANKS: &str = "Ranks";

impl JobOptions {
    /// The job that runs `program` with these options.
    pub fn job(&self, program: OsString, args: Vec<OsString>, console: Console) -> Job {
        let env = self.variables.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))).collect();
        Job { program, args, n_ranks: self.n_ranks.unwrap_or(1), env, log_dir: self.log_dir.clone(), console }
    }
}

/// The name and value that `-x` stands for. A bare name that is not set has none.
fn variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty()).ok_or("expected VAR or VAR=VALUE")?;
    Ok((name.into(), parts.next().map(Into::into).or_else(|| std::env::var_os(name))))
}
