//! Starts servers, and speaks HTTP to them over plain sockets, so that a test can misbehave as it likes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support;
pub use crate::support::with_long_context as model;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
const PATIENCE: Duration = Duration::from_secs(60);

/// A request that goes on until it is cancelled.
pub fn endless(stream: bool) -> Value {
    json!({"prompt": "a", "max_tokens": 1 << 17, "ignore_eos": true, "stream": stream})
}

pub fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// `serve` on one thread a rank, with `options` split at spaces. Its logs go into the model's folder.
pub fn command(model: &Path, options: &str) -> Command {
    let mut command = Command::new(support::binary());
    command.args("serve --device cpu --threads 1 --served-model-name tiny --model".split(' ')).arg(model);
    command.args(options.split_whitespace()).env("XDG_STATE_HOME", model).env_remove("RANKWISE_API_KEY");
    if !options.contains("--port") {
        command.args(["--port", "0"]);
    }
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    command
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub struct Server {
    pub process: Child,
    pub address: String,
    pub model: TempDir,
    stderr: BufReader<ChildStderr>,
}

impl Server {
    pub fn start(options: &str) -> Self {
        Self::start_on(model("qwen3-default"), options)
    }

    pub fn start_on(model: TempDir, options: &str) -> Self {
        Self::spawn(&mut command(model.path(), options), model).ready()
    }

    pub fn ready(mut self) -> Self {
        self.await_line("ready at ");
        self
    }

    /// Returns once the server listens.
    pub fn spawn(command: &mut Command, model: TempDir) -> Self {
        let mut process = command.spawn().unwrap();
        let stderr = BufReader::new(process.stderr.take().unwrap());
        let mut server = Self { process, address: String::new(), model, stderr };
        server.address = server.await_line("listening on http://").split(';').next().unwrap().into();
        server
    }

    /// The rest of the next line of stderr that starts so.
    pub fn await_line(&mut self, start: &str) -> String {
        let mut said = String::new();
        for line in (&mut self.stderr).lines().map(Result::unwrap) {
            match line.strip_prefix(start) {
                Some(rest) => return rest.into(),
                None => said += &line,
            }
        }
        panic!("the server ended before it said {start:?}: {said}")
    }

    /// Its exit status, and the rest of its stderr.
    pub fn wait(&mut self) -> (Option<i32>, String) {
        eventually("the server ends", || self.process.try_wait().unwrap().is_some());
        (self.process.wait().unwrap().code(), std::io::read_to_string(&mut self.stderr).unwrap())
    }

    /// The process ids of its ranks, in rank order.
    pub fn ranks(&self) -> Vec<u32> {
        let read = |pid: u32, name: &str| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
        let children = |pid| -> Vec<u32> {
            read(pid, &format!("task/{pid}/children")).split_whitespace().map(|pid| pid.parse().unwrap()).collect()
        };
        let mut ranks = children(children(self.process.id())[0]);
        ranks.sort_by_key(|&pid| {
            read(pid, "environ").split('\0').find_map(|it| it.strip_prefix("RANK=").map(String::from))
        });
        ranks
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Sends a request with these headers, each of which ends in CRLF, and reads nothing yet.
    pub fn send_raw(&self, method_and_path: &str, headers: &str, body: &[u8]) -> TcpStream {
        let head = format!("{method_and_path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n", body.len());
        let mut stream = self.connect();
        stream.write_all(&[head.as_bytes(), headers.as_bytes(), b"\r\n", body].concat()).unwrap();
        stream
    }

    pub fn send(&self, path: &str, body: &Value) -> TcpStream {
        self.send_raw(&format!("POST {path}"), "content-type: application/json\r\n", body.to_string().as_bytes())
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::from(self.send(path, body))
    }

    pub fn ask(&self, method_and_path: &str) -> Reply {
        Reply::from(self.send_raw(method_and_path, "", b""))
    }

    pub fn metric(&self, name: &str) -> f64 {
        let page = self.ask("GET /metrics").text();
        let value = page.lines().find_map(|line| line.strip_prefix("rankwise_")?.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {page}")).parse().unwrap()
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, value: u32) {
        eventually(&format!("{name} is {value}"), || self.metric(name) == f64::from(value));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A response whose head has been read.
pub struct Reply {
    pub status: u16,
    pub head: String,
    body: BufReader<TcpStream>,
}

impl From<TcpStream> for Reply {
    fn from(stream: TcpStream) -> Self {
        let (mut body, mut head) = (BufReader::new(stream), String::new());
        while body.read_line(&mut head).unwrap() > 2 {}
        Self { status: head.split(' ').nth(1).expect("no response").parse().unwrap(), head, body }
    }
}

impl Reply {
    pub fn text(mut self) -> String {
        let mut text = String::new();
        self.body.read_to_string(&mut text).unwrap();
        text
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let (status, text) = (self.status, self.text());
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The status and code of an error, which must have OpenAI's shape.
    #[track_caller]
    pub fn error(self) -> (u16, String) {
        let (status, text) = (self.status, self.text());
        let error = &serde_json::from_str::<Value>(&text).unwrap_or_else(|_| panic!("{status} {text}"))["error"];
        assert!(error["message"].is_string() && error["type"].is_string() && error.get("param").is_some(), "{text}");
        (status, error["code"].as_str().unwrap().into())
    }

    /// A stream's events, up to the `[DONE]` that it must end with. No event spans two HTTP chunks.
    pub fn events(&mut self) -> impl Iterator<Item = Value> {
        assert_eq!(self.status, 200);
        let mut data =
            (&mut self.body).lines().filter_map(|line| line.unwrap().strip_prefix("data: ").map(String::from));
        std::iter::from_fn(move || {
            let event = Some(data.next().expect("the stream was cut")).filter(|data| data != "[DONE]")?;
            Some(serde_json::from_str(&event).unwrap())
        })
    }
}
