//! `rankwise bench comm`: times the collectives, beside MPI's own in a build that has MPI.

mod measure;

use std::mem::ManuallyDrop;
use std::process::Command;

use anyhow::{Context, ensure};
use clap::Args;
use rankwise::comm::{Starter, Transport};

use self::measure::{Contender, Native};
use crate::cli::exit::Status;
use crate::cli::ranks::{RankOptions, Ranks};

/// The jobs that run when no hosts are named, unless -n or --comm narrows them.
const JOBS: [(Transport, &[usize]); 4] =
    [(Transport::Shm, &[2, 4, 8]), (Transport::Tcp, &[2]), (Transport::Thread, &[2]), (Transport::Mpi, &[2])];

/// Time the host collectives, beside MPI's own in a build with the mpi feature
#[derive(Args)]
#[command(args_override_self = true)]
pub struct Comm {
    /// Print a JSON line per row
    #[arg(long)]
    json: bool,

    /// The starter of the MPI library that this build links
    #[arg(long, value_name = "COMMAND", default_value = "mpiexec")]
    mpirun: String,

    #[command(flatten)]
    ranks: RankOptions,
}

impl Comm {
    pub fn run(mut self) -> anyhow::Result<Status> {
        let (transport, n_ranks) = (self.ranks.comm, self.ranks.n_ranks());
        let options = self.ranks.join_options();
        if Starter::detect()?.is_none() && !self.ranks.chooses_nodes() && (n_ranks.is_none() || uses_mpirun(transport))
        {
            return self.start_jobs();
        }
        let native = Native::start()?;
        if native.is_some() {
            // MPI then owns the starter's channel, so the first group has to form through it.
            self.ranks.comm = Transport::Mpi;
        }
        let outcome = self.ranks.run(|ranks| {
            match ranks {
                Ranks::InProcess(n_ranks) => super::on_threads(n_ranks, self.ranks.timeout(), |comm| {
                    measure::compare(comm, &[("thread", comm as &dyn Contender)], self.json)
                })?,
                Ranks::Joined(joined) => measure::in_job(&joined, &options, native.as_ref(), self.json)?,
            }
            Ok(Status::SUCCESS)
        });
        if !matches!(outcome, Ok(Status::SUCCESS)) {
            // Ending MPI waits for all ranks, which may be waiting for this one.
            let _ = ManuallyDrop::new(native);
        }
        outcome
    }

    fn start_jobs(&self) -> anyhow::Result<Status> {
        if !cfg!(feature = "mpi") {
            eprintln!("This build has no MPI to compare with; build with `--features mpi` for that.");
        }
        let (chosen, n_ranks) = (self.ranks.comm, self.ranks.n_ranks());
        for (transport, sizes) in JOBS {
            let is_built = transport != Transport::Mpi || cfg!(feature = "mpi");
            if chosen == transport || (chosen == Transport::Auto && is_built) {
                let sizes = if n_ranks.is_some() { n_ranks.as_slice() } else { sizes };
                sizes.iter().try_for_each(|&n_ranks| self.start_job(transport, n_ranks))?;
            }
        }
        Ok(Status::SUCCESS)
    }

    fn start_job(&self, transport: Transport, n_ranks: usize) -> anyhow::Result<()> {
        let (this, n) = (std::env::current_exe().context("cannot find this executable")?, n_ranks.to_string());
        let mut command = Command::new(&this);
        if uses_mpirun(transport) {
            command = Command::new(&self.mpirun);
            command.args(["-n", &n]).arg(&this).envs(OPEN_MPI);
            if transport == Transport::Tcp {
                command.envs(OPEN_MPI_OVER_TCP);
            }
        }
        command.args(std::env::args_os().skip(1)).args(["-n", &n, "--comm", &transport.to_string()]);
        let status = command.status().with_context(|| format!("cannot run {:?}", command.get_program()))?;
        ensure!(status.success(), "the job of {n} ranks over {transport} ended with {status}");
        Ok(())
    }
}

fn uses_mpirun(transport: Transport) -> bool {
    cfg!(feature = "mpi") && transport != Transport::Thread
}

/// Lets Open MPI 4 and 5 start more ranks than cores, and start them in a container, where the user is root.
const OPEN_MPI: [(&str, &str); 4] = [
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
];
const OPEN_MPI_OVER_TCP: [(&str, &str); 3] =
    [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "tcp,self"), ("OMPI_MCA_btl_tcp_if_include", "lo")];
