//! The library's public face: a model that answers requests on one or many ranks.
//!
//! ```no_run
//! use rankwise::runtime::{LlmInferenceRuntime, Prompt, Request, RuntimeConfig};
//! use rankwise::text::Chat;
//!
//! let runtime = LlmInferenceRuntime::load("HuggingFaceTB/SmolLM2-135M-Instruct", RuntimeConfig::default())?;
//! let request = Request::new(Prompt::Chat(Chat::from_prompt(None, "Why is the sky blue?")));
//! println!("{}", runtime.handle_request(request)?.text);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod activity;
mod answer;
mod artifacts;
mod config;
mod coordinator;
mod error;
mod leader;
mod openai;
mod plan;
mod rank;
mod request;
mod request_file;
mod stream;

use std::path::PathBuf;
use std::sync::Arc;

pub use self::answer::{Event, Response};
pub use self::artifacts::{ModelArtifacts, ModelSource};
pub use self::config::{DeviceKind, ParallelExecutionConfig, RuntimeConfig};
use self::coordinator::RuntimeCoordinator;
pub use self::error::{RequestError, RuntimeError};
use self::leader::Order;
use self::request::Intake;
pub use self::request::{Prompt, Request, SamplingOptions};
pub use self::request_file::{RequestFile, RequestLine};
pub use self::stream::ResponseStream;
use crate::backend::Limits;
use crate::model::ModelConfig;
pub use crate::scheduler::{FinishReason, RequestId};

/// A loaded model. Threads may share it, and their requests are batched together.
///
/// In a job of several processes each builds one. The process that [owns](Self::owns_global_rank) rank 0 submits
/// the requests; the others go straight to [`shutdown`](Self::shutdown), which serves until rank 0 shuts down.
pub struct LlmInferenceRuntime {
    coordinator: RuntimeCoordinator,
    model: ModelConfig,
    folder: PathBuf,
    /// Present in the process that owns rank 0.
    intake: Option<Intake>,
}

impl LlmInferenceRuntime {
    /// Loads a model from a folder or the Hugging Face hub.
    pub fn load<'a>(model: impl Into<ModelSource<'a>>, config: RuntimeConfig) -> Result<Self, RuntimeError> {
        let artifacts = config.parallel.load_once_per_node(|| ModelArtifacts::load(model))?;
        Self::new(Arc::new(artifacts), config)
    }

    /// Puts a model that is already open on this process's ranks, and returns once they are ready.
    pub fn new(artifacts: Arc<ModelArtifacts>, config: RuntimeConfig) -> Result<Self, RuntimeError> {
        let starting = RuntimeCoordinator::start(&artifacts, config)?;
        // The tokenizer loads while the ranks do.
        let tokenizer = starting.owns_global_rank(0).then(|| artifacts.load_tokenizer());
        let coordinator = starting.ready()?;
        let max_len = coordinator.limits().max_len;
        let intake = tokenizer.transpose()?.map(|tokenizer| Intake::new(artifacts.config(), tokenizer, max_len));
        Ok(Self { coordinator, model: artifacts.config().clone(), folder: artifacts.folder().into(), intake })
    }

    /// Whether this process runs that rank.
    pub fn owns_global_rank(&self, rank: usize) -> bool {
        self.coordinator.owns_global_rank(rank)
    }

    /// The model's shape and defaults.
    pub fn model_config(&self) -> &ModelConfig {
        &self.model
    }

    /// Tells this checkpoint from others, wherever its files are. See [`fingerprint`](crate::model::fingerprint).
    pub fn model_fingerprint(&self) -> Result<String, RuntimeError> {
        Ok(crate::model::fingerprint(&self.folder)?)
    }

    /// The kind of device that the ranks run on.
    pub fn device(&self) -> DeviceKind {
        self.coordinator.device()
    }

    /// The bounds that the ranks settled on.
    pub fn limits(&self) -> Limits {
        self.coordinator.limits()
    }

    /// Answers a request, blocking until it is complete.
    pub fn handle_request(&self, request: Request) -> Result<Response, RequestError> {
        self.submit(request)?.wait()
    }

    /// Starts a request, and returns its answer as a stream. Dropping the stream cancels the request.
    pub fn submit(&self, request: Request) -> Result<ResponseStream<'_>, RequestError> {
        ResponseStream::start(self, request)
    }

    /// Starts a request whose events go to `sink`, the last of them always [`Event::Done`]. The sink runs on the
    /// thread that drives the model, so it must not block.
    pub fn submit_with(
        &self,
        request: Request,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<RequestId, RequestError> {
        let (sequence, answer) = self.intake()?.accept(request, Box::new(sink))?;
        let id = sequence.id;
        self.coordinator.order(Order::Answer(Box::new((sequence, answer))));
        Ok(id)
    }

    /// Ends a request with [`RequestError::Cancelled`], unless it has ended already.
    pub fn cancel(&self, id: RequestId) {
        self.coordinator.order(Order::Cancel(id));
    }

    /// The number of tokens that the model would see for a prompt.
    pub fn count_prompt_tokens(&self, prompt: &Prompt) -> Result<usize, RequestError> {
        Ok(self.intake()?.tokenize(prompt)?.len())
    }

    /// Captures the decode graph of every batch size before later requests run, rather than each on first use.
    /// It does nothing on the CPU.
    pub fn capture_decoding_cuda_graph(&self) {
        self.coordinator.order(Order::WarmUp);
    }

    /// Whether the ranks have stopped, as they do when one fails. [`shutdown`](Self::shutdown) then says why.
    pub fn has_stopped(&self) -> bool {
        self.coordinator.has_stopped()
    }

    /// Stops the ranks, cancelling open requests, and returns the failure that stopped them earlier, if any.
    /// Without rank 0, it waits for the process that has it. Dropping the runtime does the same, silently.
    pub fn shutdown(mut self) -> Result<(), RuntimeError> {
        self.coordinator.join()
    }

    fn intake(&self) -> Result<&Intake, RequestError> {
        self.intake.as_ref().ok_or(RequestError::NotLeader)
    }
}
