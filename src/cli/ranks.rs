//! The rank options, and the one way in which a command comes to run as ranks.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use rankwise::comm::{self, CommError, HostComm, JoinOptions, Joined, Starter, StarterKind, Transport};
use rankwise::runtime::activity;
use rankwise_launcher::{Cause, Console, Layout, OwnLog, Reporter};

use super::exit::{self, Status, Usage};
use super::job::{JobOptions, RANKS, seconds};
use super::status;

/// How long a rank that says nothing of a failure stays, as a starter kills the one that speaks when another exits.
const TIME_TO_SPEAK: Duration = Duration::from_millis(250);

/// The only argument of a launched copy of this command. The real ones may hold prompts and keys, and any user of a
/// node can read a command line, so they come in variables.
pub const RANK_SUBCOMMAND: &str = "rank";

fn argument_variables() -> impl Iterator<Item = OsString> {
    (1u32..).map(|number| format!("RANKWISE_ARG_{number}").into())
}

/// The arguments of the command that has launched this copy of itself.
pub fn launchers_arguments() -> impl Iterator<Item = OsString> {
    argument_variables().map_while(std::env::var_os)
}

// The options of every command that runs as ranks.
#[derive(Args, Clone, Debug)]
pub struct RankOptions {
    #[command(flatten)]
    job: JobOptions,

    /// What carries data between the ranks
    #[arg(long, value_name = "TRANSPORT", default_value_t, help_heading = RANKS)]
    #[arg(value_parser = clap::builder::EnumValueParser::<Transport>::new())]
    pub comm: Transport,

    /// How long a rank may keep the others waiting [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = RANKS)]
    comm_timeout: Option<Duration>,

    /// Where the ranks meet under mpirun, srun or torchrun, if the nodes don't share a home folder
    #[arg(long, value_name = "FILE", help_heading = RANKS)]
    group_file: Option<PathBuf>,

    /// How long a rank 0 that has clients may take after an interrupt.
    #[arg(skip)]
    pub drain: Option<Duration>,
}

/// The part of a job that this process runs.
pub enum Ranks {
    /// One rank of a group of processes. Only rank 0 prints results.
    Joined(Joined),
    /// All of them: this many, as threads.
    InProcess(usize),
}

impl RankOptions {
    /// The number of ranks that `-n` asks for.
    pub fn n_ranks(&self) -> Option<usize> {
        self.job.n_ranks
    }

    /// Whether hosts or `--per-node` place the ranks.
    pub fn chooses_nodes(&self) -> bool {
        self.job.chooses_nodes()
    }

    /// The network interface between the nodes, if the user has named one.
    pub fn interface(&self) -> Option<String> {
        self.job.hosts.interface.clone()
    }

    /// How long a rank may keep the others waiting.
    pub fn timeout(&self) -> Duration {
        self.comm_timeout.unwrap_or(comm::DEFAULT_TIMEOUT)
    }

    pub fn join_options(&self) -> JoinOptions {
        let (interface, group_file) = (self.interface(), self.group_file.clone());
        JoinOptions { transport: self.comm, timeout: self.timeout(), interface, group_file }
    }

    /// Runs `work` on every rank, and returns rank 0's status. However many ranks fail, the user gets one message.
    ///
    /// This process is either one rank of a job, or the whole job, or the launcher of copies of its own command
    /// line, in which case `work` runs only in those. Call it before starting any thread or reading standard input.
    pub fn run(&self, work: impl FnOnce(Ranks) -> anyhow::Result<Status>) -> anyhow::Result<Status> {
        self.run_checked(None, |_| Ok(()), work)
    }

    /// Like [`Self::run`], with `implied` ranks unless `-n`, `--per-node` or a starter says how many. Before any rank
    /// is started, `check` gets a number for each one's node.
    pub fn run_checked(
        &self,
        implied: Option<usize>,
        check: impl FnOnce(&[usize]) -> anyhow::Result<()>,
        work: impl FnOnce(Ranks) -> anyhow::Result<Status>,
    ) -> anyhow::Result<Status> {
        if let Some(starter) = Starter::detect()?.filter(|starter| starter.n_ranks > 1) {
            return Ok(self.run_as_rank(&starter, work));
        }
        let options = self.job.clone().implying(implied)?;
        let (n_ranks, in_threads) = (options.n_ranks.unwrap_or(1), self.comm == Transport::Thread);
        if in_threads && self.job.chooses_nodes() {
            return Err(Usage("--comm thread runs in one process: leave out the hosts and --per-node".into()).into());
        }
        let is_launched = Reporter::get().is_some();
        let has_processes = (n_ranks > 1 && !in_threads) || (self.job.chooses_nodes() && !is_launched);
        let layout = has_processes.then(|| options.lay_out(true)).transpose()?;
        check(&layout.as_ref().map_or_else(|| vec![0; n_ranks], Layout::nodes))?;
        let layout = if let Some(layout) = layout {
            layout
        } else if (self.needs_launcher() || self.job.log_dir.is_some() || self.job.timeout.is_some()) && !is_launched {
            JobOptions::one_process()?
        } else {
            self.begin_ranks();
            return Ok(conclude(work(Ranks::InProcess(n_ranks)), None));
        };
        let mut job = self.job.job(None, vec![RANK_SUBCOMMAND.into()], layout, Console::Leader)?;
        job.drain = self.drain;
        job.site.env.extend(argument_variables().zip(std::env::args_os().skip(1)));
        Ok(exit::report_job(job.run()?))
    }

