//! The library's public face: a model that answers requests on one or many ranks.
//!
//! ```
//! use rankwise::runtime::{LlmInferenceRuntime, Prompt, Request, RuntimeConfig};
//! use rankwise::text::Chat;
//!
//! let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
//! # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama-default");
//! let runtime = LlmInferenceRuntime::load(model, RuntimeConfig::default())?;
//! let prompt = Prompt::Chat(Chat::from_prompt(None, "Why is the sky blue?"));
//! let response = runtime.handle_request(Request { max_tokens: Some(32), ..Request::new(prompt) })?;
//! println!("{}", response.text);
//! # assert!((1..=32).contains(&response.token_ids.len()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[doc(hidden)]
pub mod activity;
mod answer;
mod artifacts;
mod config;
mod coordinator;
mod desk;
mod error;
mod front;
mod images;
mod intake;
mod leader;
mod openai;
mod options;
mod plan;
mod rank;
mod replica;
mod request;
mod request_file;
mod stream;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

pub use self::answer::{Event, HiddenStates, Response};
pub use self::artifacts::{ModelArtifacts, ModelSource};
pub use self::config::*;
use self::coordinator::RuntimeCoordinator;
pub use self::error::{RequestError, RuntimeError};
use self::front::Job;
use self::images::{ImageStore, WhenFull};
use self::intake::Intake;
pub(crate) use self::intake::room_to_answer;
pub(crate) use self::openai::Fields;
pub use self::options::{ContextCacheConfig, VisualPrunerConfig};
pub use self::request::{Prompt, Request, SamplingOptions};
pub use self::request_file::{RequestFile, RequestFileSummary, RequestLine};
pub use self::stream::ResponseStream;
use crate::backend::Limits;
use crate::gateway::{QueueError, Route};
use crate::model::ModelConfig;
pub use crate::scheduler::{
    ContextCacheMetrics, DraftSource, FinishReason, GenerationMetrics, Metrics, MultimodalMetrics, PrefillMetrics,
    RequestMetrics, SpecDecodeDraftingConfig, SpeculationMetrics,
};
use crate::text::Tokenizer;
use crate::{DType, Token};
pub use crate::{RequestId, SessionId};

