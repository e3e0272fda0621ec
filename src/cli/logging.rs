//! Where `tracing` lines and panics go: to the console, and in a launched rank to its log.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};

use rankwise_launcher::{Cause, Reporter};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Stands in for `--log-level`.
pub const LEVEL_VARIABLE: &str = "RANKWISE_LOG_LEVEL";

/// Sets up logging for the process.
pub fn init(level: Option<LevelFilter>) {
    let launcher = Reporter::get();
    // Among launched ranks, only the first speaks on the console.
    let speaks = launcher.is_none() || std::env::var_os("RANK").is_some_and(|rank| rank == "0");
    let console = speaks.then(|| {
        tracing_subscriber::fmt::layer()
            .without_time()
            .with_target(false)
            .with_writer(io::stderr)
            .with_filter(ours(level.unwrap_or(LevelFilter::WARN)))
    });
    let log = launcher.map(|launcher| {
        let layer = tracing_subscriber::fmt::layer().without_time().with_writer(move || LogWriter(launcher));
        layer.with_filter(ours(level.unwrap_or(LevelFilter::INFO)))
    });
    tracing_subscriber::registry().with(console).with(log).init();
    if let Some(launcher) = launcher {
        end_job_on_panic(launcher);
    }
}

/// Libraries get no further than warnings: their debugging lines may hold headers and keys.
fn ours(level: LevelFilter) -> Targets {
    Targets::new().with_target("rankwise", level).with_default(level.min(LevelFilter::WARN))
}

/// A panic on any thread ends the job, as the other ranks could otherwise wait for that thread for ever.
fn end_job_on_panic(launcher: &'static Reporter) {
    std::panic::set_hook(Box::new(move |panic| {
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            launcher.log(&backtrace.to_string());
        }
        let place = panic.location().map(|place| format!(" ({place})")).unwrap_or_default();
        launcher.end_job(Cause::Panicked(format!("{}{place}", panic.payload_as_str().unwrap_or("no message"))));
    }));
}

/// Gets each formatted event in one write.
struct LogWriter(&'static Reporter);

impl Write for LogWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.0.log(&String::from_utf8_lossy(event));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
