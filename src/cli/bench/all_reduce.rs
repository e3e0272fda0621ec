//! `rankwise bench all-reduce`: the sum and norm that a tensor group does twice in each layer.

use std::io::Write;
use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use rankwise::DType;
use rankwise::backend::BackendError;
use rankwise::backend::cuda::{Connection, Messages, Route, Terms};
use rankwise::comm::{HostComm, RedOp};
use rankwise_kernels::cuda::{Buffer, Device, Stopwatch, Stream};
use rankwise_kernels::decoder::{RmsNorm, RowKernels, Specialization};
use serde_json::json;

use crate::cli::exit::Status;
use crate::cli::ranks::{RankOptions, Ranks};

const RUNS: usize = 7;

/// Time the all-reduce and norm between GPUs, by the route that RANKWISE_DEVICE_COLLECTIVES names
///
/// There are two ranks unless -n says otherwise. On one GPU, only ranks that are threads (--comm thread) run at once.
#[derive(Args)]
pub struct AllReduce {
    /// The values in a token's row
    #[arg(long, value_name = "N", default_value = "4096")]
    hidden: NonZeroU16,

    /// The rows in a message
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1,8,64")]
    tokens: Vec<NonZeroU16>,

    /// The calls in one timed run
    #[arg(long, value_name = "N", default_value = "100")]
    calls: NonZeroU16,

    /// Print a line of JSON for each figure
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    ranks: RankOptions,
}

impl AllReduce {
    pub fn run(self) -> anyhow::Result<Status> {
        self.ranks.run_checked(
            Some(2),
            |_| Ok(()),
            |ranks| {
                match ranks {
                    Ranks::InProcess(n_ranks) => {
                        super::on_threads(n_ranks, self.ranks.timeout(), |comm| self.measure(comm, comm.rank()))?
                    }
                    Ranks::Joined(job) => self.measure(&job.comm, job.local_rank)?,
                }
                Ok(Status::SUCCESS)
            },
        )
    }

    fn measure(&self, comm: &HostComm, local_rank: usize) -> anyhow::Result<()> {
        let loading = comm.busy();
        let gpus = Device::count()?;
        ensure!(gpus > 0, "no GPU is visible; `rankwise bench comm` times the host's collectives");
        let (device, hidden, dtype) = (Device::open(local_rank % gpus)?, self.hidden.get().into(), DType::Bf16);
        let most_rows = self.tokens.iter().max().map_or(1, |rows| rows.get().into());
        let stream = Stream::new(&device)?;
        let kernels = RowKernels::new(&device, Specialization::new(dtype, hidden, 64)?)?;
        // Zeros, since sums of anything else would grow without bound.
        let (values, weight) = (Buffer::zeroed(&stream, most_rows * hidden)?, Buffer::zeroed(&stream, hidden)?);
        let normed = Buffer::zeroed(&stream, most_rows * hidden)?;
        let norm = RmsNorm { residual: values.ptr(), weight: weight.ptr(), normed: normed.ptr(), epsilon: 1e-5 };
        let connection =
            Connection::new(comm, &stream, Messages { hidden, dtype, most_rows }, Route::from_environment()?)?;
        drop(loading);

        let (route, ranks, mut stdout) = (connection.route, comm.n_ranks(), std::io::stdout());
        if comm.rank() == 0 && !self.json {
            writeln!(stdout, "{ranks} ranks on {}, through {}", device.name()?, connection.description)?;
        }
        for rows in self.tokens.iter().map(|rows| rows.get().into()) {
            let terms = Terms { rows, hidden, norm, dependent: true };
            // SAFETY: the arrays have that many rows, and freeing them waits for the device.
            let call = || unsafe { connection.collectives.sum_and_norm(&stream, &kernels, terms) };
            let time = time_on_device(comm, &stream, route != Route::Host, self.calls.get().into(), call);
            let us = time.inspect_err(|error| _ = comm.abort(error))?.as_secs_f64() * 1e6;
            if comm.rank() == 0 && self.json {
                let route = route.to_string();
                writeln!(
                    stdout,
                    "{}",
                    json!({"route": route, "ranks": ranks, "tokens": rows, "hidden": hidden, "us": us})
                )?;
            } else if comm.rank() == 0 {
                writeln!(stdout, "{rows:5} × {hidden} values {us:10.2} µs")?;
            }
        }
        Ok(())
    }
}

/// The device's time for one of `calls` collective calls in a row: the median over runs, of the slowest rank.
pub fn time_on_device(
    comm: &HostComm,
    stream: &Stream,
    as_graph: bool,
    calls: u32,
    call: impl Fn() -> Result<(), BackendError>,
) -> Result<Duration, BackendError> {
    let stopwatch = Stopwatch::new(stream)?;
    let queue = || (0..calls).try_for_each(|_| call());
    let graph = as_graph.then(|| stream.capture(queue)).transpose()?;
    // SAFETY: the graph uses what `call` does, and each run is awaited.
    let run = || graph.as_ref().map_or_else(queue, |graph| Ok(unsafe { graph.launch(stream) }?));
    let mut times = [0f64; RUNS];
    for time in &mut times {
        comm.sync(false)?;
        // An untimed run takes up the ranks' differences in starting.
        run()?;
        *time = stopwatch.time(run)?.as_secs_f64();
    }
    comm.all_reduce(&mut times, RedOp::Max)?;
    Ok(Duration::from_secs_f64(super::median(&mut times)) / calls)
}
