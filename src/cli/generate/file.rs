//! Runs a file of requests in bounded memory.

use std::collections::VecDeque;
use std::io::{self, BufReader, IsTerminal, Write};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, bail};
use rankwise::runtime::{Event, LlmInferenceRuntime, Request, RequestError, RequestFile, RequestLine, Response};

use super::input::{FileShard, Input};
use super::output::Output;
use super::progress::Progress;
use super::result::Asked;
use super::results::{Origin, Results};
use super::{interrupt, options};
use crate::cli::exit::Status;

/// Requests are read ahead until there are this many for each that can run. A request stays with the replica that it
/// was routed to, so more would leave some replicas idle at the end.
const READ_AHEAD: usize = 2;
/// The most lines, each with its image files, that are read and not yet submitted.
const MOST_UNSUBMITTED: usize = 64;
/// The most results that wait for an earlier one before reading pauses.
const MOST_HELD: usize = 16384;
/// How often a job that is waiting looks for an interrupt or a failed rank.
const IDLE_CHECK: Duration = Duration::from_millis(100);

/// What the reader and the runtime tell the main thread.
enum Message {
    Read(Option<io::Result<Box<RequestLine>>>),
    Done(Box<Origin>, Result<Box<Response>, RequestError>),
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
        let (file, finished) = output.map(|output| output.begin(runtime)).transpose()?.unzip();
        let (in_order, finished) = (file.is_none(), finished.unwrap_or_default());
        let len = input.survey.map(|survey| shard.share_of(survey.summary.requests));
        let mut progress = Progress::new(len, &finished, in_order && io::stdout().is_terminal())?;
        let mut results = Results::new(file.as_ref());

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
        let wait = |results: &mut Results| results.flush().map(|()| messages.recv_timeout(IDLE_CHECK).ok());
        let (mut granted, mut read, mut end) = (0, 0, None);
        while end.is_none() || results.done < read {
            let allowed = (results.done + read_ahead).min(read - unsubmitted.len() + MOST_UNSUBMITTED);
            while granted < allowed && results.held() < MOST_HELD && !interrupt::has_come() {
                let _ = permits.send(());
                granted += 1;
            }
            progress.tick();
            let message = match messages.try_recv() {
                Ok(message) => Some(message),
                Err(_) if interrupt::has_come() => break,
                Err(_) if let Some((turn, line)) = unsubmitted.pop_front() => {
                    results.flush_after(IDLE_CHECK)?;
                    match submit(runtime, turn, line, &sender) {
                        Some(line) => {
                            unsubmitted.push_front((turn, line));
                            wait(&mut results)?
                        }
                        None => None,
                    }
                }
                Err(_) => wait(&mut results)?,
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
        let is_complete = end.is_some() && results.done == read;
        results.finish()?;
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

/// Gives the line back if the image encoder has no room for it yet.
fn submit(
    runtime: &LlmInferenceRuntime,
    turn: usize,
    line: RequestLine,
    results: &Sender<Message>,
) -> Option<RequestLine> {
    let RequestLine { index, line, custom_id, request } = line;
    let spare = request.as_ref().ok().filter(|request| !request.images.is_empty());
    let spare =
        spare.map(|request| RequestLine { index, line, custom_id: custom_id.clone(), request: Ok(request.clone()) });
    let asked = request.as_ref().map(|request| Asked::of(runtime, request)).unwrap_or_default();
    let (origin, results) = (Origin { turn, index, line, custom_id, asked }, results.clone());
    let sink = move |event| {
        if let Event::Done(outcome) = event {
            let _ = results.send(Message::Done(origin.clone().into(), outcome.map(Box::new)));
        }
    };
    match request.and_then(|request| runtime.submit_with(request, sink.clone())) {
        Ok(_) => {}
        Err(RequestError::Overloaded) if spare.is_some() => return spare,
        Err(error) => sink(Event::Done(Err(error))),
    }
    None
}
