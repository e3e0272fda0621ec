//! One request's answer as it grows, and what its caller receives.

use std::time::{Duration, Instant};

use super::{FinishReason, RequestError};
use crate::Token;
use crate::sampling::Logprobs;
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
    /// Why the answer ended.
    pub finish_reason: FinishReason,
    /// From submission to the first token.
    pub time_to_first_token: Duration,
    /// From submission to the last token.
    pub time_to_last_token: Duration,
}

pub(super) type Sink = Box<dyn FnMut(Event) + Send>;

/// Sends a request's events. Dropped unfinished, however that came about, it ends the request with an error.
struct Outlet(Option<Sink>);

impl Outlet {
    fn close(&mut self, outcome: Result<Response, RequestError>) {
        if let Some(mut sink) = self.0.take() {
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
    submitted: Instant,
    outlet: Outlet,
}

impl Answer {
    pub fn new(prompt_tokens: usize, detokenizer: Option<Detokenizer>, submitted: Instant, sink: Sink) -> Self {
        let response = Response {
            text: String::new(),
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            prompt_tokens,
            finish_reason: FinishReason::Length,
            time_to_first_token: Duration::ZERO,
            time_to_last_token: Duration::ZERO,
        };
        Self { response, detokenizer, submitted, outlet: Outlet(Some(sink)) }
    }

    /// Adds a token, which the scheduler may have found to `finish` the answer. Returns why it ends, if it does.
    pub fn push(
        &mut self,
        token: Token,
        logprobs: Option<Logprobs>,
        mut finish: Option<FinishReason>,
    ) -> Option<FinishReason> {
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
        if response.token_ids.is_empty() {
            response.time_to_first_token = self.submitted.elapsed();
        }
        response.text += &text;
        response.token_ids.push(token);
        response.logprobs.extend(logprobs.clone());
        if let Some(sink) = &mut self.outlet.0 {
            sink(Event::Token { token, text, logprobs });
        }
        finish
    }

    pub fn finish(mut self, finish_reason: FinishReason) {
        self.outlet.close(Ok(Response {
            finish_reason,
            time_to_last_token: self.submitted.elapsed(),
            ..self.response
        }));
    }

    pub fn fail(mut self, error: RequestError) {
        self.outlet.close(Err(error));
    }
}
