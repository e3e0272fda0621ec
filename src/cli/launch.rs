//! `rankwise launch`.

use std::ffi::OsString;
use std::io::{BufWriter, Write};

use clap::Args;
use rankwise_launcher::Console;
use tracing::level_filters::LevelFilter;

use super::exit::{self, Status};
use super::job::JobOptions;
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
        let layout = self.job.lay_out(!self.dry_run)?;
        if !self.dry_run {
            let mut command = self.command.into_iter();
            let mut job = self.job.job(command.next(), command.collect(), layout, Console::Tagged)?;
            job.site.env.extend(log_level.map(|level| (logging::LEVEL_VARIABLE.into(), level.to_string().into())));
            return Ok(exit::report_job(job.run()?));
        }
        let mut stdout = BufWriter::new(std::io::stdout().lock());
        if self.json {
            writeln!(stdout, "{}", serde_json::to_string(&layout.placement().collect::<Vec<_>>())?)?;
        } else {
            for place in layout.placement() {
                writeln!(stdout, "rank {} on {}, local rank {}", place.rank, place.host, place.local_rank)?;
            }
        }
        stdout.flush()?;
        Ok(Status::SUCCESS)
    }
}
