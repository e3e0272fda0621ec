//! Takes one node's events to the logs and the console, on a thread that a slow console may block.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::SyncSender;
use std::sync::{Mutex, Once, PoisonError};

use crate::error::During;
use crate::logs::{LogFolder, RankLog};
use crate::supervisor::Input;
use crate::wire::{Event, Inbox, Source};
use crate::{Cause, Console, Error, Failure, Placement, process};

/// The logs of one node's ranks, and their way to the console.
pub struct Output {
    logs: BTreeMap<usize, (Placement, RankLog)>,
    /// Standard output and error, while lines are shown on them.
    console: Option<[File; 2]>,
    supervisor: SyncSender<Input>,
}

impl Output {
    /// Opens the logs of `ranks`.
    pub fn open(
        folder: &LogFolder,
        job_fields: &str,
        ranks: &[Placement],
        console: Console,
        supervisor: SyncSender<Input>,
    ) -> Result<Self, Error> {
        let mut logs = BTreeMap::new();
        for place in ranks {
            let path = folder.file(place.rank);
            let fields = format!("{job_fields} rank={} host={}", place.rank, place.host);
            let log = RankLog::open(path.clone(), &fields).map_err(|source| Error::Logs { path, source })?;
            logs.insert(place.rank, (place.clone(), log));
        }
        let open = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from).during("open the console");
        let console = match console {
            Console::Tagged => Some([open(&io::stdout())?, open(&io::stderr())?]),
            Console::Leader => None,
        };
        Ok(Self { logs, console, supervisor })
    }

    /// Handles an agent's events until its stream ends, which the supervisor is then told.
    pub fn pump(mut self, mut events: impl Read) {
        let mut inbox = Inbox::default();
        let end = loop {
            match inbox.receive(&mut events) {
                Ok(Some(event)) => self.handle(event),
                other => break other.map(drop),
            }
        };
        self.tell(Input::Closed(end));
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Started { rank, pid } => self.log(rank, |log| log.note(&format!("started with pid {pid}"))),
            Event::Output { rank, source, text } => {
                self.log(rank, |log| log.output(source, &text));
                self.show(rank, source, &text);
            }
            Event::Pmi { rank, request } => self.tell(Input::Pmi { rank, request }),
            Event::Failed { rank, cause } => self.fail(rank, cause),
            Event::Succeeded { rank } => {
                self.log(rank, |log| log.note(&Cause::Exited(0).to_string()));
                self.tell(Input::Succeeded { rank });
            }
            Event::Interrupted { signal } => self.tell(Input::Signal(signal)),
        }
    }

    fn fail(&mut self, rank: usize, cause: Cause) {
        self.log(rank, |log| log.note(&cause.to_string()));
        if let Some((place, log)) = self.logs.get(&rank) {
            let (host, last_lines) = (place.host.clone(), log.last_lines());
            self.tell(Input::Failed(Failure { rank, host, cause, last_lines, log: log.path().into() }));
        }
    }

    /// A full disk costs log lines and one warning, not the job.
    fn log(&mut self, rank: usize, write: impl FnOnce(&mut RankLog) -> io::Result<()>) {
        static WARNING: Once = Once::new();
        if let Some((_, log)) = self.logs.get_mut(&rank)
            && let Err(error) = write(log)
        {
            let path = log.path().display();
            WARNING.call_once(|| drop(writeln!(io::stderr(), "warning: lines are missing from {path}: {error}")));
        }
    }

    fn show(&mut self, rank: usize, source: Source, text: &[u8]) {
        /// Keeps the lines of different nodes apart.
        static CONSOLE: Mutex<()> = Mutex::new(());
        let stream = match (&mut self.console, source) {
            (Some([stdout, _]), Source::Stdout) => stdout,
            (Some([_, stderr]), Source::Stderr) => stderr,
            _ => return,
        };
        let tag = format!("[{rank}] ");
        let mut tagged = Vec::with_capacity(2 * text.len());
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            tagged.extend_from_slice(tag.as_bytes());
            tagged.extend_from_slice(line);
        }
        if !tagged.ends_with(b"\n") {
            tagged.push(b'\n');
        }
        let _turn = CONSOLE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = process::write_fully(stream, &tagged) {
            self.console = None;
            self.tell(Input::ConsoleFailed(error));
        }
    }

    fn tell(&self, input: Input) {
        // The supervisor leaves early only when it has given up on the console.
        let _ = self.supervisor.send(input);
    }
}
