//! Why a runtime, or one request, fails.

use rankwise_kernels::cuda::CudaError;

use crate::backend::BackendError;
use crate::comm::CommError;
use crate::model::ModelError;
use crate::model::hub::HubError;
use crate::sampling::SamplingError;
use crate::text::TextError;

/// Why a runtime could not start, or stopped.
#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    /// The model could not be found or fetched.
    #[error(transparent)]
    Hub(#[from] HubError),
    /// The model's files are damaged or unsupported.
    #[error(transparent)]
    Model(ModelError),
    /// The tokenizer could not be loaded.
    #[error(transparent)]
    Text(#[from] TextError),
    /// The device failed.
    #[error(transparent)]
    Backend(BackendError),
    /// The group of ranks failed.
    #[error(transparent)]
    Comm(#[from] CommError),
    /// The options are out of range, or do not suit the model or the machine.
    #[error("{0}")]
    Config(String),
    /// The weights or the KV cache do not fit.
    #[error("{0}")]
    OutOfMemory(String),
    /// A rank's thread could not start, or panicked.
    #[error("the thread of rank {0} could not start or has panicked")]
    Thread(usize),
}

impl RuntimeError {
    /// Whether this only echoes the failure of another rank.
    pub fn is_peer_failure(&self) -> bool {
        matches!(self, Self::Comm(error) if error.is_peer_failure())
    }
}

impl From<BackendError> for RuntimeError {
    fn from(error: BackendError) -> Self {
        match error {
            BackendError::Comm(error) => Self::Comm(error),
            other => Self::Backend(other),
        }
    }
}

impl From<ModelError> for RuntimeError {
    fn from(error: ModelError) -> Self {
        match error {
            ModelError::Backend(error) => error.into(),
            other => Self::Model(other),
        }
    }
}

impl From<CudaError> for RuntimeError {
    fn from(error: CudaError) -> Self {
        Self::Backend(error.into())
    }
}

/// Why one request has no answer. Only [`Stopped`](Self::Stopped) concerns other requests too.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RequestError {
    /// The request is malformed, or asks for something unsupported.
    #[error("{0}")]
    Invalid(String),
    /// The prompt could not be turned into tokens.
    #[error(transparent)]
    Text(#[from] TextError),
    /// A sampling option is out of range.
    #[error(transparent)]
    Sampling(#[from] SamplingError),
    /// The prompt leaves no room for an answer.
    #[error(
        "the prompt has {tokens} tokens, but prompt and answer together may have at most {limit}; shorten the prompt"
    )]
    PromptTooLong {
        /// The prompt's length.
        tokens: usize,
        /// The longest sequence.
        limit: usize,
    },
    /// The runtime has loaded no adapter of this name.
    #[error("no LoRA adapter is named {0:?}")]
    UnknownAdapter(String),
    /// The queue is full.
    #[error("too many requests are waiting; try again later")]
    Overloaded,
    /// Sampling found no token to pick.
    #[error(
        "no token can be picked: the options forbid all of them, the schema or pattern is too complex to follow, or \
         the logits are NaN (f16 overflows on some models)"
    )]
    NoToken,
    /// The request was cancelled, or the runtime was shut down.
    #[error("the request was cancelled")]
    Cancelled,
    /// A rank has failed. [`shutdown`](super::LlmInferenceRuntime::shutdown) returns the cause.
    #[error("the runtime has stopped because a rank failed")]
    Stopped,
    /// This process does not own rank 0.
    #[error("only the process that owns rank 0 takes requests")]
    NotLeader,
}

pub(super) fn invalid(problem: impl Into<String>) -> RequestError {
    RequestError::Invalid(problem.into())
}
