//! Runs a job: one attempt after another, until one does not crash or no restart is left.

mod attempt;
mod output;
mod signals;
mod stdin;
mod terminal;

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Instant;

use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::dup;

use self::attempt::{Attempt, Ending};
use self::output::Output;
use self::signals::Signals;
use self::stdin::Stdin;
use crate::error::During;
use crate::logs::{self, LogFolder};
use crate::network::Network;
use crate::node::{self, Orders, Route};
use crate::wire::{Assignment, Order, Stream};
use crate::{Console, Error, Failure, Fault, Job, Outcome, RankStatus, process};

/// What the supervisor reacts to.
enum Input {
    Signal(i32),
    /// An agent has got this SIGINT or SIGTERM, as each does when Slurm ends a job.
    Interrupted(i32),
    Ready {
        node: usize,
        port: u16,
        networks: Vec<Network>,
    },
    Pmi {
        rank: usize,
        request: String,
    },
    Failed(Failure),
    Succeeded {
        rank: usize,
    },
    /// An answer to a timeout's question, which has been logged.
    Status(Box<RankStatus>),
    WantsStdin,
    /// A block of the standard input.
    Stdin(Vec<u8>),
    ConsoleFailed(io::Error),
    /// An agent has ended, and all its output has been written.
    Closed(Result<(), Error>),
}

/// What lasts from one attempt to the next.
struct Supervisor<'a> {
    job: &'a Job,
    job_id: String,
    routes: Vec<Route>,
    folder: LogFolder,
    stdin: Stdin,
    sender: SyncSender<Input>,
    inputs: Receiver<Input>,
    started: Instant,
    /// The soft limit on open files that the user had set.
    file_limit: u64,
    /// How many times the job has been restarted.
    restarts: usize,
}

pub fn run(job: &Job) -> Result<Outcome, Error> {
    let _signals = Signals::block().during("take over signals")?;
    // If the local agent is killed, what its ranks had started comes to this process.
    nix::sys::prctl::set_child_subreaper(true).during("adopt orphans")?;
    // An inherited "ignore" would discard the exit statuses of the agent and its ranks.
    // SAFETY: the default action runs no code in this process.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.during("take over signals")?;
    // Children from before the job, such as a shell's `>(tee file)`.
    let strangers = process::children();

    let (job_id, (sender, inputs)) = (logs::new_job_id(), sync_channel(256));
    let routes = Route::to_all(&job.site, job.layout.0.iter().map(|(host, _)| host));
    let folder = LogFolder::create(job.log_dir.as_deref(), &job_id)?;
    let stdin = Stdin::new(routes[0] != Route::Local, job.max_restarts > 0);
    let (started, (file_limit, _)) = (Instant::now(), process::raise_file_limit().during("raise the file limit")?);
    let mut supervisor =
        Supervisor { job, job_id, routes, folder, stdin, sender, inputs, started, file_limit, restarts: 0 };
    loop {
        let modes = (job.console == Console::Leader).then(terminal::Modes::save);
        let orders = supervisor.start_agents()?;
        let Ending { verdict, was_stopped, lost_an_agent } = Attempt::new(&mut supervisor, orders).supervise();
        if lost_an_agent {
            process::end_descendants(&strangers);
        }
        drop(modes);
        match crash_report(&verdict).filter(|_| !was_stopped && supervisor.restarts < job.max_restarts) {
            Some(report) if supervisor.stdin.rewind() => {
                supervisor.restarts += 1;
                warn(&format!("{report}\nrestarting the job ({} of {})", supervisor.restarts, job.max_restarts));
            }
            Some(_) => {
                warn("the job is not restarted, as it has used up input from a pipe; give it a file instead");
                return verdict;
            }
            None => return verdict,
        }
    }
}

/// What to tell the user of an attempt, if another may go better.
fn crash_report(verdict: &Result<Outcome, Error>) -> Option<String> {
    match verdict {
        Ok(Outcome::Failed(failure)) if failure.cause.is_crash() => Some(failure.to_string()),
        Err(error @ Error::Node { fault: Fault::Died(_) | Fault::Disconnected | Fault::Silent(_), .. }) => {
            Some(error.to_string())
        }
        _ => None,
    }
}

fn warn(message: &str) {
    let _ = io::stderr().write_all(format!("warning: {message}\n").as_bytes());
}

impl Supervisor<'_> {
    /// Starts every node's agent at once, with a thread for its events. An only node also starts its ranks.
    fn start_agents(&mut self) -> Result<Vec<Orders>, Error> {
        let Job { layout, site, .. } = self.job;
        let (mut all_orders, mut pumps) = (Vec::new(), Vec::new());
        for (node, ((host, ranks), &route)) in layout.0.iter().zip(&self.routes).enumerate() {
            let inherits = node == 0 && route == Route::Local;
            let leads = node == 0 && self.job.console == Console::Leader;
            let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
            let mut copies = Vec::new();
            let mut stream = |fd, is_passed: bool, is_relayed: bool| match (is_passed, is_relayed) {
                (false, _) => Ok(Stream::Usual),
                (true, true) => Ok(Stream::Relayed),
                (true, false) => {
                    dup(fd).during("pass on a stream").map(|copy| Stream::Inherited(copies.push_mut(copy).as_raw_fd()))
                }
            };
            let leader_streams = [
                stream(stdin.as_fd(), node == 0, self.stdin.is_relayed())?,
                stream(stdout.as_fd(), leads, !inherits)?,
                stream(stderr.as_fd(), leads, !inherits)?,
            ];
            let (mut orders, events) = node::connect(site, host, route)?;
            drop(copies);

            // The logs are opened while the agent starts up.
            let output = Output::open(self, node)?;
            orders.send(&Order::Prepare(Box::new(Assignment {
                job_id: self.job_id.clone(),
                attempt: self.restarts,
                program: self.job.program.clone(),
                args: self.job.args.clone(),
                surroundings: node::surroundings(site, host, route),
                n_ranks: layout.n_ranks(),
                n_nodes: layout.0.len(),
                node,
                ranks: ranks.clone(),
                leader_streams,
                leader_drains: self.job.drain.is_some(),
                file_limit: (route != Route::Ssh).then_some(self.file_limit),
            })));
            if layout.0.len() == 1 {
                orders.send(&Order::Start { master: None });
            }
            all_orders.push(orders);
            pumps.push(move || output.pump(events));
        }
        if self.restarts == 0 {
            // Before any output is passed on, so that whoever sees some can find the job.
            self.folder.register();
        }
        pumps.into_iter().try_for_each(process::start_thread)?;
        if self.restarts == 0 {
            let sender = self.sender.clone();
            process::start_thread(move || Signals::forward(&sender))?;
            crate::logs::prune_old_jobs();
        }
        Ok(all_orders)
    }
}
