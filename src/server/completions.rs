//! `/v1/chat/completions` and `/v1/completions`: submits the choices, and answers at once or as a stream.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::body::{off_thread, prepare};
use super::choice::{AboutPrompt, Choice, ChoiceWriter};
use super::error::ApiError;
use super::order::{self, Api, Form};
use super::relay::{Generation, News};
use super::state::Shared;

pub(super) async fn complete(api: Api, shared: Arc<Shared>, body: Body) -> Result<Response, ApiError> {
    // A client that leaves drops this future, and with it `waiting` and the generation.
    let waiting = Arc::new(());
    let client = Arc::downgrade(&waiting);
    let (mut writer, mut generation) = prepare(&shared, body, move |shared, fields| {
        let (form, requests) = order::read(api, shared, fields)?;
        let mut generation = Generation::new(shared.clone(), form.streams);
        let choices = requests.len();
        if let Some(most) = shared.loaded()?.max_queued_requests().filter(|most| choices > most.get()) {
            let problem =
                format!("the number of prompts times `n` must be at most {most}, the server's --max-queued-requests");
            return Err(ApiError::invalid(problem));
        }
        for (index, request) in requests.enumerate().take_while(|_| client.strong_count() > 0) {
            generation.submit(index, request)?;
        }
        Ok((Writer::new(form, choices), generation))
    })
    .await?;
    if writer.form.streams {
        return Ok(stream(writer, generation));
    }
    let mut answers = BTreeMap::new();
    while !generation.is_done() {
        answers.extend(generation.next().await?);
    }
    // Text is quick to write, and should not wait behind the requests that are being prepared.
    let is_plain = answers.values().flat_map(|news| &news.end).all(|response| {
        response.logprobs.is_empty() && response.prompt_logprobs.is_empty() && response.hidden_states.is_none()
    });
    let json = if is_plain { writer.whole(answers) } else { off_thread(move || writer.whole(answers)).await? };
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Server-sent events. All that is ready goes out in one write.
fn stream(writer: Writer, generation: Generation) -> Response {
    let events = futures_util::stream::unfold(Some(Box::new((writer, generation))), async |state| {
        let mut state = state?;
        let (writer, generation) = &mut *state;
        let mut events = Vec::with_capacity(512);
        match generation.next().await {
            Ok(news) => {
                news.into_iter().for_each(|(index, news)| writer.chunk(&mut events, index, news));
                if !generation.is_done() {
                    return Some((Ok::<_, Infallible>(events), Some(state)));
                } else if writer.form.streams_usage {
                    add_event(&mut events, &writer.head.with(&mut [], Some(&writer.usage)));
                }
            }
            Err(error) => add_event(&mut events, &error.body()),
        }
        events.extend_from_slice(b"data: [DONE]\n\n");
        Some((Ok(events), None))
    });
    // The last header keeps nginx from holding events back.
    let headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(events)).into_response()
}

fn add_event(events: &mut Vec<u8>, data: &impl Serialize) {
    events.extend_from_slice(b"data: ");
    add_json(events, data);
    events.extend_from_slice(b"\n\n");
}

fn add_json(bytes: &mut Vec<u8>, data: &impl Serialize) {
    serde_json::to_writer(bytes, data).expect("answers are plain data");
}

#[derive(Default, Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Default, Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    /// A prompt counts once, with the first of its choices.
    fn count(&mut self, news: &News, with_prompt: bool) {
        let Some(response) = &news.end else { return };
        if with_prompt {
            self.prompt_tokens += response.prompt_tokens;
            self.prompt_tokens_details.cached_tokens += response.cached_tokens;
        }
        self.completion_tokens += response.token_ids.len();
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
    }
}

/// What an answer, and each chunk of it, starts with.
#[derive(Serialize)]
struct Head {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    #[serde(skip)]
    api: Api,
}

#[derive(Serialize)]
struct Completion<'a, 'form> {
    #[serde(flatten)]
    head: &'a Head,
    choices: &'a [Choice<'form>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<&'a Usage>,
    #[serde(flatten)]
    prompt: Option<AboutPrompt<'form>>,
}

impl Head {
    fn with<'a, 'form>(&'a self, choices: &'a mut [Choice<'form>], usage: Option<&'a Usage>) -> Completion<'a, 'form> {
        let of_chat = choices.iter_mut().filter(|_| self.api == Api::Chat);
        let prompt = of_chat.map(|choice| std::mem::take(&mut choice.prompt)).reduce(|first, _| first);
        Completion { head: self, choices, usage, prompt }
    }
}

struct Writer {
    form: Form,
    head: Head,
    choices: Vec<ChoiceWriter>,
    usage: Usage,
}

impl Writer {
    fn new(form: Form, choices: usize) -> Self {
        let (prefix, object) = match form.api {
            Api::Chat if form.streams => ("chatcmpl", "chat.completion.chunk"),
            Api::Chat => ("chatcmpl", "chat.completion"),
            Api::Text => ("cmpl", "text_completion"),
        };
        let (id, created) = (format!("{prefix}-{:032x}", rand::random::<u128>()), jiff::Timestamp::now().as_second());
        let head = Head { id, object, created, model: form.model.clone(), api: form.api };
        let choices = (0..choices).map(|index| ChoiceWriter::new(&form, index)).collect();
        Self { form, head, choices, usage: Usage::default() }
    }

    fn chunk(&mut self, events: &mut Vec<u8>, index: usize, news: News) {
        self.usage.count(&news, index.is_multiple_of(self.form.n));
        let mut choice = self.choices[index].write(&self.form, news);
        for choice in choice.split_opening().into_iter().chain([choice]) {
            add_event(events, &self.head.with(&mut [choice], None));
        }
    }

    fn whole(&mut self, answers: BTreeMap<usize, News>) -> Vec<u8> {
        let (mut choices, mut json) = (Vec::new(), Vec::new());
        for (index, news) in answers {
            self.usage.count(&news, index.is_multiple_of(self.form.n));
            choices.push(self.choices[index].write(&self.form, news));
        }
        add_json(&mut json, &self.head.with(&mut choices, Some(&self.usage)));
        json
    }
}
