//! A model with random weights, and the command that runs a file of requests on it by each route.

use std::path::PathBuf;
use std::process::Command;

use rankwise_kernels::cuda::Device;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{parse_lines, rankwise};
use crate::support::{self, copy_of, patch};

/// What `launch` runs a program under. NCCL takes ranks on one GPU only if it thinks that they are on different hosts.
pub const AS_HOSTS: [&str; 5] = ["--", "sh", "-c", "NCCL_HOSTID=$RANK NCCL_SOCKET_IFNAME=lo exec \"$@\"", "sh"];

pub fn gpus() -> usize {
    Device::count().unwrap()
}

/// Four layers and heads, and rows that four ranks exchange in two parts.
pub fn model() -> TempDir {
    let model = copy_of("llama-default");
    let shape = json!({"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32});
    patch(model.path().join("config.json"), shape);
    let sizes = json!({"hidden_size": 1408, "intermediate_size": 64, "max_position_embeddings": 100_000});
    patch(model.path().join("config.json"), sizes);
    patch(model.path().join("config.json"), json!({"tie_word_embeddings": false}));
    model
}

/// What the ranks are, and the value of `RANKWISE_DEVICE_COLLECTIVES`.
#[derive(Clone, Copy, Debug)]
pub enum Ranks {
    Processes(&'static str),
    /// Processes that NCCL takes even if they share a GPU.
    Hosts(&'static str),
    Threads(&'static str),
}

pub struct Job {
    pub command: Command,
    output: PathBuf,
    _folder: TempDir,
}

impl Job {
    pub fn new(ranks: Ranks, plan: [usize; 3], requests: &[Value]) -> Self {
        Self::with_steps_of(32, ranks, plan, requests)
    }

    pub fn with_steps_of(step_tokens: usize, ranks: Ranks, plan: [usize; 3], requests: &[Value]) -> Self {
        let [tensor, stages, replicas] = plan;
        let (folder, n_ranks, mut command) = (model(), tensor * stages * replicas, rankwise());
        let [input, output, logs] = ["input", "output", "logs"].map(|name| folder.path().join(name));
        std::fs::write(&input, requests.iter().map(|request| format!("{request}\n")).collect::<String>()).unwrap();
        if matches!(ranks, Ranks::Hosts(_)) && gpus() < n_ranks {
            command.args(["launch", "-n", &n_ranks.to_string(), "--log-dir"]).arg(&logs);
            command.args(AS_HOSTS).arg(support::binary());
        }
        let (Ranks::Processes(route) | Ranks::Hosts(route) | Ranks::Threads(route)) = ranks;
        let comm = if matches!(ranks, Ranks::Threads(_)) { "thread" } else { "auto" };
        let options = format!(
            "generate --device cuda --random-weights --max-num-seqs 8 --max-num-batched-tokens {step_tokens} \
             --gpu-memory-utilization 0.5 --tp {tensor} --pp {stages} --dp {replicas} --comm {comm}"
        );
        command.args(options.split(' ')).arg("--model").arg(folder.path());
        command.arg("--input").arg(input).arg("--output").arg(&output);
        command.env("RANKWISE_DEVICE_COLLECTIVES", route).env("XDG_STATE_HOME", folder.path());
        Self { command, output, _folder: folder }
    }

    pub fn has_a_result(&self) -> bool {
        std::fs::metadata(&self.output).is_ok_and(|file| file.len() > 0)
    }

    /// In the order of the requests.
    pub fn results(&self) -> Vec<Value> {
        let mut results = parse_lines(&std::fs::read_to_string(&self.output).unwrap());
        results.sort_by_key(|result| result["index"].as_u64());
        results
    }
}
