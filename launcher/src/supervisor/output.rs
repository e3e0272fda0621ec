//! Takes one node's events to the logs and the console, on a thread that a slow console may block.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, Once, PoisonError};

use bstr::ByteSlice;

use super::{Input, Supervisor, warn};
use crate::error::During;
use crate::logs::RankLog;
use crate::node::Events;
use crate::status::{self, Question};
use crate::wire::{Event, Source};
use crate::{Cause, Console, Error, Failure, RankStatus, process};

/// The logs of one node's ranks, and their way to the console.
pub struct Output {
    node: usize,
    host: String,
    folder: PathBuf,
    logs: BTreeMap<usize, RankLog>,
    mode: Console,
    /// Standard output and error, until a write fails.
    console: Option<[File; 2]>,
    supervisor: SyncSender<Input>,
}

impl Output {
    /// Opens the logs of a node's ranks.
    pub(super) fn open(supervisor: &Supervisor, node: usize) -> Result<Self, Error> {
        let Supervisor { job, folder, restarts, sender, .. } = supervisor;
        let (host, ranks) = &job.layout.0[node];
        let logs =
            ranks.clone().map(|rank| Ok((rank, folder.open(rank, job.layout.n_ranks(), &host.name, *restarts)?)));
        let open = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from).during("open the console");
        Ok(Self {
            node,
            host: host.name.clone(),
            folder: folder.path().into(),
            logs: logs.collect::<Result<_, Error>>()?,
            mode: job.console,
            console: Some([open(&io::stdout())?, open(&io::stderr())?]),
            supervisor: sender.clone(),
        })
    }

    /// Handles an agent's events until it ends, which the supervisor is then told.
    pub fn pump(mut self, events: Events) {
        let end = events.pump(|event| self.handle(event));
        if let Err(error) = &end {
            self.logs.values_mut().for_each(|log| _ = log.note(&error.to_string()));
        }
        self.tell(Input::Closed(end));
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Ready { port, networks } => self.tell(Input::Ready { node: self.node, port, networks }),
            Event::Started { rank, pid } => self.log(rank, |log| log.note(&format!("started with pid {pid}"))),
            Event::Output { rank: 0, source: source @ (Source::Stdout | Source::Stderr), text }
                if self.mode == Console::Leader =>
            {
                self.show(source, &text);
            }
            Event::Output { rank, source, text } => {
                self.log(rank, |log| log.output(source, &text));
                if self.mode == Console::Tagged {
                    self.show(source, &tagged(rank, &text));
                }
            }
            Event::Pmi { rank, request } => self.tell(Input::Pmi { rank, request }),
            Event::Failed { rank, cause } => self.fail(rank, cause),
            Event::Succeeded { rank } => {
                self.log(rank, |log| log.note(&Cause::Exited(0).to_string()));
                self.tell(Input::Succeeded { rank });
            }
            Event::Interrupted { signal } => self.tell(Input::Interrupted(signal)),
            Event::WantsInput => self.tell(Input::WantsStdin),
            Event::Status(question, status) => {
                self.answer(question, RankStatus { host: Some(self.host.clone()), ..*status })
            }
            Event::Beat | Event::Refused(_) | Event::Done { .. } => {}
        }
    }

    fn answer(&mut self, question: Question, status: RankStatus) {
        if let Some(id) = question.id {
            return status::answer(&self.folder, &id, &status);
        }
        if !status.is_pending {
            self.log(status.rank, |log| log.note(&status.to_string()));
        }
        self.tell(Input::Status(status.into()));
    }

    fn fail(&mut self, rank: usize, cause: Cause) {
        self.log(rank, |log| log.note(&cause.to_string()));
        if let Some(log) = self.logs.get(&rank) {
            let (host, last_lines) = (self.host.clone(), log.last_lines());
            self.tell(Input::Failed(Failure { rank, host, cause, last_lines, log: log.path().into() }));
        }
    }

    /// A full disk costs log lines and one warning, not the job.
    fn log(&mut self, rank: usize, write: impl FnOnce(&mut RankLog) -> io::Result<()>) {
        static WARNING: Once = Once::new();
        if let Some(log) = self.logs.get_mut(&rank)
            && let Err(error) = write(log)
        {
            WARNING.call_once(|| warn(&format!("lines are missing from {}: {error}", log.path().display())));
        }
    }

    fn show(&mut self, source: Source, text: &[u8]) {
        /// Keeps the lines of different nodes apart.
        static CONSOLE: Mutex<()> = Mutex::new(());
        let stream = match (&mut self.console, source) {
            (Some([stdout, _]), Source::Stdout) => stdout,
            (Some([_, stderr]), Source::Stderr) => stderr,
            _ => return,
        };
        let _turn = CONSOLE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = process::write_fully(stream, text) {
            self.console = None;
            self.tell(Input::ConsoleFailed(error));
        }
    }

    fn tell(&self, input: Input) {
        // The supervisor leaves early only when it has given up on the console.
        let _ = self.supervisor.send(input);
    }
}

fn tagged(rank: usize, text: &[u8]) -> Vec<u8> {
    let tag = format!("[{rank}] ");
    let mut tagged = Vec::with_capacity(2 * text.len());
    for line in text.lines_with_terminator() {
        tagged.extend_from_slice(tag.as_bytes());
        tagged.extend_from_slice(line);
    }
    if !tagged.ends_with(b"\n") {
        tagged.push(b'\n');
    }
    tagged
}
