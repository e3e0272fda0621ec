//! Times each collective in a tight loop, with the contenders taking turns in the same processes.

use std::io::Write;
use std::time::Instant;

use rankwise::comm::{CommError, HostComm, JoinOptions, Joined, RedOp, Transport};

use crate::cli::bench::median;

/// A figure is the median of this many loops, each timed by its slowest rank.
const LOOPS: usize = 15;
const LOOP_SECONDS: f64 = 0.01;

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    Barrier,
    AllReduce,
    AllGather,
    Broadcast,
}

/// Each with the bytes per rank.
const CELLS: [(Op, usize); 9] = [
    (Op::Barrier, 0),
    (Op::AllReduce, 8),
    (Op::AllGather, 8),
    (Op::Broadcast, 8),
    (Op::Broadcast, 64 << 10),
    (Op::Broadcast, 4 << 20),
    (Op::AllReduce, 4 << 10),
    (Op::AllReduce, 64 << 10),
    (Op::AllReduce, 4 << 20),
];

/// An implementation of the collectives.
pub trait Contender {
    /// `all` has room for every rank's `data` if `op` gathers.
    fn call(&self, op: Op, data: &mut [f32], all: &mut [f32], root: usize) -> Result<(), CommError>;
}

impl Contender for HostComm {
    fn call(&self, op: Op, data: &mut [f32], all: &mut [f32], root: usize) -> Result<(), CommError> {
        match op {
            Op::Barrier => self.sync(false),
            Op::AllReduce => self.all_reduce(data, RedOp::Sum),
            Op::AllGather => self.all_gather_slice(data, all),
            Op::Broadcast => self.broadcast_slice(data, root),
        }
    }
}

/// MPI's own collectives.
pub struct Native {
    #[cfg(feature = "mpi")]
    world: mpi::topology::SimpleCommunicator,
    #[cfg(feature = "mpi")]
    _universe: mpi::environment::Universe,
}

impl Native {
    /// Starts MPI for one thread, its fastest mode, if this build has it and this process is one of its ranks.
    pub fn start() -> Result<Option<Self>, CommError> {
        #[cfg(feature = "mpi")]
        {
            use rankwise::comm::{Starter, StarterKind};
            if Starter::detect()?.is_some_and(|starter| matches!(starter.kind, StarterKind::OpenMpi | StarterKind::Pmi))
            {
                return Ok(mpi::initialize().map(|universe| Self { world: universe.world(), _universe: universe }));
            }
        }
        Ok(None)
    }

    fn contender(&self) -> Option<&dyn Contender> {
        #[cfg(feature = "mpi")]
        return Some(&self.world);
        #[cfg(not(feature = "mpi"))]
        None
    }
}

#[cfg(feature = "mpi")]
impl Contender for mpi::topology::SimpleCommunicator {
    fn call(&self, op: Op, data: &mut [f32], all: &mut [f32], root: usize) -> Result<(), CommError> {
        use mpi::traits::{CommunicatorCollectives, Root};
        match op {
            Op::Barrier => self.barrier(),
            Op::AllReduce => {
                self.all_reduce_into(data, &mut all[..data.len()], mpi::collective::SystemOperation::sum())
            }
            Op::AllGather => self.all_gather_into(data, all),
            Op::Broadcast => mpi::traits::Communicator::process_at_rank(self, root as i32).broadcast_into(data),
        }
        Ok(())
    }
}

/// Times the transport of `options` among the ranks of a job, beside MPI's own collectives if MPI has started.
pub fn in_job(joined: &Joined, options: &JoinOptions, native: Option<&Native>, json: bool) -> anyhow::Result<()> {
    let (world, transport) = (&joined.comm, options.transport);
    let is_local = joined.local_size == world.n_ranks();
    let name = if transport == Transport::Auto && is_local { Transport::Shm } else { transport }.to_string();
    let Some(native) = native.and_then(Native::contender) else { return compare(world, &[(&name, world)], json) };

    let mut id = options.group_id(is_local)?;
    id.share(world, 0)?;
    let ours = id.create_communicator(world.n_ranks(), world.rank(), 0)?;
    let over_tcp = std::env::var("OMPI_MCA_btl").is_ok_and(|transports| transports == "tcp,self");
    compare(&ours, &[(&name, &ours), (if over_tcp { "mpi-native-tcp" } else { "mpi-native" }, native)], json)
}

