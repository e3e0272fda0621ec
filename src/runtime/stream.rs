//! A request's events as an iterator.

use std::sync::mpsc::{self, Receiver};

use super::{Event, LlmInferenceRuntime, Request, RequestError, RequestId, Response};

/// The events of one request, ending with [`Event::Done`]. Dropping it before that cancels the request.
pub struct ResponseStream<'a> {
    runtime: &'a LlmInferenceRuntime,
    id: RequestId,
    /// Until the last event has been taken.
    events: Option<Receiver<Event>>,
}

impl<'a> ResponseStream<'a> {
    pub(super) fn start(
        runtime: &'a LlmInferenceRuntime,
        request: Request,
        replica: Option<usize>,
    ) -> Result<Self, RequestError> {
        let (sender, events) = mpsc::channel();
        let id = runtime.enqueue(request, replica, Box::new(move |event| drop(sender.send(event))))?;
        Ok(Self { runtime, id, events: Some(events) })
    }

    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// Skips to the complete answer.
    pub fn wait(self) -> Result<Response, RequestError> {
        match self.last() {
            Some(Event::Done(outcome)) => outcome,
            _ => Err(RequestError::Invalid("the stream has already been read to its end".into())),
        }
    }
}

impl Iterator for ResponseStream<'_> {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let event = self.runtime.receive(self.events.as_ref()?).unwrap_or(Event::Done(Err(RequestError::Stopped)));
        self.events.take_if(|_| matches!(event, Event::Done(_)));
        Some(event)
    }
}

impl Drop for ResponseStream<'_> {
    fn drop(&mut self) {
        self.runtime.cancel(self.id);
    }
}
