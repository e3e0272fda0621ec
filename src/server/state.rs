//! What all of a server's requests share.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use tokio::sync::{Semaphore, watch};

use super::ServerConfig;
use super::error::ApiError;
use super::guard::Guard;
use super::metrics::Meters;
use super::relay::Relay;
use crate::runtime::{LlmInferenceRuntime, RequestError, RequestId};
use crate::text::Tokenizer;

/// How near its end a server is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Open,
    Draining,
    Aborting,
}

pub(super) struct Shared {
    pub config: ServerConfig,
    pub guard: Guard,
    pub relay: Relay,
    pub meters: Meters,
    /// When the server started, in seconds since 1970.
    pub started: i64,
    /// Set once the model has loaded.
    pub runtime: OnceLock<Arc<LlmInferenceRuntime>>,
    pub stage: watch::Sender<Stage>,
    /// The runtime's requests that a client waits for.
    pub open: watch::Sender<HashSet<RequestId>>,
    /// Whether connections are to close once they are idle. Each holds a receiver.
    pub closing: watch::Sender<bool>,
    /// A permit for each byte that the bodies being read and prepared may yet take.
    pub body_bytes: Arc<Semaphore>,
}

impl Shared {
    pub fn new(config: ServerConfig, guard: Guard, relay: Relay) -> Self {
        Self {
            config,
            guard,
            relay,
            meters: Meters::new(),
            started: jiff::Timestamp::now().as_second(),
            runtime: OnceLock::new(),
            stage: watch::Sender::new(Stage::Open),
            open: watch::Sender::default(),
            closing: watch::Sender::default(),
            body_bytes: Arc::new(Semaphore::new(super::body::MOST_BYTES_AT_ONCE)),
        }
    }

    pub fn loaded(&self) -> Result<&Arc<LlmInferenceRuntime>, ApiError> {
        let loading = || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "loading", "the model is still loading");
        self.runtime.get().ok_or_else(loading)
    }

    /// The runtime, if the server takes new work.
    pub fn ready(&self) -> Result<&Arc<LlmInferenceRuntime>, ApiError> {
        match self.loaded()? {
            runtime if runtime.has_stopped() => Err(RequestError::Stopped.into()),
            _ if *self.stage.borrow() > Stage::Open => Err(ApiError::shutting_down()),
            runtime => Ok(runtime),
        }
    }

    pub fn tokenizer(&self) -> Result<&Arc<Tokenizer>, ApiError> {
        self.loaded()?.tokenizer().ok_or_else(|| ApiError::invalid("a model with random weights has no tokenizer"))
    }

    /// The adapter that a request's `model` selects: none for the base model.
    pub fn adapter(&self, model: Option<&str>) -> Result<Option<String>, ApiError> {
        match model {
            Some(name) if self.loaded()?.adapters().iter().any(|adapter| adapter == name) => Ok(Some(name.into())),
            Some(name) if !self.config.model_names.iter().any(|base| base == name) => Err(ApiError::no_model(name)),
            _ => Ok(None),
        }
    }

    pub fn model_name(&self) -> &str {
        self.config.model_names.first().map_or("", String::as_str)
    }

    pub async fn reach(&self, wanted: Stage) {
        let _ = self.stage.subscribe().wait_for(|&stage| stage >= wanted).await;
    }

    pub async fn finish_requests(&self) {
        let _ = self.open.subscribe().wait_for(HashSet::is_empty).await;
    }

    pub async fn close_connections(&self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}