/// Times every cell. Rank 0 prints them, with the first contender's time as a share of the second's.
pub fn compare(comm: &HostComm, contenders: &[(&str, &dyn Contender)], json: bool) -> anyhow::Result<()> {
    let ranks = comm.n_ranks();
    let print = |line: String| if comm.rank() == 0 { writeln!(std::io::stdout(), "{line}") } else { Ok(()) };
    if !json {
        let names: String = contenders.iter().map(|(name, _)| format!("{name:>16}")).collect();
        let ratio = if contenders.len() > 1 { "   ratio" } else { "" };
        print(format!("\n{:<22}{names}{ratio}", format!("{ranks} ranks, µs")))?;
    }
    let mut log_ratios = Vec::new();
    for (op, bytes) in CELLS {
        let times = time_cell(comm, contenders, op, bytes)?;
        let op = serde_json::to_value(op)?;
        if json {
            for ((transport, _), us) in contenders.iter().zip(times) {
                let row =
                    serde_json::json!({"transport": transport, "op": op, "ranks": ranks, "bytes": bytes, "us": us});
                print(row.to_string())?;
            }
            continue;
        }
        let mut row = format!("{:<12}{bytes:>8} B", op.as_str().unwrap_or_default());
        row.extend(times.iter().map(|us| format!("{us:>16.3}")));
        if let [ours, theirs] = times[..] {
            row += &format!("{:>8.2}", ours / theirs);
            log_ratios.push((ours / theirs).ln());
        }
        print(row)?;
    }
    if !log_ratios.is_empty() {
        let mean = (log_ratios.iter().sum::<f64>() / log_ratios.len() as f64).exp();
        print(format!("{:<54}{mean:>8.2}", "geometric mean"))?;
    }
    Ok(comm.sync(true)?)
}

/// Microseconds per call, for each contender.
fn time_cell(comm: &HostComm, contenders: &[(&str, &dyn Contender)], op: Op, bytes: usize) -> anyhow::Result<Vec<f64>> {
    let (ranks, len) = (comm.n_ranks(), bytes / size_of::<f32>());
    let (mut data, mut all) = (vec![1.0; len], vec![1.0; if matches!(op, Op::AllGather) { ranks * len } else { len }]);
    let mut time = |contender: &dyn Contender, calls: usize| {
        data.fill(1.0);
        contender.call(Op::Barrier, &mut [], &mut [], 0)?;
        let started = Instant::now();
        (0..ranks).cycle().take(calls).try_for_each(|root| contender.call(op, &mut data, &mut all, root))?;
        let mut seconds = [started.elapsed().as_secs_f64() / calls as f64];
        // MPI may still owe other ranks some work, which it does only inside its own calls.
        contender.call(Op::Barrier, &mut [], &mut [], 0)?;
        comm.all_reduce(&mut seconds, RedOp::Max).map(|()| seconds[0])
    };
    let mut calls = vec![ranks; contenders.len()];
    let mut samples = vec![Vec::new(); contenders.len()];
    // The first loops warm up, and find how many calls fill one: whole turns of the root.
    for round in 0..3 + LOOPS {
        for (at, &(_, contender)) in contenders.iter().enumerate() {
            let seconds = time(contender, calls[at])?;
            if round < 3 {
                calls[at] = calls[at].max(((LOOP_SECONDS / seconds) as usize).next_multiple_of(ranks));
            } else {
                samples[at].push(seconds * 1e6);
            }
        }
    }
    Ok(samples.iter_mut().map(|times| median(times)).collect())
}
