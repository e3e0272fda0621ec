//! Runs a load through the library, a request file or a server.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use rankwise::runtime::{DeviceKind, LlmInferenceRuntime, Prompt, Request, ResponseStream, RuntimeConfig};
use serde_json::json;

use crate::cost::Cost;
use crate::loads::{Load, Task};
use crate::support::{binary, with_long_context};

const TINY: &str = "mistral-window";
const REAL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// An interface's name, and how it runs a load with a folder to work in.
pub type Interface = (&'static str, fn(Load, &Path) -> Result<Cost>);

pub const INTERFACES: [Interface; 3] = [("library", library), ("file", file), ("http", http)];

fn library(load: Load, work: &Path) -> Result<Cost> {
    let mut config = RuntimeConfig {
        device: Some(DeviceKind::Cpu),
        threads: NonZeroUsize::new(1),
        max_num_seqs: load.max_num_seqs.and_then(NonZeroUsize::new),
        ..RuntimeConfig::default()
    };
    config.context_cache.max_tokens = load.cache_tokens;
    let runtime = LlmInferenceRuntime::load(&*model(&load, work)?, config)?;
    let (defaults, started) = (Request::new(Prompt::Tokens(Vec::new())), Instant::now());
    let mut open = VecDeque::new();
    for body in load.bodies {
        let request = Request::from_openai(serde_json::from_value(body)?, &defaults)?;
        if open.len() == load.at_once {
            open.pop_front().map(ResponseStream::wait).transpose()?;
        }
        match load.task {
            Task::Tokenize => _ = runtime.count_prompt_tokens(&request.prompt)?,
            Task::Answer | Task::Stream => open.push_back(runtime.submit(request)?),
        }
    }
    open.into_iter().try_for_each(|stream| stream.wait().map(drop))?;
    Cost::of_process(std::process::id(), started)
}

/// A file's only way to have a long prompt tokenized is to have it refused.
fn file(load: Load, work: &Path) -> Result<Cost> {
    let (path, mut command) = (work.join("requests.jsonl"), command("generate", &load, work)?);
    let mut file = BufWriter::new(File::create(&path)?);
    for body in load.bodies {
        writeln!(file, "{body}")?;
    }
    file.flush()?;
    Cost::of_command(command.arg("--input").arg(path), if load.task == Task::Tokenize { 3 } else { 0 })
}

fn http(load: Load, work: &Path) -> Result<Cost> {
    let mut server = command("serve", &load, work)?.args(["--port", "0"]).stderr(Stdio::piped()).spawn()?;
    let mut said = BufReader::new(server.stderr.take().context("stderr is piped")?).lines().map_while(Result::ok);
    let port =
        said.find_map(|line| line.strip_prefix("ready at ")?.rsplit(':').next()?.split('/').next()?.parse().ok());
    let cost = port.context("the server has not started").and_then(|port| post_all(load, port, server.id()));
    server.kill()?;
    server.wait()?;
    cost
}

#[tokio::main(flavor = "current_thread")]
async fn post_all(load: Load, port: u16, server: u32) -> Result<Cost> {
    let url =
        format!("http://127.0.0.1:{port}/{}", if load.task == Task::Tokenize { "tokenize" } else { "v1/completions" });
    let (client, bodies) = (reqwest::Client::builder().no_proxy().build()?, RefCell::new(load.bodies));
    let next = || bodies.borrow_mut().next();
    let post_in_turn = async || {
        while let Some(mut body) = next() {
            if load.task == Task::Stream {
                body["stream"] = json!(true);
            }
            let request = client.post(&url).header("content-type", "application/json").body(body.to_string());
            let response = request.send().await?;
            let (status, reply) = (response.status(), response.text().await?);
            ensure!(status == 200 && !reply.contains(r#"{"error""#), "the server answered {status}: {reply}");
        }
        Ok(())
    };
    let started = Instant::now();
    try_join_all((0..load.at_once).map(|_| post_in_turn())).await?;
    Cost::of_process(server, started)
}

fn command(name: &str, load: &Load, work: &Path) -> Result<Command> {
    let mut command = Command::new(binary());
    command.args([name, "--device", "cpu", "--threads", "1", "--model", &model(load, work)?]);
    command.args(load.max_num_seqs.map(|seqs| format!("--max-num-seqs={seqs}")));
    command.args(load.cache_tokens.map(|tokens| format!("--context-cache-tokens={tokens}")));
    Ok(command)
}

/// Writes the tiny model to `work`, unless the load needs the real one.
fn model(load: &Load, work: &Path) -> Result<String> {
    if load.task == Task::Tokenize {
        return Ok(REAL.into());
    }
    let folder = work.join("model");
    fs::rename(with_long_context(TINY).keep(), &folder)?;
    Ok(folder.display().to_string())
}
