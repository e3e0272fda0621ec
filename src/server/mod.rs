//! An OpenAI-compatible HTTP server over an [`LlmInferenceRuntime`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use rankwise::runtime::{LlmInferenceRuntime, RuntimeConfig};
//! use rankwise::server::{Server, ServerConfig};
//!
//! let (model, port) = ("HuggingFaceTB/SmolLM2-135M-Instruct", 8000);
//! # let (model, port) = (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama-default"), 0u16);
//! let server = Server::bind(("127.0.0.1", port), ServerConfig::new(model))?;
//! server.serve(Arc::new(LlmInferenceRuntime::load(model, RuntimeConfig::default())?));
//! # {
//! #     use std::io::{BufRead, BufReader, Write};
//! #     let (mut client, mut status) = (std::net::TcpStream::connect(server.address())?, String::new());
//! #     client.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
//! #     BufReader::new(client).read_line(&mut status)?;
//! #     assert_eq!(status.trim_end(), "HTTP/1.1 200 OK");
//! #     server.stopper().drain();
//! # }
//! server.wait();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod body;
mod choice;
mod completions;
mod config;
mod connections;
mod error;
mod guard;
mod logprobs;
mod metrics;
mod order;
mod relay;
mod routes;
mod state;
mod tokens;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub use self::config::{Access, ServerConfig, ServerError};
use self::guard::Guard;
use self::relay::Relay;
use self::state::{Shared, Stage};
use crate::runtime::LlmInferenceRuntime;

/// How often the server looks for a failed rank.
const FAILURE_CHECK: Duration = Duration::from_millis(100);
/// How long clients get to take the errors of requests that were cut short.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// The most threads that parse, tokenize and compile grammars.
const PREPARING_THREADS: usize = 32;

/// A listening server. Until it [serves](Self::serve) a model, it answers that one is loading.
pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
    threads: tokio::runtime::Runtime,
}

/// Ends a [`Server`] from any thread.
#[derive(Clone)]
pub struct Stopper(watch::Sender<Stage>);

impl Stopper {
    /// Refuses new requests, and gives open ones the drain timeout to finish.
    pub fn drain(&self) {
        self.advance(Stage::Draining);
    }

    /// Refuses new requests, and ends open ones with an error.
    pub fn abort(&self) {
        self.advance(Stage::Aborting);
    }

    fn advance(&self, to: Stage) {
        self.0.send_modify(|stage| *stage = to.max(*stage));
    }
}

impl Server {
    /// Starts to listen. It raises the process's soft limit on open files to the hard one.
    pub fn bind(address: impl ToSocketAddrs, config: ServerConfig) -> Result<Self, ServerError> {
        let addresses: Vec<_> = address.to_socket_addrs().map_err(ServerError::Address)?.collect();
        // `localhost` has two, and more clients try this one.
        let address = addresses.into_iter().min_by_key(SocketAddr::is_ipv6);
        let address = address.ok_or(ServerError::Address(std::io::ErrorKind::NotFound.into()))?;
        let guard = Guard::new(&config.access, address.ip())?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = tokio::runtime::Builder::new_multi_thread()
            .worker_threads((cores / 8).clamp(1, 4))
            .max_blocking_threads(PREPARING_THREADS)
            .thread_name("http")
            .enable_all()
            .build()
            .map_err(ServerError::Threads)?;
        let _inside = threads.enter();
        let (listener, address) = connections::listen(address).map_err(|error| ServerError::Listen(address, error))?;
        let shared = Arc::new(Shared::new(config, guard, Relay::start()));
        threads.spawn(connections::accept(listener, routes::all(&shared), shared.clone()));
        Ok(Self { address, shared, threads })
    }

    /// Where it listens, with the port that the system chose for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What ends it.
    pub fn stopper(&self) -> Stopper {
        Stopper(self.shared.stage.clone())
    }

    /// Starts to answer with `runtime`. Only the first call counts.
    pub fn serve(&self, runtime: Arc<LlmInferenceRuntime>) {
        let _ = self.shared.runtime.set(runtime);
    }

    /// Blocks until the server has been stopped or a rank has failed, and then ends it in order. It keeps no share of
    /// the runtime after that. Dropping a server ends it too, but cuts its connections.
    pub fn wait(self) {
        let Self { shared, .. } = &self;
        let working = || shared.runtime.get().filter(|runtime| !runtime.has_stopped());
        let must_abort = || async {
            let failure = async {
                while shared.runtime.get().is_none() || working().is_some() {
                    sleep(FAILURE_CHECK).await;
                }
            };
            tokio::select! { () = failure => {}, () = shared.reach(Stage::Aborting) => {} }
        };
        let drained = async {
            shared.reach(Stage::Draining).await;
            timeout(shared.config.drain_timeout, async {
                shared.finish_requests().await;
                shared.close_connections().await;
            })
            .await
        };
        self.threads.block_on(async {
            tokio::select! { _ = drained => {}, () = must_abort() => {} }
            self.stopper().abort();
            // After a failure the requests end by themselves, with the right error.
            if let Some(runtime) = working() {
                shared.open.borrow().iter().for_each(|&id| runtime.cancel(id));
            }
            let _ = timeout(LAST_WORDS, shared.close_connections()).await;
        });
    }
}
