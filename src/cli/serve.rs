//! `rankwise serve`: the OpenAI-compatible server.

use std::io::Write;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Args;
use rankwise::runtime::LlmInferenceRuntime;
use rankwise::server::{Access, Server, ServerConfig, ServerError, Stopper};
use rankwise_launcher::{Cause, Reporter};
use tokio::signal::unix::{SignalKind, signal};

use super::exit::{Status, Usage};
use super::job::seconds;
use super::model::{Amendments, ModelOptions};

/// Signals this close together are one, which has come both directly and through a launcher.
const SAME_SIGNAL: Duration = Duration::from_secs(1);
/// How long after the drain timeout the ranks are sure to have ended.
const WINDING_UP: Duration = Duration::from_secs(5);

/// Serve a model over HTTP, with OpenAI's API
#[derive(Args)]
#[command(mut_arg("hosts", |arg| arg.alias(None)))]
pub struct Serve {
    /// The address to listen on; any but a loopback one needs --api-key or --allow-unauthenticated
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,

    /// The key that clients must send; other users of this machine can read a command line, but not the variable
    #[arg(long, value_name = "KEY", env = "RANKWISE_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<String>,

    /// Without a key, serve everyone who can reach the address
    #[arg(long)]
    allow_unauthenticated: bool,

    /// The names that requests may call the model [default: what --model says]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,

    /// The most requests that may wait for each replica; more get a 429
    #[arg(long, value_name = "N", default_value = "2048")]
    max_queued_requests: NonZeroUsize,

    /// How long a client may idle, take to send a request, or leave an answer unread [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    client_timeout: Option<Duration>,

    /// How long one step of the model may take before /health fails [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    stall_timeout: Option<Duration>,

    /// How long open requests get to finish after SIGTERM or Ctrl-C [default: 25]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    drain_timeout: Option<Duration>,

    #[command(flatten)]
    model: ModelOptions,
}

impl Serve {
    pub fn run(mut self) -> anyhow::Result<Status> {
        let config = self.config();
        let patience = config.drain_timeout.saturating_add(WINDING_UP);
        self.model.let_leader_drain(patience);
        let is_loading = Arc::new(AtomicBool::new(true));
        let listen = |amendments: &mut Amendments| {
            amendments.max_queued_requests = Some(self.max_queued_requests);
            let host = self.host.trim_matches(['[', ']']);
            let server = Server::bind((host, self.port), config).map_err(|error| match error {
                ServerError::Exposed(_) | ServerError::BadKey => Usage(error.to_string()).into(),
                error => anyhow::Error::from(error),
            })?;
            stop_on_signals(server.stopper(), is_loading.clone())?;
            say(format_args!("listening on http://{}; loading the model", server.address()));
            Ok(server)
        };
        let follow = || _ = outlast_signals(patience).inspect_err(|error| tracing::warn!("{error:#}"));
        self.model.run_amended(listen, follow, |runtime: &Arc<LlmInferenceRuntime>, server| {
            runtime.capture_decoding_cuda_graph();
            is_loading.store(false, Ordering::Relaxed);
            server.serve(runtime.clone());
            say(format_args!("ready at http://{}/v1", server.address()));
            server.wait();
            Ok(Status::SUCCESS)
        })
    }

    fn config(&self) -> ServerConfig {
        let defaults = ServerConfig::new(self.model.name());
        let names = &self.served_model_name;
        ServerConfig {
            model_names: if names.is_empty() { defaults.model_names } else { names.clone() },
            access: match &self.api_key {
                Some(key) => Access::Key(key.clone()),
                None if self.allow_unauthenticated => Access::Anyone,
                None => Access::Local,
            },
            client_timeout: self.client_timeout.unwrap_or(defaults.client_timeout),
            stall_timeout: self.stall_timeout.unwrap_or(defaults.stall_timeout),
            drain_timeout: self.drain_timeout.unwrap_or(defaults.drain_timeout),
        }
    }
}

fn say(message: std::fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}

/// For rank 0: the first signal drains, and another cuts that short.
fn stop_on_signals(stopper: Stopper, is_loading: Arc<AtomicBool>) -> anyhow::Result<()> {
    let mut first = None;
    on_signals(move || match first {
        _ if is_loading.load(Ordering::Relaxed) => {
            Reporter::get().inspect(|launcher| launcher.end_job(Cause::Finished(0)));
            exit_at_once(Status::SUCCESS)
        }
        None => {
            first = Some(Instant::now());
            stopper.drain();
            say(format_args!("finishing the open requests; another signal ends them"));
        }
        Some(first) if first.elapsed() < SAME_SIGNAL => {}
        Some(_) => stopper.abort(),
    })
}

/// For the other ranks, which rank 0 needs while it drains. One that is signalled alone fails after `patience`.
fn outlast_signals(patience: Duration) -> anyhow::Result<()> {
    on_signals(move || {
        std::thread::sleep(patience);
        exit_at_once(Status::FAILURE)
    })
}

/// Calls `react` on a thread of its own for each SIGTERM and SIGINT.
fn on_signals(mut react: impl FnMut() + Send + 'static) -> anyhow::Result<()> {
    let start = || {
        let signals = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let catch = |kind| signals.block_on(async { signal(kind) });
        let (mut terminate, mut interrupt) = (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            loop {
                signals.block_on(async {
                    tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
                });
                react();
            }
        })
    };
    start().map(drop).context("cannot catch signals")
}

/// Skips the exit handlers, since other threads are inside the libraries that they would tear down.
fn exit_at_once(status: Status) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status.0.into()) }
}