    /// Whether an option asks for what only our launcher provides.
    fn needs_launcher(&self) -> bool {
        self.job.chooses_nodes() || !self.job.hosts.variables.is_empty() || self.job.max_restarts > 0
    }

    /// The first thing that a process does if it is to run ranks.
    fn begin_ranks(&self) {
        // SAFETY: no thread has been started.
        unsafe { rankwise::backend::cuda::configure_nccl(self.interface().as_deref()) };
        Reporter::get().inspect(|launcher| launcher.answer_status(status::progress));
    }

    fn run_as_rank(&self, starter: &Starter, work: impl FnOnce(Ranks) -> anyhow::Result<Status>) -> Status {
        self.begin_ranks();
        let joined = match self.join(starter) {
            Ok(joined) => joined,
            Err(error) => return conclude(Err(error), None),
        };
        // The group outlives `work`, so that no rank sees this one leave before it has said why.
        let group = joined.comm.clone();
        activity::watch(&group);
        let logged = if starter.kind == StarterKind::Rankwise { Ok(()) } else { self.open_own_log(&joined) };
        let result = logged.and_then(|()| work(Ranks::Joined(joined)));
        conclude(result.map(|status| if group.rank() == 0 { status } else { Status::SUCCESS }), Some(&group))
    }

    fn join(&self, starter: &Starter) -> anyhow::Result<Joined> {
        if let Some(asked) = self.job.n_ranks.filter(|&asked| asked != starter.n_ranks) {
            let started = starter.n_ranks;
            return Err(Usage(format!("-n is {asked}, but {started} ranks have been started: leave -n out")).into());
        }
        if self.needs_launcher() && starter.kind != StarterKind::Rankwise && starter.rank == 0 {
            tracing::warn!("hosts, --per-node, -x and --max-restarts have no effect under another launcher");
        }
        comm::join(&self.join_options())?.context("this process was not started as a rank")
    }

    /// Under another launcher, each rank writes its own log, in a folder that rank 0 names.
    fn open_own_log(&self, Joined { comm: group, local_rank, .. }: &Joined) -> anyhow::Result<()> {
        let mut job_id = rankwise_launcher::new_job_id();
        group.broadcast(&mut job_id, 0)?;
        let JobOptions { log_dir, timeout, .. } = &self.job;
        let place = (group.rank(), group.n_ranks());
        match OwnLog::open(log_dir.as_deref(), &job_id, place, *local_rank, *timeout, status::progress) {
            // Compute nodes may have a home folder that they cannot write to.
            Err(error) if log_dir.is_none() && timeout.is_none() => tracing::warn!("{:#}", anyhow::Error::from(error)),
            opened => opened?,
        }
        Ok(())
    }
}

/// Reports how this process's work ended: to our launcher, which picks the first cause, or else to the user.
pub fn conclude(result: anyhow::Result<Status>, group: Option<&HostComm>) -> Status {
    let status = result.as_ref().map_or_else(Status::of_error, |status| *status);
    if let Some(launcher) = Reporter::get() {
        let _ = std::io::stdout().flush();
        match result {
            Ok(Status::SUCCESS) => {}
            Ok(_) => launcher.end_job(Cause::Finished(status.0)),
            Err(error) => launcher.end_job(cause_of(&error, group)),
        }
        return status;
    }
    OwnLog::end(&result.as_ref().map_or_else(|error| cause_of(error, group), |_| Cause::Exited(status.0)));
    if let Err(error) = result {
        if let Some(group) = group {
            group.abort(format_args!("{error:#}"));
        }
        // A rank that aborted or panicked before this one speaks for the job.
        match group.and_then(|group| group.check().err()) {
            Some(CommError::PeerFailed { cause: comm::Cause::Aborted(_) | comm::Cause::Panicked, .. }) => {
                std::thread::sleep(TIME_TO_SPEAK);
            }
            _ => _ = exit::report(&error),
        }
    }
    status
}

/// Tells this rank's own error from the echo of another's, which the group knows of even if `error` has lost its type.
fn cause_of(error: &anyhow::Error, group: Option<&HostComm>) -> Cause {
    let typed = error.chain().find_map(|cause| cause.downcast_ref::<CommError>().cloned());
    match typed.or_else(|| group?.check().err()) {
        Some(echo @ CommError::PeerFailed { .. }) => Cause::LostPeer(echo.to_string()),
        Some(echo @ CommError::Timeout { .. }) => Cause::TimedOut(echo.to_string()),
        _ => Cause::Error { status: Status::of_error(error).0, message: format!("{error:#}") },
    }
}
