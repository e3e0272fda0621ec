//! The checks that one rank on each node makes together. Rank 0 prints each as it passes.

use std::time::{Duration, Instant};

use anyhow::Context;
use rankwise::DType;
use rankwise::backend::cuda::{Connection, Messages, Route, configure_nccl, has_nccl};
use rankwise::comm::{self, HostComm, JoinOptions, RedOp};
use rankwise_kernels::cuda::{Buffer, Device, Stream};

use super::node::Finding;
use crate::cli::bench::{median, time_on_device};

pub const TIMEOUT: Duration = Duration::from_secs(10);

/// The messages are rows of this many f32 values: one, as for a token of an 8B model, and then a prompt's.
const ROW: usize = 4096;
const ROWS: [usize; 2] = [1, 256];
const RUNS: usize = 5;

pub fn examine(interface: Option<String>) -> anyhow::Result<()> {
    // SAFETY: no thread has been started.
    unsafe { configure_nccl(interface.as_deref()) };
    let joined = comm::join(&JoinOptions { timeout: TIMEOUT, interface, ..JoinOptions::default() })?;
    let comm = joined.context("this process was not started as a rank")?.comm;
    let say = |text| if comm.rank() == 0 { Finding::fine(text).print() } else { Ok(()) };
    comm.sync(true)?;
    say(format!("{} nodes form a group", comm.n_ranks()))?;
    say(report("the host", |len| time_on_host(&comm, len))?)?;

    // Starting the driver or NCCL can take longer than the timeout.
    let starting = comm.busy();
    if comm.all_gather(&(Device::count().is_ok_and(|gpus| gpus > 0) && has_nccl()))?.contains(&false) {
        return Ok(());
    }
    let stream = Stream::new(&Device::open(0)?)?;
    let messages = Messages { hidden: ROW, dtype: DType::Bf16, most_rows: ROWS[1] };
    let values = Buffer::zeroed(&stream, ROW * ROWS[1])?;
    let Connection { collectives, route, description } = Connection::new(&comm, &stream, messages, Route::Auto)?;
    drop(starting);
    if route != Route::Host {
        // SAFETY: the buffer holds the longest message, and freeing it waits for the device.
        let sum = |len| unsafe { collectives.sum(&stream, values.ptr(), len) };
        let timed = report(&description, |len| Ok(time_on_device(&comm, &stream, false, 4, || sum(len))?));
        say(timed.inspect_err(|error| _ = comm.abort(error))?)?;
    }
    Ok(comm.sync(true)?)
}

fn report(way: &str, time: impl Fn(usize) -> anyhow::Result<Duration>) -> anyhow::Result<String> {
    let [short, long] = [time(ROW * ROWS[0])?, time(ROW * ROWS[1])?];
    let [short_kib, long_kib] = ROWS.map(|rows| rows * ROW * size_of::<f32>() / 1024);
    Ok(format!(
        "an all-reduce through {way} takes {short:.1?} for {short_kib} KiB and {long:.1?} for {} MiB",
        long_kib / 1024
    ))
}

/// The median over runs, of the slowest rank.
fn time_on_host(comm: &HostComm, len: usize) -> anyhow::Result<Duration> {
    let (mut values, mut times) = (vec![0f32; len], [0f64; RUNS]);
    for time in &mut times {
        comm.sync(false)?;
        let started = Instant::now();
        comm.all_reduce(&mut values, RedOp::Sum)?;
        *time = started.elapsed().as_secs_f64();
    }
    comm.all_reduce(&mut times, RedOp::Max)?;
    Ok(Duration::from_secs_f64(median(&mut times)))
}
