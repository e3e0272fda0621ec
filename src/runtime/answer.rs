//! One request's answer as it grows, and what its caller receives.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{FinishReason, Request, RequestError, SpeculationMetrics};
use crate::Token;
use crate::gateway::Lease;
use crate::sampling::Logprobs;
use crate::scheduler::Prefilled;
use crate::text::Detokenizer;

/// What happens to a request.
#[derive(Clone, Debug)]
pub enum Event {
    /// The answer has another token.
    Token {
        /// The token.
        token: Token,
        /// The text that is now final. The pieces are often empty, and join to the response's text.
        text: String,
        /// Its log-probabilities, if they were asked for.
        logprobs: Option<Logprobs>,
        /// With the first token, the response's `prompt_logprobs`.
        prompt_logprobs: Vec<Logprobs>,
    },
    /// The request has ended. Every request gets this exactly once.
    Done(Result<Response, RequestError>),
}

/// A complete answer.
#[derive(Clone, Debug)]
pub struct Response {
    /// The text, without a closing stop token or stop string.
    pub text: String,
    /// The tokens, with those that ended the answer.
    pub token_ids: Vec<Token>,
    /// One entry for each token, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The prompt's tokens that the context cache had.
    pub cached_tokens: usize,
    /// One entry for each of the prompt's tokens but the first, if they were asked for.
    pub prompt_logprobs: Vec<Logprobs>,
    /// The prompt's hidden states, if any were asked for.
    pub hidden_states: Option<HiddenStates>,
    /// The drafts made for this answer.
    pub speculation: SpeculationMetrics,
    /// Why the answer ended.
    pub finish_reason: FinishReason,
    /// From submission to the first token.
    pub time_to_first_token: Duration,
    /// From submission to the last token.
    pub time_to_last_token: Duration,
}

/// What a prompt looked like inside the model.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct HiddenStates {
    /// The number of tokens that the model saw.
    pub prefill_length: usize,
    /// Those tokens.
    pub input_ids: Vec<Token>,
    /// For each number asked for, a row of the model's hidden size for each token.
    pub layers: BTreeMap<u32, Vec<f32>>,
}

pub(super) type Sink = Box<dyn FnMut(Event) + Send>;

/// Sends a request's events. Dropped unfinished, however that came about, it ends the request with an error.
struct Outlet(Option<(Sink, Lease)>);

impl Outlet {
    fn close(&mut self, outcome: Result<Response, RequestError>) {
        if let Some((mut sink, lease)) = self.0.take() {
            drop(lease);
            sink(Event::Done(outcome));
        }
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.close(Err(RequestError::Stopped));
    }
}

/// An answer in the making.
pub(super) struct Answer {
    response: Response,
    /// Absent for a model without a tokenizer.
    detokenizer: Option<Detokenizer>,
    /// A request that only scores its prompt still samples one token, which is dropped.
    wants_tokens: bool,
    submitted: Instant,
    outlet: Outlet,
}

impl Answer {
    pub fn new(request: &Request, prompt: &[Token], detokenizer: Option<Detokenizer>, submitted: Instant) -> Self {
        let hidden_states = (!request.hidden_states.is_empty()).then(HiddenStates::default);
        let response = Response {
            text: String::new(),
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            prompt_tokens: prompt.len(),
            cached_tokens: 0,
            prompt_logprobs: Vec::new(),
            hidden_states,
            speculation: SpeculationMetrics::default(),
            finish_reason: FinishReason::Length,
            time_to_first_token: Duration::ZERO,
            time_to_last_token: Duration::ZERO,
        };
        let wants_tokens = request.max_tokens != Some(0);
        let mut answer = Self { response, detokenizer, wants_tokens, submitted, outlet: Outlet(None) };
        answer.set_input(prompt);
        answer
    }

    /// Records the tokens that the model sees.
    pub fn set_input(&mut self, input: &[Token]) {
        if let Some(states) = &mut self.response.hidden_states {
            (states.prefill_length, states.input_ids) = (input.len(), input.to_vec());
        }
    }

    /// From now on, `sink` is sure to get a final event.
    pub fn connect(&mut self, sink: Sink, lease: Lease) {
        self.outlet.0 = Some((sink, lease));
    }

    /// Drops the answer to a request that was never queued, with no event.
    pub fn abandon(mut self) {
        self.outlet.0 = None;
    }

    /// Takes what comes with a token.
    pub fn note(&mut self, prefilled: Option<Box<Prefilled>>, speculation: SpeculationMetrics) {
        let response = &mut self.response;
        response.speculation = speculation;
        if let Some(Prefilled { cached_tokens, logprobs, states }) = prefilled.map(|prefilled| *prefilled) {
            (response.cached_tokens, response.prompt_logprobs) = (cached_tokens, logprobs);
            response.time_to_first_token = self.submitted.elapsed();
            if let Some(hidden) = &mut response.hidden_states {
                hidden.layers = states;
            }
        }
    }

    /// Adds a token, which the scheduler may have found to `finish` the answer. Returns why it ends, if it does.
    pub fn push(
        &mut self,
        token: Token,
        logprobs: Option<Logprobs>,
        mut finish: Option<FinishReason>,
    ) -> Option<FinishReason> {
        if !self.wants_tokens {
            return Some(FinishReason::Length);
        }
        let mut text = String::new();
        if let Some(detokenizer) = &mut self.detokenizer {
            if finish != Some(FinishReason::Stop) {
                let piece = detokenizer.push(token);
                text += piece.text;
                finish = piece.stopped.then_some(FinishReason::Stop).or(finish);
            }
            if finish.is_some() {
                text += &detokenizer.finish();
            }
        }
        let response = &mut self.response;
        let prompt_logprobs = if response.token_ids.is_empty() { response.prompt_logprobs.clone() } else { Vec::new() };
        response.text += &text;
        response.token_ids.push(token);
        response.logprobs.extend(logprobs.clone());
        if let Some((sink, _)) = &mut self.outlet.0 {
            sink(Event::Token { token, text, logprobs, prompt_logprobs });
        }
        finish
    }

    pub fn end(mut self, ending: Result<FinishReason, RequestError>) {
        let time_to_last_token = self.submitted.elapsed();
        self.outlet.close(ending.map(|finish_reason| Response { finish_reason, time_to_last_token, ..self.response }));
    }

    pub fn fail(self, error: RequestError) {
        self.end(Err(error));
    }
}
