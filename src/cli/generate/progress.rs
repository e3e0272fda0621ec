//! Tells the user how far a file of requests has come.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use rankwise::runtime::{RequestError, Response};

use super::output::Finished;
use crate::cli::exit::Status;

/// Without a terminal, a line is printed this often.
const LINE_PERIOD: Duration = Duration::from_secs(30);

/// Counts results, those of earlier runs included.
pub struct Progress {
    bar: ProgressBar,
    earlier: usize,
    rejected: usize,
    tokens: usize,
    last_line: Instant,
}

impl Progress {
    /// `len` is the number of requests, if it is known. Results that go to the terminal are their own progress.
    pub fn new(len: Option<usize>, finished: &Finished, results_are_shown: bool) -> anyhow::Result<Self> {
        let template = if len.is_some() { "{wide_bar} {pos}/{len} requests, {eta} left" } else { "{pos} requests" };
        let bar = if results_are_shown { ProgressBar::hidden() } else { ProgressBar::no_length() };
        len.inspect(|&len| bar.set_length(len as u64));
        let bar = bar.with_style(ProgressStyle::with_template(template)?).with_position(finished.count as u64);
        bar.reset_eta();
        Ok(Self { bar, earlier: finished.count, rejected: finished.rejected, tokens: 0, last_line: Instant::now() })
    }

    pub fn count(&mut self, outcome: &Result<Response, RequestError>) {
        match outcome {
            Ok(response) => self.tokens += response.token_ids.len(),
            Err(_) => self.rejected += 1,
        }
        self.bar.inc(1);
    }

    /// Prints a line if one is due.
    pub fn tick(&mut self) {
        if self.last_line.elapsed() < LINE_PERIOD || io::stderr().is_terminal() {
            return;
        }
        self.last_line = Instant::now();
        let done = self.bar.position();
        let left = self.bar.length().filter(|_| done > self.earlier as u64).map(|len| {
            let time =
                self.bar.elapsed().mul_f64(len.saturating_sub(done) as f64 / (done - self.earlier as u64) as f64);
            format!(" of {len}, about {} left", HumanDuration(time))
        });
        let _ = writeln!(io::stderr(), "{done} requests{}", left.unwrap_or_default());
    }

    /// Prints the totals, and returns the status of a job that has run to its end.
    pub fn summarize(self) -> Status {
        let Self { earlier, rejected, tokens, .. } = self;
        let (done, seconds) = (self.bar.position(), self.bar.elapsed().as_secs_f64());
        self.bar.finish_and_clear();
        let earlier = if earlier > 0 { format!(" ({earlier} from earlier runs)") } else { String::new() };
        let rate = tokens as f64 / seconds;
        let _ = writeln!(
            io::stderr(),
            "{done} requests{earlier}, {rejected} rejected; {tokens} tokens in {seconds:.2} s at {rate:.1} tokens/s"
        );
        if rejected == 0 { Status::SUCCESS } else { Status::REJECTED }
    }
}
