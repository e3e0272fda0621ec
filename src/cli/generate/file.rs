//! Runs a file of requests in bounded memory.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufReader, BufWriter, IsTerminal, Write};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rankwise::runtime::{Event, LlmInferenceRuntime, Request, RequestError, RequestFile, RequestLine, Response};
use serde_json::Value;

use super::input::{FileShard, Input};
use super::output::{Finished, Output};
use super::progress::Progress;
use super::result::{self, Asked};
use super::{interrupt, options};
use crate::cli::exit::Status;

/// Requests are read ahead until there are this many for each that can run.
const READ_AHEAD: usize = 4;
/// The most results that wait for an earlier one before reading pauses.
const MOST_HELD: usize = 16384;
/// How often a job that is waiting looks for an interrupt or a failed rank.
const IDLE_CHECK: Duration = Duration::from_millis(100);

/// What the reader and the runtime tell the main thread.
enum Message {
    Read(Option<io::Result<Box<RequestLine>>>),
    Done(Box<Origin>, Result<Box<Response>, RequestError>),
}

/// Which line a result belongs to.
#[derive(Clone)]
struct Origin {
    /// How many lines this run submitted before it.
    turn: usize,
    index: usize,
    line: usize,
    custom_id: Option<Value>,
    asked: Asked,
}

/// A request file that is open, and where its results go.
pub struct FileJob {
    pub input: Input,
    pub defaults: Request,
    pub shard: FileShard,
    /// `None` for standard output.
    pub output: Option<Output>,
}

impl FileJob {
    /// `model` is the name by which requests may call the model.
    pub fn run(self, runtime: &LlmInferenceRuntime, model: &str) -> anyhow::Result<Status> {
        interrupt::catch();
        let Self { input, defaults, shard, output } = self;
        let in_order = output.is_none();
        let (writer, finished): (Box<dyn Write>, _) = match output {
            Some(output) => {
                let (file, finished) = output.begin(runtime.model_fingerprint()?, runtime.adapter_fingerprints()?)?;
                (Box::new(file), finished)
            }
            None => (Box::new(io::stdout()), Finished::default()),
        };
        let len = input.survey.map(|survey| shard.share_of(survey.summary.requests));
        let mut progress = Progress::new(len, &finished, in_order && io::stdout().is_terminal())?;
        let mut results = Results {
            writer: BufWriter::new(writer),
            in_order,
            held: BTreeMap::new(),
            done: 0,
            flushed: Instant::now(),
        };

        let is_missing = move |index| shard.holds(index) && finished.indices.get(index) != Some(&true);
        let lines = RequestFile::new(BufReader::new(input.reader), defaults)
            .only(is_missing)
            .with_adapters(model, runtime.adapters())
            .with_local_images(options::read_image);
        let (sender, messages) = mpsc::channel();
        let permits = read_on_demand(lines, sender.clone());
        let [_, _, replicas] = runtime.parallel_plan().sizes();
        let read_ahead = READ_AHEAD * runtime.limits().max_seqs * replicas;
        // Lines are granted to the reader, then read, then submitted, then done. Submitting may take long, as for an
        // image, so results are written first.
        let mut unsubmitted = VecDeque::new();
        let (mut granted, mut read, mut end) = (0, 0, None);
        while end.is_none() || results.done < read {
            while granted < results.done + read_ahead && results.held.len() < MOST_HELD && !interrupt::has_come() {
                let _ = permits.send(());
                granted += 1;
            }
            progress.tick();
            let message = match messages.try_recv() {
                Ok(message) => Some(message),
                Err(_) if interrupt::has_come() => break,
                Err(_) if let Some((turn, line)) = unsubmitted.pop_front() => {
                    if results.flushed.elapsed() > IDLE_CHECK {
                        results.flush()?;
                    }
                    submit(runtime, turn, line, &sender);
                    None
                }
                Err(_) => results.flush().map(|()| messages.recv_timeout(IDLE_CHECK).ok())?,
            };
            match message {
                Some(Message::Read(Some(Ok(line)))) => {
                    unsubmitted.push_back((read, *line));
                    read += 1;
                }
                Some(Message::Read(last)) => end = Some(last.transpose()),
                Some(Message::Done(_, Err(RequestError::Stopped))) => bail!(RequestError::Stopped),
                Some(Message::Done(origin, outcome)) => {
                    let outcome = outcome.map(|response| *response);
                    progress.count(&outcome);
                    results.add(*origin, outcome)?;
                }
                None if runtime.has_stopped() => bail!(RequestError::Stopped),
                None => {}
            }
        }
        results.flush()?;
        let is_complete = end.is_some() && results.done == read;
        end.transpose().with_context(|| format!("cannot read {}", input.name.display()))?;
        let status = progress.summarize();
        if is_complete {
            return Ok(status);
        }
        let cure = if in_order || len.is_none() { "" } else { "; the same command with --resume runs the rest" };
        let _ = writeln!(io::stderr(), "interrupted{cure}");
        Ok(Status::INTERRUPTED)
    }
}

/// Reads a line for each permit, on a thread of its own, so that an input that pauses holds back no result.
fn read_on_demand(
    mut file: impl Iterator<Item = io::Result<RequestLine>> + Send + 'static,
    lines: Sender<Message>,
) -> Sender<()> {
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

fn submit(runtime: &LlmInferenceRuntime, turn: usize, line: RequestLine, results: &Sender<Message>) {
    let RequestLine { index, line, custom_id, request } = line;
    let asked = request.as_ref().map(|request| Asked::of(runtime, request)).unwrap_or_default();
    let (origin, results) = (Origin { turn, index, line, custom_id, asked }, results.clone());
    let sink = move |event| {
        if let Event::Done(outcome) = event {
            let _ = results.send(Message::Done(origin.clone().into(), outcome.map(Box::new)));
        }
    };
    if let Err(error) = request.and_then(|request| runtime.submit_with(request, sink.clone())) {
        sink(Event::Done(Err(error)));
    }
}

/// Writes results, to a file as they come or to standard output in input order.
struct Results {
    writer: BufWriter<Box<dyn Write>>,
    in_order: bool,
    /// By turn.
    held: BTreeMap<usize, String>,
    done: usize,
    flushed: Instant,
}

impl Results {
    fn add(&mut self, origin: Origin, outcome: Result<Response, RequestError>) -> anyhow::Result<()> {
        let outcome = outcome.map_err(|error| format!("line {}: {error}", origin.line));
        self.held.insert(origin.turn, result::line(origin.index, origin.custom_id, origin.asked, outcome.as_ref())?);
        self.done += 1;
        loop {
            let written = self.done - self.held.len();
            let Some(next) = self.held.first_entry().filter(|first| !self.in_order || *first.key() == written) else {
                return Ok(());
            };
            self.writer.write_all(next.remove().as_bytes()).context("cannot write the results")?;
        }
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        self.flushed = Instant::now();
        self.writer.flush().context("cannot write the results")
    }
}
