//! Where `tracing` lines and panics go: to the console, and in a rank to its log.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};

use rankwise::comm::Starter;
use rankwise_launcher::{Cause, OwnLog, Reporter};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Stands in for `--log-level`.
pub const LEVEL_VARIABLE: &str = "RANKWISE_LOG_LEVEL";

/// The target of the few lines that say how a job has started, which the console shows unless a level is given.
const STARTUP: &str = "rankwise::startup";

/// Sets up logging for the process.
pub fn init(level: Option<LevelFilter>) {
    let launcher = Reporter::get();
    // Among launched ranks, only the first speaks on the console.
    let speaks = launcher.is_none() || std::env::var_os("RANK").is_some_and(|rank| rank == "0");
    let console =
        speaks.then(|| {
            tracing_subscriber::fmt::layer().without_time().with_target(false).with_writer(io::stderr).with_filter(
                level.map_or_else(|| ours(LevelFilter::WARN).with_target(STARTUP, LevelFilter::INFO), ours),
            )
        });
    let is_rank = launcher.is_some() || Starter::detect().is_ok_and(|starter| starter.is_some());
    let log = is_rank.then(|| {
        let layer = tracing_subscriber::fmt::layer().without_time().with_writer(|| LogWriter);
        layer.with_filter(ours(level.unwrap_or(LevelFilter::INFO)))
    });
    tracing_subscriber::registry().with(console).with(log).init();
    if is_rank {
        record_panics();
    }
}

/// Libraries get no further than warnings: their debugging lines may hold headers and keys.
fn ours(level: LevelFilter) -> Targets {
    Targets::new().with_target("rankwise", level).with_default(level.min(LevelFilter::WARN))
}

/// Under our launcher a panic on any thread ends the job, as the other ranks could otherwise wait for that thread for
/// ever.
fn record_panics() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            log(&backtrace.to_string());
        }
        let place = panic.location().map(|place| format!(" ({place})")).unwrap_or_default();
        let cause = Cause::Panicked(format!("{}{place}", panic.payload_as_str().unwrap_or("no message")));
        match Reporter::get() {
            Some(launcher) => launcher.end_job(cause),
            None => {
                OwnLog::end(&cause);
                print(panic);
            }
        }
    }));
}

fn log(text: &str) {
    Reporter::get().map_or_else(|| OwnLog::log(text), |launcher| launcher.log(text));
}

/// Gets each formatted event in one write.
struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        log(&String::from_utf8_lossy(event));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
