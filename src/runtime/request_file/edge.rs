//! TensorRT Edge-LLM's request file: one object, with `requests` beside the settings that they share.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::json::take;
use crate::runtime::Request;

/// Fields that mean the same as one in an OpenAI body.
const RENAMED: [(&str, &str); 3] =
    [("max_generate_length", "max_tokens"), ("sampling_seed", "seed"), ("disable_spec_decode", "disable_speculation")];
/// Fields that change no answer here: requests are batched as they come, and drafts are exact.
const IGNORED: [&str; 4] = ["batch_size", "context_cache_commit_policy", "spec_proposal_sampling", "reference"];

/// What the requests of such a file share.
pub(super) struct EdgeFile {
    shared: Map<String, Value>,
    seed: Option<u64>,
    /// By name, the PEFT folder or hub id.
    pub(super) adapters: BTreeMap<String, String>,
}

impl EdgeFile {
    /// The settings and the requests of `value`, if it is an object with `requests`.
    pub(super) fn read(value: &RawValue) -> Result<Option<(Self, Vec<&RawValue>)>, String> {
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(value.get()).unwrap_or_default();
        let Some(requests) = fields.remove("requests") else { return Ok(None) };
        let requests = serde_json::from_str(requests.get()).map_err(|_| "`requests` must be a list")?;
        let shared = fields.into_iter().map(|(name, value)| Ok((name, serde_json::from_str(value.get())?)));
        let mut shared = shared.collect::<serde_json::Result<_>>().map_err(|error| error.to_string())?;
        let seed = take(&mut shared, "sampling_seed")?;
        let mut adapters: BTreeMap<_, String> = take(&mut shared, "available_lora_weights")?.unwrap_or_default();
        for path in adapters.values_mut().filter(|path| Path::new(path).ends_with("adapter_model.safetensors")) {
            *path = path.replace("adapter_model.safetensors", ".");
        }
        Ok(Some((Self { shared, seed, adapters }, requests)))
    }

    /// Fills the gaps in `defaults` with Edge-LLM's own, so that the file means what it does there.
    pub(super) fn complete(&self, defaults: &mut Request) {
        defaults.max_tokens.get_or_insert(256);
        defaults.sampling.temperature.get_or_insert(1.0);
        defaults.sampling.top_p.get_or_insert(0.8);
        defaults.sampling.top_k.get_or_insert(50);
        defaults.sampling.seed = self.seed.or(defaults.sampling.seed);
    }

    /// One of the requests as an OpenAI body. Its adapter, if it names one, goes into `defaults`.
    pub(super) fn body(&self, own: Map<String, Value>, defaults: &mut Request) -> Result<Map<String, Value>, String> {
        let mut body = self.shared.clone();
        body.extend(own.into_iter().filter(|(_, value)| !value.is_null()));
        body.retain(|name, _| !IGNORED.contains(&name.as_str()));
        for (theirs, ours) in RENAMED {
            if let Some(value) = body.remove(theirs) {
                body.insert(ours.into(), value);
            }
        }
        if let Some(name) = take::<String>(&mut body, "lora_name")? {
            defaults.adapter = Some(name).filter(|name| !name.is_empty());
        }
        if let Some(count @ 1u32..) = take(&mut body, "num_logprobs")? {
            defaults.sampling.logprobs = Some(count);
        }
        match take::<String>(&mut body, "context_cache_lookup_policy")?.as_deref() {
            None | Some("use_cache") => {}
            Some("bypass") => defaults.bypass_cache = true,
            Some(_) => return Err(r#"`context_cache_lookup_policy` must be "use_cache" or "bypass""#.into()),
        }
        let thinks = take(&mut body, "enable_thinking")?.unwrap_or(false);
        if take(&mut body, "apply_chat_template")?.unwrap_or(true) {
            let mut kwargs: Map<_, _> = take(&mut body, "chat_template_kwargs")?.unwrap_or_default();
            kwargs.entry("enable_thinking").or_insert(thinks.into());
            body.insert("chat_template_kwargs".into(), kwargs.into());
        } else {
            body.remove("add_generation_prompt");
            let messages: Vec<_> = take(&mut body, "messages")?.ok_or("a request needs `messages`")?;
            let prompt = raw_text(&messages).ok_or("without `apply_chat_template`, all content must be text")?;
            body.insert("prompt".into(), prompt.into());
        }
        Ok(body)
    }
}

/// The texts of all messages, with nothing between them.
fn raw_text(messages: &[Value]) -> Option<String> {
    let text = |message: &Value| match &message["content"] {
        Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        content => content.as_str().map(str::to_owned),
    };
    messages.iter().map(text).collect()
}
