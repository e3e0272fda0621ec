//! Runs a file of requests in bounded memory.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressStyle};
use rankwise::runtime::{Event, LlmInferenceRuntime, Request, RequestError, RequestFile, RequestLine, Response};
use serde_json::Value;

use crate::cli::exit::Status;

/// Requests are read ahead until there are this many for each that can run.
const READ_AHEAD: usize = 4;
/// The most results that wait for an earlier one before reading pauses.
const MOST_HELD: usize = 16384;

/// What the reader and the runtime tell the main thread.
enum Message {
    Read(Option<io::Result<Box<RequestLine>>>),
    Done(Origin, Result<Response, RequestError>),
}

/// Which line a result belongs to.
#[derive(Clone)]
struct Origin {
    index: usize,
    line: usize,
    custom_id: Option<Value>,
}

/// A request file that is open, and where its results go.
pub struct FileJob {
    input: PathBuf,
    reader: Box<dyn Read + Send>,
    /// The number of requests, if the input can be read twice.
    len: Option<u64>,
    output: Option<File>,
}

impl FileJob {
    pub fn open(input: PathBuf, output: Option<PathBuf>) -> anyhow::Result<Self> {
        let output = output.filter(|path| path.as_os_str() != "-").map(|path| open_output(&path)).transpose()?;
        if input.as_os_str() == "-" {
            return Ok(Self { input: "standard input".into(), reader: Box::new(io::stdin()), len: None, output });
        }
        let open = || File::open(&input).with_context(|| format!("cannot read {}", input.display()));
        let reader = Box::new(open()?);
        let shows_progress = input.is_file() && io::stderr().is_terminal();
        let lines =
            shows_progress.then(open).transpose()?.map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
        let len = lines.map(|lines| lines.filter(|line| !line.trim_ascii().is_empty()).count() as u64);
        Ok(Self { input, reader, len, output })
    }

    pub fn run(self, runtime: &LlmInferenceRuntime, defaults: Request) -> anyhow::Result<Status> {
        let mut results = Results::new(self.output, self.len)?;
        let (sender, messages) = mpsc::channel();
        let permits = read_on_demand(RequestFile::new(BufReader::new(self.reader), defaults), sender.clone());
        // Lines are granted to the reader, then read, then done.
        let (mut granted, mut read, mut end) = (0, 0, None);
        while end.is_none() || results.done < read {
            while granted < results.done + READ_AHEAD * runtime.limits().max_seqs && results.held.len() < MOST_HELD {
                let _ = permits.send(());
                granted += 1;
            }
            let message = match messages.try_recv() {
                Ok(message) => message,
                Err(_) => results.flush().and_then(|()| await_message(&messages, runtime))?,
            };
            match message {
                Message::Read(Some(Ok(line))) => {
                    read += 1;
                    submit(runtime, *line, &sender);
                }
                Message::Read(last) => end = Some(last.transpose()),
                Message::Done(_, Err(RequestError::Stopped)) => bail!(RequestError::Stopped),
                Message::Done(origin, outcome) => results.add(origin, outcome)?,
            }
        }
        results.flush()?;
        end.transpose().with_context(|| format!("cannot read {}", self.input.display()))?;
        Ok(results.summarize())
    }
}

/// The next message, unless a rank fails while the input pauses.
fn await_message(messages: &Receiver<Message>, runtime: &LlmInferenceRuntime) -> anyhow::Result<Message> {
    while !runtime.has_stopped() {
        if let Ok(message) = messages.recv_timeout(Duration::from_millis(250)) {
            return Ok(message);
        }
    }
    bail!(RequestError::Stopped)
}

/// Opens the results' file, unless it has contents or another job is about to write to it.
fn open_output(path: &Path) -> anyhow::Result<File> {
    let file = File::options()
        .append(true)
        .create(true)
        .open(path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    if file.metadata()?.is_file()
        && (matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || file.metadata()?.len() > 0)
    {
        bail!("{} exists already; remove it, or name another --output", path.display());
    }
    Ok(file)
}

/// Reads a line for each permit, on a thread of its own, so that an input that pauses holds back no result.
fn read_on_demand(mut file: RequestFile<impl BufRead + Send + 'static>, lines: Sender<Message>) -> Sender<()> {
    let (permits, granted) = mpsc::channel();
    std::thread::spawn(move || {
        for () in granted {
            let line = file.next().map(|line| line.map(Box::new));
            let more = matches!(line, Some(Ok(_)));
            if lines.send(Message::Read(line)).is_err() || !more {
                break;
            }
        }
    });
    permits
}

fn submit(
    runtime: &LlmInferenceRuntime,
    RequestLine { index, line, custom_id, request }: RequestLine,
    results: &Sender<Message>,
) {
    let (origin, results) = (Origin { index, line, custom_id }, results.clone());
    let sink = move |event| {
        if let Event::Done(outcome) = event {
            let _ = results.send(Message::Done(origin.clone(), outcome));
        }
    };
    if let Err(error) = request.and_then(|request| runtime.submit_with(request, sink.clone())) {
        sink(Event::Done(Err(error)));
    }
}

/// Writes results, to a file as they come or to standard output in input order, and counts them.
struct Results {
    writer: BufWriter<Box<dyn Write>>,
    in_order: bool,
    held: BTreeMap<usize, String>,
    done: usize,
    rejected: usize,
    tokens: usize,
    started: Instant,
    progress: ProgressBar,
}

impl Results {
    fn new(output: Option<File>, len: Option<u64>) -> anyhow::Result<Self> {
        let in_order = output.is_none();
        let writer: Box<dyn Write> = match output {
            Some(file) => Box::new(file),
            None => Box::new(io::stdout()),
        };
        let progress = match len {
            // Results on the terminal are their own progress.
            _ if in_order && io::stdout().is_terminal() => ProgressBar::hidden(),
            Some(len) => ProgressBar::new(len)
                .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} requests, {eta} left")?),
            None => ProgressBar::no_length().with_style(ProgressStyle::with_template("{pos} requests")?),
        };
        let (writer, started) = (BufWriter::new(writer), Instant::now());
        Ok(Self { writer, in_order, held: BTreeMap::new(), done: 0, rejected: 0, tokens: 0, started, progress })
    }

    fn add(
        &mut self,
        Origin { index, line, custom_id }: Origin,
        outcome: Result<Response, RequestError>,
    ) -> anyhow::Result<()> {
        match &outcome {
            Ok(response) => self.tokens += response.token_ids.len(),
            Err(_) => self.rejected += 1,
        }
        self.done += 1;
        self.progress.inc(1);
        self.held.insert(
            index,
            super::result::line(index, custom_id, outcome.map_err(|error| format!("line {line}: {error}"))),
        );
        loop {
            let written = self.done - self.held.len();
            let Some(next) = self.held.first_entry().filter(|first| !self.in_order || *first.key() == written) else {
                return Ok(());
            };
            self.writer.write_all(next.remove().as_bytes()).context("cannot write the results")?;
        }
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        self.writer.flush().context("cannot write the results")
    }

    fn summarize(self) -> Status {
        self.progress.finish_and_clear();
        let Self { done, rejected, tokens, .. } = self;
        let seconds = self.started.elapsed().as_secs_f64();
        let rate = tokens as f64 / seconds;
        let _ = writeln!(
            io::stderr(),
            "{done} requests, {rejected} rejected; {tokens} tokens in {seconds:.2} s at {rate:.1} tokens/s"
        );
        if rejected == 0 { Status::SUCCESS } else { Status::REJECTED }
    }
}
