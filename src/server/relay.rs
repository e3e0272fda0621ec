//! Carries events from the model's thread to the connections that wait for them.
//!
//! A sink only adds to its connection's mailbox, where tokens merge until they are taken. So a slow reader gets fewer
//! and longer chunks, and costs no more memory than its answer does. Waking a task from outside its runtime is a
//! system call, so sinks pass their wakers to one task that does it from inside.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::sync::mpsc;

use super::error::ApiError;
use super::state::{Shared, Stage};
use crate::Token;
use crate::runtime::{Event, Request, RequestError, RequestId, Response};
use crate::sampling::Logprobs;
use crate::sync::lock;

/// After waking this many connections at once, the relay lets tokens gather, since each write is a system call.
const CROWD: usize = 16;
const GATHERING: Duration = Duration::from_millis(3);

#[derive(Clone)]
pub(super) struct Relay(mpsc::UnboundedSender<Waker>);

impl Relay {
    pub fn start() -> Self {
        let (sender, mut receiver) = mpsc::unbounded_channel::<Waker>();
        tokio::spawn(async move {
            let mut wakers = Vec::new();
            while let woken @ 1.. = receiver.recv_many(&mut wakers, usize::MAX).await {
                wakers.drain(..).for_each(Waker::wake);
                if woken >= CROWD {
                    tokio::time::sleep(GATHERING).await;
                }
            }
        });
        Self(sender)
    }
}

/// What has happened to one choice since its connection last looked.
#[derive(Default)]
pub(super) struct News {
    pub text: String,
    pub tokens: Vec<Token>,
    pub logprobs: Vec<Logprobs>,
    pub prompt_logprobs: Vec<Logprobs>,
    pub end: Option<Box<Response>>,
}

#[derive(Default)]
struct Mailbox {
    news: BTreeMap<usize, News>,
    error: Option<RequestError>,
    waker: Option<Waker>,
}

impl Mailbox {
    fn post(&mut self, choice: usize, event: Event) {
        match event {
            Event::Token { token, text, logprobs, prompt_logprobs } => {
                let news = self.news.entry(choice).or_default();
                news.text += &text;
                news.tokens.push(token);
                news.logprobs.extend(logprobs);
                news.prompt_logprobs.extend(prompt_logprobs);
            }
            Event::Done(Ok(response)) => self.news.entry(choice).or_default().end = Some(response.into()),
            Event::Done(Err(error)) => self.error = Some(error),
        }
    }
}

/// The runtime's requests for one HTTP request. Dropping it cancels those that are open.
pub(super) struct Generation {
    shared: Arc<Shared>,
    mailbox: Arc<Mutex<Mailbox>>,
    /// Whether tokens are posted as they come, or only each whole answer.
    streams: bool,
    open: HashMap<usize, RequestId>,
}

impl Generation {
    pub fn new(shared: Arc<Shared>, streams: bool) -> Self {
        Self { shared, mailbox: Arc::default(), streams, open: HashMap::new() }
    }

    /// Submits a choice. It tokenizes, so it blocks.
    pub fn submit(&mut self, choice: usize, request: Request) -> Result<(), ApiError> {
        let (mailbox, relay, streams) = (self.mailbox.clone(), self.shared.relay.clone(), self.streams);
        let sink = move |event| {
            if streams || matches!(event, Event::Done(_)) {
                let mut mailbox = lock(&mailbox);
                mailbox.post(choice, event);
                let waker = mailbox.waker.take();
                drop(mailbox);
                waker.map(|waker| relay.0.send(waker));
            }
        };
        let id = self.shared.ready()?.submit_with(request, sink)?;
        self.shared.open.send_modify(|open| _ = open.insert(id));
        self.open.insert(choice, id);
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.open.is_empty()
    }

    /// Waits for news, by choice. One choice's error is that of them all.
    pub async fn next(&mut self) -> Result<BTreeMap<usize, News>, ApiError> {
        let taken = poll_fn(|context| {
            let mut mailbox = lock(&self.mailbox);
            if !mailbox.news.is_empty() {
                return Poll::Ready(Ok(std::mem::take(&mut mailbox.news)));
            }
            mailbox.waker = Some(context.waker().clone());
            mailbox.error.clone().map_or(Poll::Pending, |error| Poll::Ready(Err(error)))
        });
        let news = taken.await.map_err(|error| match error {
            RequestError::Cancelled if *self.shared.stage.borrow() == Stage::Aborting => ApiError::shutting_down(),
            error => error.into(),
        })?;
        for (choice, response) in news.iter().filter_map(|(choice, news)| Some((choice, news.end.as_ref()?))) {
            self.shared.meters.count_answer(Ok(response));
            self.open.remove(choice).inspect(|id| self.shared.open.send_modify(|open| _ = open.remove(id)));
        }
        Ok(news)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let ending = lock(&self.mailbox).error.take().unwrap_or(RequestError::Cancelled);
        for &id in self.open.values() {
            self.shared.runtime.get().inspect(|runtime| runtime.cancel(id));
            self.shared.meters.count_answer(Err(&ending));
            self.shared.open.send_modify(|open| _ = open.remove(&id));
        }
    }
}
