//! Where the ranks of a running job are.
//!
//! Questions and answers pass through the job's log folder, so they also reach a job on another host that shares the
//! folder, and ranks that another launcher has started.

mod desk;
mod stacks;

use std::fmt::{self, Write};
use std::time::Duration;

use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

pub(crate) use self::desk::{Desk, POLL_INTERVAL, answer, ask};
pub(crate) use self::stacks::kernel_stacks;
use crate::process;

/// How long ranks get to answer.
pub(crate) const ANSWER_TIME: Duration = Duration::from_secs(5);

const RUNNING: &str = "running";

/// A request for every rank's status.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Question {
    /// The name of the folder for the answers. Without one they go to the logs.
    pub id: Option<String>,
    pub stacks: bool,
}

impl Question {
    /// What a timeout asks before it ends the job.
    pub const LAST: Self = Self { id: None, stacks: true };

    /// This process's own answer.
    pub fn put_to(&self, progress: fn() -> Progress) -> Progress {
        Progress { stacks: if self.stacks { stacks::own_stacks() } else { String::new() }, ..progress() }
    }
}

/// Starts the thread that answers for this process. Signals are left to the program's own threads.
pub(crate) fn start_answering(run: impl FnOnce() + Send + 'static) {
    // Without the thread, the rank is only seen from outside.
    let _ = std::thread::Builder::new().name("status".into()).spawn(|| {
        let _ = SigSet::all().thread_block();
        run();
    });
}

/// What only a rank itself knows of where it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Its GPU, as `CUDA_VISIBLE_DEVICES` would name it.
    pub gpu: Option<String>,
    /// How many steps it has begun.
    pub step: Option<u64>,
    /// The last collective that it entered.
    pub entered: Option<String>,
    /// The last that it completed.
    pub completed: Option<String>,
    /// What it waits for now: another rank, or its device.
    pub awaited: Option<String>,
    /// Its threads' stacks, if they were asked for.
    pub stacks: String,
}

/// Where one rank is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankStatus {
    /// Its number.
    pub rank: usize,
    /// Its node, if that has answered.
    pub host: Option<String>,
    /// Its process, while that lives.
    pub pid: Option<i32>,
    /// `running`, `stopped`, `exited` or `no answer`.
    pub state: String,
    /// What it says of itself.
    pub progress: Progress,
    pub(crate) n_ranks: usize,
    /// Whether the rank's own answer is still to come.
    pub(crate) is_pending: bool,
}

impl RankStatus {
    /// What can be seen of a process on this node from outside.
    pub(crate) fn of(rank: usize, n_ranks: usize, pid: Option<Pid>) -> Self {
        let state = match pid.and_then(process::state_of) {
            None | Some('Z') => "exited",
            Some('T' | 't') => "stopped",
            Some(_) => RUNNING,
        };
        Self { rank, n_ranks, pid: pid.map(Pid::as_raw), state: state.into(), ..Self::default() }
    }

    /// Stands in for the answers of `n_ranks` ranks until they come.
    pub(crate) fn awaited(n_ranks: usize) -> Vec<Self> {
        let silent = Self { n_ranks, state: "no answer".into(), is_pending: true, ..Self::default() };
        (0..n_ranks).map(|rank| Self { rank, ..silent.clone() }).collect()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.state == RUNNING
    }

    fn cells(&self) -> [Option<String>; 9] {
        let Progress { gpu, step, entered, completed, awaited, .. } = self.progress.clone();
        let (pid, step) = (self.pid.map(|it| it.to_string()), step.map(|it| it.to_string()));
        [
            Some(self.rank.to_string()),
            self.host.clone(),
            pid,
            Some(self.state.clone()),
            gpu,
            step,
            entered,
            completed,
            awaited,
        ]
    }
}

const COLUMNS: [&str; 9] = ["rank", "host", "pid", "state", "gpu", "step", "entered", "completed", "awaits"];

/// The form for a log: one line, then the stacks.
impl fmt::Display for RankStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = COLUMNS.iter().zip(self.cells()).filter_map(|(name, cell)| Some(format!("{name} {}", cell?)));
        write!(f, "status: {}", known.collect::<Vec<_>>().join(", "))?;
        self.progress.stacks.lines().try_for_each(|line| write!(f, "\n{line}"))
    }
}

/// A heading and a line for each rank, each after `indent`.
pub fn status_table(ranks: &[RankStatus], indent: &str) -> String {
    let mut rows = vec![COLUMNS.map(str::to_uppercase)];
    rows.extend(ranks.iter().map(|rank| rank.cells().map(|cell| cell.unwrap_or_else(|| "-".into()))));
    let widths: [usize; 9] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    rows.iter().fold(String::new(), |mut table, row| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        let _ = writeln!(table, "{indent}{}", line.trim_end());
        table
    })
}
