//! `rankwise bench topk`: the GPU's top-k on the peers' grid and beyond it, and the CPU's.

use std::io::Write;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use rankwise_kernels::cuda::Device;
use rankwise_kernels::topk::bench::{self, Report, Suite};
use serde_json::json;

use crate::cli::exit::Status;

/// Time top-k, checking some rows of each GPU result against the CPU's
#[derive(Args)]
pub struct Topk {
    /// The suites to run [default: all but paths and cpu with a GPU, cpu without]
    #[arg(value_parser = PossibleValuesParser::new(Suite::ALL.map(Suite::name)).try_map(|name| name.parse::<Suite>()))]
    suites: Vec<Suite>,

    /// Print a line of JSON for each cell
    #[arg(long)]
    json: bool,
}

impl Topk {
    pub fn run(self) -> anyhow::Result<Status> {
        let suites = match &self.suites[..] {
            [] if Device::count()? == 0 => &[Suite::Cpu],
            [] => &[Suite::Grid, Suite::Shapes, Suite::Distributions, Suite::Extremes, Suite::Scales][..],
            suites => suites,
        };
        bench::run(suites, |report| anyhow::Ok(self.print(report)?))?;
        Ok(Status::SUCCESS)
    }

    fn print(&self, report: &Report) -> std::io::Result<()> {
        let line = match report {
            _ if !self.json => return writeln!(std::io::stdout(), "{report}"),
            Report::Start(_) => return Ok(()),
            Report::Summary(_) => return writeln!(std::io::stderr(), "{report}"),
            Report::Gpu(row) => json!({
                "dtype": row.cell.dtype.name(), "k": row.cell.k, "batch": row.cell.batch, "length": row.cell.length,
                "distribution": row.cell.distribution.to_string(), "us": row.us, "baseline_us": row.baseline_us,
                "path": row.path.to_string(), "filter": row.cell.filter,
            }),
            Report::Cpu(row) => json!({
                "dtype": "f32", "k": row.k, "batch": 1, "length": row.length, "distribution": "bell", "us": row.us,
                "baseline_us": row.select_nth_us, "path": "cpu",
            }),
        };
        writeln!(std::io::stdout(), "{line}")
    }
}