/// A loaded model. Threads may share it, and their requests are batched together.
///
/// In a job of several processes each builds one. The process that [owns](Self::owns_global_rank) rank 0 submits
/// the requests; the others go straight to [`shutdown`](Self::shutdown), which serves until rank 0 shuts down.
pub struct LlmInferenceRuntime {
    coordinator: RuntimeCoordinator,
    artifacts: Arc<ModelArtifacts>,
    images: Arc<ImageStore>,
    adapters: Vec<String>,
    max_queued_requests: Option<NonZeroUsize>,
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
        config.drafting.iter().try_for_each(SpecDecodeDraftingConfig::check).map_err(RuntimeError::Config)?;
        let adapters: Vec<_> = config.lora.keys().cloned().collect();
        let (cache_bytes, pruner) = (config.context_cache.encoder_cache_bytes, config.visual_pruner.checked()?);
        let max_queued_requests = config.max_queued_requests;
        let when_full = if max_queued_requests.is_some() { WhenFull::Refuse } else { WhenFull::Wait };
        let images = Arc::new(ImageStore::new(artifacts.clone(), cache_bytes, pruner, when_full));
        let starting = RuntimeCoordinator::start(&artifacts, config)?;
        // The tokenizer loads while the ranks do.
        let tokenizer = starting.owns_global_rank(0).then(|| artifacts.load_tokenizer());
        let coordinator = starting.ready()?;
        let max_len = coordinator.limits().max_len;
        let intake = tokenizer
            .transpose()?
            .map(|tokenizer| Intake::new(artifacts.config(), tokenizer, adapters.clone(), images.clone(), max_len));
        Ok(Self { coordinator, artifacts, images, adapters, max_queued_requests, intake })
    }

    /// Whether this process runs that rank.
    pub fn owns_global_rank(&self, rank: usize) -> bool {
        self.coordinator.owns_global_rank(rank)
    }

    /// The model's shape and defaults.
    pub fn model_config(&self) -> &ModelConfig {
        self.artifacts.config()
    }

    /// Tells this checkpoint from others, wherever its files are: a digest of its configs, tokenizer and template, and
    /// of samples of its weights.
    #[doc(hidden)]
    pub fn model_fingerprint(&self) -> Result<String, RuntimeError> {
        Ok(crate::model::fingerprint(self.artifacts.folder())?)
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
    ///
    /// ```
    /// use rankwise::runtime::*;
    ///
    /// let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
    /// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/models/llama-default");
    /// // Two tensor ranks, as threads of this process.
    /// let config = RuntimeConfig { parallel: ParallelExecutionConfig::threads(2), ..RuntimeConfig::default() };
    /// let runtime = LlmInferenceRuntime::load(model, config)?;
    /// let request = Request { max_tokens: Some(8), ..Request::new(Prompt::Text("Once upon a time".into())) };
    /// let mut streamed = String::new();
    /// for event in runtime.submit(request)? {
    ///     match event {
    ///         Event::Token { text, .. } => streamed += &text,
    ///         Event::Done(response) => assert_eq!(response?.text, streamed),
    ///     }
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn submit(&self, request: Request) -> Result<ResponseStream<'_>, RequestError> {
        ResponseStream::start(self, request, None)
    }

    /// Starts a request whose events go to `sink`, the last of them always [`Event::Done`]. The sink runs on the
    /// thread that drives the model, so it must not block. If the request is refused, the sink gets nothing.
    pub fn submit_with(
        &self,
        request: Request,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<RequestId, RequestError> {
        self.enqueue(request, None, Box::new(sink))
    }

    /// Waits for what a [sink](Self::submit_with) sends. It is `None` once the channel has closed or the ranks have
    /// stopped: a rank that hangs can give its requests no last event.
    pub fn receive<T>(&self, channel: &Receiver<T>) -> Option<T> {
        self.coordinator.receive(channel)
    }

    fn enqueue(&self, request: Request, replica: Option<usize>, sink: answer::Sink) -> Result<RequestId, RequestError> {
        let mut job = self.intake()?.accept(request)?;
        let (sequence, reuse) = (&job.sequence, &job.sequence.reuse);
        let cacheable = if reuse.bypass { &[] } else { &sequence.tokens[..] };
        let images = job.pictures.as_ref().map(images::Pictures::keys);
        let route = Route::new(cacheable, (sequence.adapter, &reuse.salt, images), reuse.session.clone()).to(replica);
        let queued = self.coordinator.front().gateway.submit(&route, |lease| {
            job.answer.connect(sink, lease);
            job
        });
        queued.map_err(|(error, Job { answer, .. })| {
            answer.abandon();
            match error {
                QueueError::Full => RequestError::Overloaded,
                QueueError::Closed => RequestError::Stopped,
            }
        })
    }

    /// Computes a prompt on every replica and pins it in the context cache, for requests with the same `adapter`.
    /// Of a chat, that is the leading system messages. Pins yield only to newer ones, or to a request that needs their room.
    pub fn gen_and_save_system_prompt_kv_cache(
        &self,
        prompt: &Prompt,
        adapter: Option<&str>,
    ) -> Result<(), RequestError> {
        let request = Request {
            max_tokens: Some(1),
            adapter: adapter.map(Into::into),
            save_system_prompt_kv_cache: true,
            ..Request::new(prompt.clone())
        };
        let replicas = 0..self.coordinator.front().boards.len();
        let streams: Vec<_> =
            replicas.map(|replica| ResponseStream::start(self, request.clone(), Some(replica))).collect();
        streams.into_iter().try_for_each(|stream| stream?.wait().map(drop))
    }

    /// Cancels a session's requests and stops keeping its KV cache. Returns whether there was such a session.
    pub fn kill_session(&self, session: &SessionId) -> bool {
        self.coordinator.front().gateway.kill_session(session)
    }

    /// The model's tokenizer, in the process that owns rank 0. A model with random weights has none.
    pub fn tokenizer(&self) -> Option<&Arc<Tokenizer>> {
        self.intake.as_ref()?.tokenizer()
    }

    /// The names of the LoRA adapters.
    pub fn adapters(&self) -> &[String] {
        &self.adapters
    }

    /// Tells each adapter, by name, from others.
    #[doc(hidden)]
    pub fn adapter_fingerprints(&self) -> Result<BTreeMap<String, String>, RuntimeError> {
        Ok(self.coordinator.adapters().fingerprints()?)
    }

    /// How the model is divided among the ranks.
    pub fn parallel_plan(&self) -> &ParallelPlan {
        self.coordinator.plan()
    }

    pub(crate) fn max_queued_requests(&self) -> Option<NonZeroUsize> {
        self.max_queued_requests
    }

    /// Whether a second model makes drafts.
    pub fn has_draft_model(&self) -> bool {
        matches!(
            self.coordinator.front().drafting,
            Some(SpecDecodeDraftingConfig { source: DraftSource::Model(_), .. })
        )
    }

    /// How drafts are made: `none`, `ngram` or `draft-model`.
    pub fn speculative_decoding_strategy_name(&self) -> &'static str {
        match self.coordinator.front().drafting.as_ref().map(|drafting| &drafting.source) {
            None => "none",
            Some(DraftSource::Ngram) => "ngram",
            Some(DraftSource::Model(_)) => "draft-model",
        }
    }

    /// The work done so far, and the state of the queues and the cache.
    pub fn metrics(&self) -> Metrics {
        Metrics { multimodal: self.images.metrics(), ..self.coordinator.front().metrics() }
    }

    /// The longest that a replica with work to do has now gone without finishing a step.
    pub fn time_without_progress(&self) -> Duration {
        self.coordinator.front().time_without_progress()
    }

    /// Ends a request with [`RequestError::Cancelled`], unless it has ended already.
    pub fn cancel(&self, id: RequestId) {
        self.coordinator.front().gateway.cancel(id);
    }

    /// The number of tokens that the model would see for a prompt.
    pub fn count_prompt_tokens(&self, prompt: &Prompt) -> Result<usize, RequestError> {
        Ok(self.intake()?.tokenize(prompt, &[])?.len())
    }

    /// The tokens that the model would see for a request's prompt and images, before any pruning.
    pub fn prompt_token_ids(&self, request: &Request) -> Result<Vec<Token>, RequestError> {
        self.intake()?.tokenize(&request.prompt, &request.images)
    }

    /// Changes how the images of later requests are pruned.
    pub fn set_visual_pruner_config(&self, pruner: VisualPrunerConfig) -> Result<(), RuntimeError> {
        pruner.checked().map(|pruner| self.images.set_pruner(pruner))
    }

    /// The whole table of input embeddings, whatever the sharding: a row of the hidden size for each token.
    pub fn embedding_table(&self) -> Result<Vec<f32>, RuntimeError> {
        Ok(self.artifacts.weights(DType::F32).embedding_table(self.model_config())?.to_f32())
    }

    /// Captures the decode graph of every batch size before later requests run, rather than each on first use.
    /// It does nothing on the CPU.
    pub fn capture_decoding_cuda_graph(&self) {
        self.coordinator.front().ask_for_warm_up();
    }

    /// Whether the ranks have stopped, as they do when one fails. [`shutdown`](Self::shutdown) then says why.
    pub fn has_stopped(&self) -> bool {
        self.coordinator.has_stopped()
    }

    /// Stops the ranks, cancelling open requests, and returns the failure that stopped them earlier, if any.
    /// Without rank 0, it waits for the process that has it. Dropping the runtime does the same, silently.
    ///
    /// After a failure it leaves a stuck rank's thread behind, unless the ranks use the caller's CUDA resources.
    pub fn shutdown(mut self) -> Result<(), RuntimeError> {
        self.coordinator.join()
    }

    fn intake(&self) -> Result<&Intake, RequestError> {
        self.intake.as_ref().ok_or(RequestError::NotLeader)
    }
}
