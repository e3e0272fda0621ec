//! A hub with the one model `owner/tiny`, served on loopback for the tests.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What the hub holds, how it misbehaves, and what it was asked.
#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// The token without which files are refused.
    pub gate: Option<String>,
    /// How many bytes of weights the storage sends in all before each transfer breaks off.
    pub budget: Option<usize>,
    pub ignores_ranges: bool,
    pub damages: bool,
    pub requests: usize,
    /// Each file that was sent, with the offset it was sent from.
    pub sent: Vec<(String, usize)>,
    pub storage_saw_token: bool,
    storage: String,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    /// Serves `files`. Like the real hub, it redirects weights to a storage server with another origin.
    pub fn start(files: BTreeMap<String, Vec<u8>>) -> Self {
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let [endpoint, storage] = [(); 2].map(|()| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let (address, state) = (listener.local_addr().unwrap(), state.clone());
            std::thread::spawn(move || listener.incoming().for_each(|stream| serve(&stream.unwrap(), &state)));
            format!("http://{address}")
        });
        state.lock().unwrap().storage = storage;
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

pub fn etag(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    if !request.is_empty() {
        let (head, body) = state.lock().unwrap().answer(&request);
        let _ = stream.write_all(&[format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n").as_bytes(), &body].concat());
    }
}

impl State {
    /// The status with its headers, and the body.
    fn answer(&mut self, request: &[String]) -> (String, Vec<u8>) {
        self.requests += 1;
        let header = |name: &str| request.iter().find_map(|line| line.strip_prefix(name));
        let refuse = |status, code| (format!("{status}\r\nx-error-code: {code}"), Vec::new());
        let (is_head, path) = (request[0].starts_with("HEAD"), request[0].split(' ').nth(1).unwrap());
        let token = header("authorization: Bearer ");
        let offset = header("range: bytes=").filter(|_| !self.ignores_ranges);
        let offset = offset.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());

        if let Some(revision) = path.strip_prefix("/api/models/owner/tiny/revision/") {
            if !["main", "refs%2Fpr%2F1", COMMIT].contains(&revision) {
                return refuse("404 Not Found", "RevisionNotFound");
            }
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            return ("200 OK".into(), json!({"sha": COMMIT, "siblings": siblings}).to_string().into());
        }
        if let Some(name) = path.strip_prefix("/storage/") {
            self.storage_saw_token |= token.is_some();
            let (head, mut body) = self.send(name, offset, is_head);
            if let Some(budget) = &mut self.budget {
                body.truncate(*budget);
                *budget -= body.len();
            }
            if self.damages {
                body[0] ^= 1;
            }
            return (head, body);
        }
        let Some(name) = path.strip_prefix(&format!("/owner/tiny/resolve/{COMMIT}/")) else {
            return refuse("401 Unauthorized", "RepoNotFound");
        };
        if self.gate.is_some() && self.gate.as_deref() != token {
            return refuse("401 Unauthorized", "GatedRepo");
        }
        if !name.ends_with(".safetensors") {
            return self.send(name, offset, is_head);
        }
        let (etag, size, storage) = (etag(&self.files[name]), self.files[name].len(), &self.storage);
        let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}");
        (format!("302 Found\r\nlocation: {storage}/storage/{name}\r\n{linked}"), Vec::new())
    }

    fn send(&mut self, name: &str, offset: usize, is_head: bool) -> (String, Vec<u8>) {
        let content = &self.files[name];
        let status = if offset > 0 { "206 Partial Content" } else { "200 OK" };
        let head =
            format!("{status}\r\netag: W/\"{}\"\r\ncontent-length: {}", &etag(content)[..40], content.len() - offset);
        if is_head {
            return (head, Vec::new());
        }
        self.sent.push((name.into(), offset));
        (head, content[offset..].into())
    }
}
