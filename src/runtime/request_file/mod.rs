//! Reads a file of requests, one at a time.

mod edge;
mod entries;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

use self::entries::Entries;
use super::{Request, RequestError};
use crate::sampling::derive_seed;

/// One request of a file.
#[derive(Debug)]
pub struct RequestLine {
    /// Its place among the requests, from 0. Blank lines do not count.
    pub index: usize,
    /// The line where it starts, from 1.
    pub line: usize,
    /// The caller's own name for it.
    pub custom_id: Option<Value>,
    /// The request, or what is wrong with it.
    pub request: Result<Request, RequestError>,
}

/// What there is to know of a request file before a model is loaded for it.
#[derive(Debug, PartialEq)]
pub struct RequestFileSummary {
    /// How many requests it has, good or bad.
    pub requests: usize,
    /// The adapters that it asks to have loaded: by name, a folder or a hub id.
    pub adapters: BTreeMap<String, String>,
}

impl RequestFileSummary {
    /// Reads a file to its end.
    pub fn of(reader: impl BufRead) -> io::Result<Self> {
        let (mut entries, mut requests) = (Entries::new(reader), 0);
        while entries.next()?.is_some() {
            requests += 1;
        }
        Ok(Self { requests, adapters: entries.edge.map(|edge| edge.adapters).unwrap_or_default() })
    }
}

/// Gives the bytes of the image at a path.
type ImageReader = fn(&Path) -> io::Result<Vec<u8>>;

/// The requests in a file of JSON Lines, in a JSON array, or in TensorRT Edge-LLM's format. In the first two, each is
/// an OpenAI body, or an OpenAI Batch line that wraps one in `body`.
pub struct RequestFile<R> {
    entries: Entries<R>,
    defaults: Request,
    requests: usize,
    is_wanted: Box<dyn Fn(usize) -> bool + Send>,
    model: String,
    adapters: Vec<String>,
    read_image: Option<ImageReader>,
}

impl<R: BufRead> RequestFile<R> {
    /// Requests take what they leave unset from `defaults`. Each derives a seed of its own from the default seed.
    pub fn new(reader: R, defaults: Request) -> Self {
        let (entries, (model, adapters)) = (Entries::new(reader), Default::default());
        Self { entries, defaults, requests: 0, is_wanted: Box::new(|_| true), model, adapters, read_image: None }
    }

    /// Skips the requests whose index is not wanted, without parsing them.
    pub fn only(self, is_wanted: impl Fn(usize) -> bool + Send + 'static) -> Self {
        Self { is_wanted: Box::new(is_wanted), ..self }
    }

    /// Lets a request's `model` choose among `adapters`. If there are any, it must name one of them or `model`, which
    /// may be shortened to its last component. Otherwise it has no effect.
    pub fn with_adapters(self, model: &str, adapters: &[String]) -> Self {
        Self { model: model.into(), adapters: adapters.into(), ..self }
    }

    /// Lets a part `{"type": "image", "image": PATH}` name a file, which `read` reads.
    pub fn with_local_images(self, read: ImageReader) -> Self {
        Self { read_image: Some(read), ..self }
    }

    fn read(&mut self) -> io::Result<Option<RequestLine>> {
        while let Some(entry) = self.entries.next()? {
            let index = self.requests;
            self.requests += 1;
            if (self.is_wanted)(index) {
                let (line, mut object) = (entry.line, entry.object());
                let custom_id = object.as_mut().ok().and_then(|object| object.remove("custom_id"));
                let body = object.and_then(|object| self.body(object, index)).map_err(RequestError::Invalid);
                let request = body.and_then(|(body, defaults)| Request::from_openai(body, &defaults));
                return Ok(Some(RequestLine { index, line, custom_id, request }));
            }
        }
        Ok(None)
    }

    /// A request as an OpenAI body, with its own defaults.
    fn body(&self, object: Map<String, Value>, index: usize) -> Result<(Map<String, Value>, Request), String> {
        let mut defaults = self.defaults.clone();
        let mut body = match &self.entries.edge {
            Some(edge) => {
                edge.complete(&mut defaults);
                edge.body(object, &mut defaults)?
            }
            None => unwrap_batch_line(object)?,
        };
        defaults.sampling.seed = defaults.sampling.seed.map(|seed| derive_seed(seed, index as u64));
        if let Some(model) = body.get("model").filter(|model| !model.is_null() && !self.adapters.is_empty()) {
            defaults.adapter = self.adapter(model)?;
        }
        self.read_image.map_or(Ok(()), |read| embed_images(&mut body, read))?;
        Ok((body, defaults))
    }

    fn adapter(&self, model: &Value) -> Result<Option<String>, String> {
        match model.as_str() {
            Some(name) if self.adapters.iter().any(|adapter| adapter == name) => Ok(Some(name.into())),
            Some(name) if Path::new(&self.model).ends_with(name) => Ok(None),
            _ => Err(format!("`model` is {model}, but must be {:?} or one of {:?}", self.model, self.adapters)),
        }
    }
}

impl<R: BufRead> Iterator for RequestFile<R> {
    type Item = io::Result<RequestLine>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

fn unwrap_batch_line(mut line: Map<String, Value>) -> Result<Map<String, Value>, String> {
    let Some(body) = line.remove("body") else { return Ok(line) };
    let generates = |url: &Value| url.as_str().is_some_and(|url| url.ends_with("/completions"));
    match (line.iter().find(|(name, value)| *name != "method" && !(*name == "url" && generates(value))), body) {
        (Some((name, _)), _) if name == "url" => Err("`url` must be /v1/chat/completions or /v1/completions".into()),
        (Some((name, _)), _) => Err(format!("the field {name:?} is not supported beside `body`")),
        (None, Value::Object(body)) => Ok(body),
        (None, _) => Err("`body` must be a JSON object".into()),
    }
}

/// Turns the parts that name image files into those of an OpenAI body.
fn embed_images(body: &mut Map<String, Value>, read: ImageReader) -> Result<(), String> {
    let messages = body.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
    for part in messages.filter_map(|message| message.get_mut("content")?.as_array_mut()).flatten() {
        if let Some(path) = part["image"].as_str().filter(|_| part["type"] == "image") {
            let bytes = read(path.as_ref()).map_err(|error| format!("cannot read the image {path:?}: {error}"))?;
            *part = json!({"type": "image_url", "image_url": format!("data:;base64,{}", STANDARD.encode(bytes))});
        }
    }
    Ok(())
}
