//! Writes a request file's results, to a file as they come or to standard output in input order.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use anyhow::Context;
use rankwise::runtime::{RequestError, Response};
use serde_json::Value;

use super::result::{self, Asked};

const CANNOT_WRITE: &str = "cannot write the results";

/// Which line a result belongs to.
#[derive(Clone)]
pub struct Origin {
    /// How many lines this run submitted before it.
    pub turn: usize,
    pub index: usize,
    pub line: usize,
    pub custom_id: Option<Value>,
    pub asked: Asked,
}

pub struct Results<'a> {
    /// `None` for standard output.
    file: Option<&'a File>,
    writer: BufWriter<Box<dyn Write + 'a>>,
    /// By turn.
    held: BTreeMap<usize, String>,
    pub done: usize,
    flushed: Instant,
}

impl<'a> Results<'a> {
    pub fn new(file: Option<&'a File>) -> Self {
        let writer: Box<dyn Write> = match file {
            Some(file) => Box::new(file),
            None => Box::new(io::stdout()),
        };
        Self { file, writer: BufWriter::new(writer), held: BTreeMap::new(), done: 0, flushed: Instant::now() }
    }

    /// How many wait for an earlier one.
    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn add(&mut self, origin: Origin, outcome: Result<Response, RequestError>) -> anyhow::Result<()> {
        let outcome = outcome.map_err(|error| format!("line {}: {error}", origin.line));
        self.held.insert(origin.turn, result::line(origin.index, origin.custom_id, origin.asked, outcome.as_ref())?);
        self.done += 1;
        loop {
            let written = self.done - self.held.len();
            let Some(next) = self.held.first_entry().filter(|first| self.file.is_some() || *first.key() == written)
            else {
                return Ok(());
            };
            self.writer.write_all(next.remove().as_bytes()).context(CANNOT_WRITE)?;
        }
    }

    pub fn flush(&mut self) -> anyhow::Result<()> {
        self.flushed = Instant::now();
        self.writer.flush().context(CANNOT_WRITE)
    }

    /// Flushes, if the last time was that long ago.
    pub fn flush_after(&mut self, time: Duration) -> anyhow::Result<()> {
        if self.flushed.elapsed() > time { self.flush() } else { Ok(()) }
    }

    /// Writes everything, also what waits for a result that will not come.
    pub fn finish(mut self) -> anyhow::Result<()> {
        self.held.values().try_for_each(|line| self.writer.write_all(line.as_bytes())).context(CANNOT_WRITE)?;
        self.flush()?;
        // A network file system may report a full disk only now.
        let file = self.file.filter(|file| file.metadata().is_ok_and(|it| it.is_file()));
        file.map_or(Ok(()), File::sync_data).context(CANNOT_WRITE)
    }
}
