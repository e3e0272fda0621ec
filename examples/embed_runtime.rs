//! Embeds the runtime in a program: a pinned system prompt, a streamed answer, a JSON answer and hidden states.
//!
//! ```text
//! cargo run --release --example embed_runtime -- HuggingFaceTB/SmolLM2-135M-Instruct
//! ```

use std::sync::Arc;

use rankwise::runtime::{
    DraftSource, Event, LlmInferenceRuntime, ModelArtifacts, Prompt, Request, RuntimeConfig, SpecDecodeDraftingConfig,
};
use rankwise::text::{Chat, Grammar};
use serde_json::json;

const SYSTEM: &str = "You are a guide to the cities of Europe. You answer in one short sentence, you give no opinions, \
                      and when you do not know something you say so rather than guess.";

fn ask(question: &str) -> Request {
    Request { max_tokens: Some(64), ..Request::new(Prompt::Chat(Chat::from_prompt(Some(SYSTEM), question))) }
}

fn main() -> anyhow::Result<()> {
    let model = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    // The files are opened once, and any number of runtimes can be built from them.
    let artifacts = Arc::new(ModelArtifacts::load(model.as_str())?);
    let drafting = Some(SpecDecodeDraftingConfig::new(DraftSource::Ngram));
    let runtime = LlmInferenceRuntime::new(artifacts, RuntimeConfig { drafting, ..RuntimeConfig::default() })?;
    runtime.gen_and_save_system_prompt_kv_cache(&ask("").prompt, None)?;

    for event in runtime.submit(ask("Which river runs through Vienna?"))? {
        match event {
            Event::Token { text, .. } => print!("{text}"),
            Event::Done(response) => println!("\n({} prompt tokens came from the cache)", response?.cached_tokens),
        }
    }

    let city = json!({"type": "string", "maxLength": 20});
    let schema =
        json!({"type": "object", "properties": {"city": city}, "required": ["city"], "additionalProperties": false});
    let request = Request { grammar: Some(Grammar::JsonSchema(schema)), ..ask("What is the capital of Spain?") };
    println!("{}", runtime.handle_request(request)?.text);

    let last = runtime.model_config().layers as u32;
    let response = runtime.handle_request(Request { hidden_states: vec![last], max_tokens: Some(1), ..ask("Oslo") })?;
    if let Some(states) = response.hidden_states {
        println!("{} tokens have {} final values in all", states.prefill_length, states.layers[&last].len());
    }

    println!("{:?}", runtime.metrics().prefill);
    Ok(runtime.shutdown()?)
}
