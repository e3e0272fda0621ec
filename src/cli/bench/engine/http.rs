//! Runs a workload through a server on loopback, with a connection and a stream for each request.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use rankwise::runtime::{LlmInferenceRuntime, Prompt, Request};
use rankwise::server::{Server, ServerConfig};
use serde_json::{Value, json};
use tokio::task::JoinSet;

/// A server, and a client on the calling thread.
pub struct Loopback {
    client: reqwest::Client,
    client_thread: tokio::runtime::Runtime,
    server: Server,
}

impl Loopback {
    pub fn start(runtime: &Arc<LlmInferenceRuntime>) -> anyhow::Result<Self> {
        let server = Server::bind(("127.0.0.1", 0), ServerConfig::new("bench"))?;
        server.serve(runtime.clone());
        let client_thread = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).build()?;
        Ok(Self { client, client_thread, server })
    }

    /// The seconds from sending all the requests to the end of the last stream.
    pub fn time(&self, requests: Vec<Request>) -> anyhow::Result<f64> {
        let url = format!("http://{}/v1/completions", self.server.address());
        let post = |request| self.client.post(&url).header("content-type", "application/json").body(request);
        let posts = requests.iter().map(|request| Ok(post(body(request)?))).collect::<anyhow::Result<Vec<_>>>()?;
        let started = Instant::now();
        let reads = posts.into_iter().map(async |post| post.send().await?.text().await);
        let streams = self.client_thread.block_on(async { JoinSet::from_iter(reads).join_all().await });
        let seconds = started.elapsed().as_secs_f64();
        for stream in streams {
            let stream = stream?;
            let last = stream.trim_end_matches("data: [DONE]\n\n").rsplit("data: ").next().unwrap_or_default();
            let usage: Value = serde_json::from_str(last).context("a stream was cut short")?;
            ensure!(usage["usage"]["completion_tokens"] == json!(requests[0].max_tokens), "a stream ended with {last}");
        }
        Ok(seconds)
    }
}

fn body(Request { prompt, sampling, max_tokens, ignore_eos, bypass_cache, .. }: &Request) -> anyhow::Result<String> {
    let Prompt::Tokens(prompt) = prompt else { bail!("a workload's prompts are token ids") };
    let body = json!({
        "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": ignore_eos, "temperature": sampling.temperature,
        "top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": sampling.min_p, "seed": sampling.seed,
        "repetition_penalty": sampling.repetition_penalty, "bypass_cache": bypass_cache,
        "stream": true, "stream_options": {"include_usage": true},
    });
    Ok(body.to_string())
}
