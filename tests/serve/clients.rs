//! Clients that leave, dawdle or crowd in.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use crate::harness::{Reply, Server, TEXT, command, endless, eventually, model, with};

#[test]
fn a_disconnect_cancels_and_the_pages_return() {
    let server = Server::start("--max-num-seqs 2");
    for stream in [true, false] {
        let client = server.send(TEXT, &with(endless(stream), json!({"n": 5})));
        server.await_metric("requests_running", 2);
        server.await_metric("requests_waiting", 3);
        drop(client);
        for gauge in ["requests_waiting", "requests_running", "context_cache_used_pages"] {
            server.await_metric(gauge, 0);
        }
    }
    server.await_metric("answers_total{ending=\"cancelled\"}", 10);
}

#[test]
fn killing_a_session_ends_its_requests() {
    let server = Server::start("--max-num-seqs 1");
    let member = |stream| server.send(TEXT, &with(endless(stream), json!({"session_id": "a/b c"})));
    let mut running = Reply::from(member(true));
    // Until the first request runs, it is the one that waits.
    server.await_metric("requests_running", 1);
    let queued = member(false);
    server.await_metric("requests_waiting", 1);
    assert_eq!(server.ask("DELETE /v1/sessions/a%2Fb%20c").json()["deleted"], true);
    assert_eq!(running.events().last().unwrap()["error"]["code"], "cancelled");
    assert_eq!(Reply::from(queued).error(), (410, "cancelled".into()));
    server.await_metric("requests_sessions", 0);
}

#[test]
fn a_full_queue_is_a_429_until_there_is_room() {
    let server = Server::start("--max-num-seqs 1 --max-queued-requests 2");
    let mut replies = Vec::new();
    // One runs, the scheduler holds one more, and two wait in the queue.
    while replies.last().is_none_or(|reply: &Reply| reply.status == 200) {
        assert!(replies.len() <= 4);
        replies.push(server.post(TEXT, &endless(true)));
    }
    let refused = replies.pop().unwrap();
    assert!(refused.head.contains("retry-after: 1"));
    assert_eq!((refused.error(), server.ask("GET /health").status), ((429, "overloaded".into()), 200));
    drop(replies);
    server.await_metric("requests_waiting", 0);
    server.post(TEXT, &json!({"prompt": "a", "n": 2})).json();
    // No retry could make room for this one.
    assert_eq!(server.post(TEXT, &json!({"prompt": "a", "n": 3})).status, 400);
}

#[test]
fn idle_trickling_and_deaf_clients_hold_up_no_one_and_are_dropped() {
    let server = Server::start("--client-timeout 0.5");
    let deaf = server.send(TEXT, &with(endless(true), json!({"logprobs": 30, "n": 4})));
    let [mut idle, mut half_head, mut half_body] = [(); 3].map(|()| server.connect());
    write!(half_head, "POST {TEXT} HTTP/1.1\r\n").unwrap();
    write!(half_body, "POST {TEXT} HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: 9\r\n\r\n{{").unwrap();
    server.post(TEXT, &json!({"prompt": "a"})).json();

    assert_eq!(Reply::from(half_body).error(), (408, "timeout".into()));
    assert_eq!((idle.read(&mut [0]).unwrap(), half_head.read(&mut [0]).unwrap()), (0, 0));
    eventually("the deaf client is dropped", || server.ask("GET /metrics").text().contains("\"cancelled\"} 4"));
    drop(deaf);
}

#[test]
fn a_thousand_streams_are_open_at_once_under_a_low_file_limit() {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let model = model("qwen3-default");
    let mut command = command(model.path(), "--max-num-seqs 32");
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_NOFILE, 256, hard)?)) };
    let server = Server::spawn(&mut command, model).ready();

    let in_the_way = server.post(TEXT, &with(endless(true), json!({"n": 32})));
    let short = json!({"prompt": "a", "max_tokens": 3, "ignore_eos": true, "stream": true});
    let streams: Vec<_> = (0..1000).map(|_| server.send(TEXT, &short)).collect();
    server.await_metric("requests_waiting", 1000);
    drop(in_the_way);
    for stream in streams {
        assert_eq!(Reply::from(stream).events().last().unwrap()["choices"][0]["finish_reason"], "length");
    }
    assert_eq!(server.metric("time_to_first_token_seconds_count"), 1000.0);
}
