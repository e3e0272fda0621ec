//! The options that shape an answer, which `chat` has too, and the files that they name.

use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, ensure};
use clap::Args;
use rankwise::model::vision::MAX_IMAGE_BYTES;
use rankwise::runtime::{LlmInferenceRuntime, Prompt, Request, SamplingOptions};
use rankwise::text::Grammar;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::exit::Usage;

/// Above any schema that a grammar can be made of, however it is indented.
const MOST_SCHEMA_BYTES: usize = 4 << 20;

#[derive(Args, Serialize)]
#[command(next_help_heading = "Answer (defaults come from the model's generation_config.json)")]
pub struct AnswerOptions {
    /// The most tokens to generate [default: to the end of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,

    /// Divides the logits; 0 always picks the most likely token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,

    /// Sample among this many of the most likely tokens; 0 or -1 for all
    #[arg(long, value_name = "K")]
    top_k: Option<i32>,

    /// Sample among the fewest tokens that have this much probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,

    /// Drop tokens less likely than this fraction of the most likely
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,

    /// Makes sampling repeatable [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Go on past the model's end-of-sequence tokens
    #[arg(long, conflicts_with = "json_schema")]
    ignore_eos: bool,

    /// Answer with this adapter, one of those that --lora names
    #[arg(long, value_name = "NAME")]
    adapter: Option<String>,

    /// Answer in JSON that is valid under this schema: the JSON itself, or a file
    #[arg(long, value_name = "SCHEMA")]
    json_schema: Option<String>,
}

impl AnswerOptions {
    /// A request with these options but for the schema, and with no prompt.
    pub fn request(&self) -> Result<Request, Usage> {
        let &Self { temperature, top_k, top_p, min_p, seed, ignore_eos, .. } = self;
        let top_k = top_k.map(|k| k.max(0) as u32);
        let sampling = SamplingOptions { temperature, top_k, top_p, min_p, seed, ..Default::default() };
        let (max_tokens, stop, adapter) = (self.max_tokens.map(usize::from), self.stop.clone(), self.adapter.clone());
        check(Request { sampling, max_tokens, stop, ignore_eos, adapter, ..Request::new(Prompt::Tokens(Vec::new())) })
    }

    /// The schema's grammar. Only rank 0 need have its file.
    pub fn grammar(&self) -> anyhow::Result<Option<Grammar>> {
        let Some(schema) = &self.json_schema else { return Ok(None) };
        let text = match schema.trim_start().starts_with('{') {
            true => schema.clone().into_bytes(),
            false => read(schema.as_ref(), MOST_SCHEMA_BYTES).with_context(|| format!("cannot read {schema}"))?,
        };
        let schema = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text));
        Ok(Some(Grammar::JsonSchema(schema.map_err(|error| Usage(format!("--json-schema is not JSON: {error}")))?)))
    }

    /// Checks what only a loaded model can tell.
    pub fn check_against(&self, runtime: &LlmInferenceRuntime) -> anyhow::Result<()> {
        if let Some(name) = &self.adapter {
            let problem = Usage(format!("--adapter {name} is not loaded: add --lora {name}=PATH"));
            ensure!(runtime.adapters().contains(name), problem);
        }
        Ok(())
    }
}

/// No option names a token, so they can be checked without the model.
pub fn check(request: Request) -> Result<Request, Usage> {
    request.sampling.check().map(|()| request).map_err(|error| Usage(error.to_string()))
}

pub fn system_message(text: &str) -> Value {
    json!({"role": "system", "content": text})
}

/// A user's message, with `images` images before its text.
pub fn user_message(images: usize, text: &str) -> Value {
    let parts = std::iter::repeat_n(json!({"type": "image"}), images).chain([json!({"type": "text", "text": text})]);
    json!({"role": "user", "content": if images == 0 { text.into() } else { parts.collect::<Value>() }})
}

pub fn read_image(path: &Path) -> io::Result<Vec<u8>> {
    read(path, MAX_IMAGE_BYTES)
}

fn read(path: &Path, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(most as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > most { Err(io::Error::other(format!("it is larger than {} MiB", most >> 20))) } else { Ok(bytes) }
}
