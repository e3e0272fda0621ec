//! Ten thousand mixed requests to one server.

use nix::sys::signal::Signal;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::harness::{Reply, Server, TEXT, signal, with};
use crate::support::process_status;

const ROUNDS: u64 = 10;
const CLIENTS: u64 = 20;
const CLIENT_REQUESTS: usize = 50;
/// The number of different valid requests.
const KINDS: usize = 40;

/// Kinds share prefixes of up to three pages.
fn body(kind: usize) -> Value {
    let prompt = (0..kind % 4 * 16).map(|place| 3 + place % 7 + kind % 3).chain([10 + kind]);
    json!({
        "prompt": Vec::from_iter(prompt),
        "max_tokens": if kind.is_multiple_of(9) { 24 } else { 1 + kind % 3 },
        "temperature": kind % 2,
        "seed": kind,
        "ignore_eos": true,
        "return_token_ids": true,
    })
}

/// An answer's tokens, or its error's code. A stream must end in exactly one way.
fn outcome(mut reply: Reply, streams: bool) -> Result<Vec<Value>, String> {
    let chunks = match (reply.status, streams) {
        (200, true) => reply.events().collect(),
        (200, false) => vec![reply.json()],
        _ => return Err(reply.error().1),
    };
    let is_end = |chunk: &Value| chunk["error"].is_object() || chunk["choices"][0]["finish_reason"].is_string();
    assert_eq!(chunks.iter().position(is_end), Some(chunks.len() - 1), "{chunks:?}");
    match chunks[chunks.len() - 1]["error"]["code"].as_str() {
        Some(code) => Err(code.into()),
        None => Ok(chunks.iter().flat_map(|it| it["choices"][0]["token_ids"].as_array()).flatten().cloned().collect()),
    }
}

/// Returns how many of its requests were answered in full.
fn be_a_client(server: &Server, seed: u64, expected: &[Vec<Value>]) -> usize {
    let (random, mut answered) = (&mut StdRng::seed_from_u64(seed), 0);
    for _ in 0..CLIENT_REQUESTS {
        let (kind, streams) = (random.random_range(0..KINDS), random.random());
        let session = random.random_bool(0.3).then(|| format!("s{}", random.random_range(0..5)));
        let body = with(body(kind), json!({"stream": streams, "session_id": session}));
        match random.random_range(0..20) {
            0 => assert_eq!(server.post(TEXT, &with(body, json!({"top_p": 2}))).error().0, 400),
            1 => drop(server.send(TEXT, &body)),
            2 => drop(server.post(TEXT, &with(body, json!({"stream": true, "max_tokens": 40, "n": 2})))),
            action => {
                let sent = server.send(TEXT, &body);
                if action == 3 {
                    let status = server.ask(&format!("DELETE /v1/sessions/s{}", random.random_range(0..5))).status;
                    assert!([200, 404].contains(&status), "{status}");
                }
                match outcome(sent.into(), streams) {
                    Ok(tokens) => {
                        assert_eq!(tokens, expected[kind], "{body}");
                        answered += 1;
                    }
                    Err(code) => assert!(code == "cancelled" && session.is_some(), "{code} for {body}"),
                }
            }
        }
    }
    answered
}

#[test]
fn every_client_that_stays_is_answered_once_and_nothing_is_left_open() {
    let plain = Server::start("--no-context-cache");
    let expected: Vec<_> = (0..KINDS).map(|kind| outcome(plain.post(TEXT, &body(kind)), false).unwrap()).collect();
    assert_eq!(expected[9].len(), 24);
    drop(plain);

    // The cache is too small for the sequences that may run at once.
    let mut server = Server::start("--max-num-seqs 8 --max-model-len 96 --kv-cache-tokens 224 --drain-timeout 600");
    let (mut answered, mut sizes) = (0, Vec::new());
    for round in 0..ROUNDS {
        let (server, expected) = (&server, &expected);
        answered += std::thread::scope(|scope| {
            let start = |client| scope.spawn(move || be_a_client(server, round * CLIENTS + client, expected));
            Vec::from_iter((0..CLIENTS).map(start)).into_iter().map(|client| client.join().unwrap()).sum::<usize>()
        });
        sizes.push(process_status(server.process.id(), "RssAnon").unwrap());
    }
    // Only the requests of sessions can be cancelled, and they are 3 in 10 of the 8,500 whose clients stay.
    assert!(answered > 5500, "{answered}");
    // The allocator takes about 1 MiB more as it settles. `tests/soak.rs` counts the runtime's heap exactly.
    assert!(sizes[sizes.len() - 1] - sizes[2] < 4096, "the server grows: {sizes:?} KiB");

    for gauge in ["requests_waiting", "requests_running", "context_cache_used_pages"] {
        server.await_metric(gauge, 0);
    }
    assert!(server.metric("answers_total{ending=\"cancelled\"}") > 0.0);
    // A request that still counted as open would be waited for.
    signal(server.process.id(), Signal::SIGTERM);
    server.await_line("finishing the open requests");
    assert_eq!(server.wait(), (Some(0), String::new()));
}
