//! What the server refuses.

use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{CHAT, Reply, Server, TEXT, command, model, signal, with};

const JSON: &str = "content-type: application/json\r\n";

fn refusal(options: &str) -> (Option<i32>, String) {
    let model = model("qwen3-default");
    let run = command(model.path(), options).output().unwrap();
    (run.status.code(), String::from_utf8(run.stderr).unwrap())
}

#[test]
fn an_exposed_address_needs_a_key_and_a_taken_port_fails() {
    for (options, said) in [("--host 0.0.0.0", "--api-key"), ("--host :: -n 2", "--api-key"), ("--api-key=", "empty")] {
        let (status, stderr) = refusal(options);
        assert!(status == Some(2) && stderr.contains(said) && !stderr.contains("listening"), "{options}: {stderr}");
    }
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (status, stderr) = refusal(&format!("--port {}", taken.local_addr().unwrap().port()));
    assert!(status == Some(1) && stderr.contains("--port"), "{stderr}");
}

#[test]
fn the_key_guards_all_but_health_and_is_never_shown() {
    let model = model("qwen3-default");
    let mut command = command(model.path(), "-n 2 --log-level trace");
    let mut server = Server::spawn(command.env("RANKWISE_API_KEY", "sesame\r\n"), model).ready();
    let ask = |what: &str, key: &str| Reply::from(server.send_raw(what, &format!("authorization: {key}\r\n"), b""));
    for what in
        ["GET /v1/models", "GET /metrics", "POST /tokenize", "DELETE /v1/sessions/a", "GET /none", "GET /health/"]
    {
        assert_eq!(server.ask(what).error(), (401, "invalid_api_key".into()), "{what}");
    }
    for wrong in ["Bearer sesam", "Bearer sesame2", "Bearer", "sesame", "Basic sesame"] {
        assert_eq!(ask("GET /v1/models", wrong).status, 401, "{wrong}");
    }
    assert_eq!((server.ask("GET /health").status, ask("GET /v1/models", "bearer sesame").status), (200, 200));

    signal(server.process.id(), Signal::SIGTERM);
    assert!(!server.wait().1.contains("sesame"));
    let logs = server.model.path().join("rankwise");
    let search = std::process::Command::new("grep").args(["-rq", "sesame"]).arg(logs).status().unwrap();
    assert_eq!(search.code(), Some(1));
}

#[test]
fn a_web_page_cannot_drive_a_server_without_a_key() {
    let server = Server::start("");
    let status = |headers: &str| Reply::from(server.send_raw("POST /tokenize", headers, br#"{"prompt":"a"}"#)).status;
    assert_eq!((status(""), status("content-type: text/plain; x=application/json\r\n")), (415, 415));
    assert_eq!(status("content-type: Application/JSON; charset=utf-8\r\n"), 200);
    for (header, expected) in [
        ("origin: https://page.invalid", 403),
        ("origin: null", 403),
        ("host: page.invalid:8000", 403),
        ("host: localhost.page.invalid", 403),
        ("host: localhost:8000", 200),
        ("host: 127.0.0.1", 200),
        ("host: [::1]:8000", 200),
    ] {
        assert_eq!(status(&format!("{JSON}{header}\r\n")), expected, "{header}");
    }
}

#[test]
fn invalid_requests_cost_only_themselves_on_two_ranks() {
    let server = Server::start("-n 2 --max-model-len 600");
    let good = json!({"prompt": "a", "max_tokens": 500, "ignore_eos": true, "seed": 3});
    let beside = server.send(TEXT, &good);

    let text = |fields| (TEXT, with(json!({"prompt": "a"}), fields));
    let chat = |fields| (CHAT, with(json!({"messages": [{"role": "user", "content": "a"}]}), fields));
    let picture = |url| json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]);
    for (path, body) in [
        text(json!({"prompt": [99999]})),
        text(json!({"prompt": []})),
        text(json!({"prompt": ["a", 1]})),
        text(json!({"prompt": ["a", [99999]]})),
        text(json!({"prompt": vec!["a"; 1025]})),
        text(json!({"temperature": -1, "stream": true})),
        text(json!({"n": 0})),
        text(json!({"n": 129})),
        text(json!({"best_of": 2})),
        text(json!({"suffix": "b"})),
        text(json!({"model": 1})),
        text(json!({"max_tokens": 0})),
        text(json!({"logprobs": 51})),
        text(json!({"stop": "x".repeat(20_000)})),
        text(json!({"hidden_states": [0], "stream": true})),
        text(json!({"guided_regex": "("})),
        text(json!({"guided_grammar": "start: \"a\""})),
        text(json!({"prompt": vec!["a"; 1024], "max_tokens": 500, "logprobs": 50})),
        (CHAT, json!({"prompt": "a"})),
        chat(json!({"messages": []})),
        chat(json!({"echo": true, "logprobs": true})),
        chat(json!({"tools": [{"type": "function", "function": {"name": "f"}}]})),
        chat(json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "what"}}}})),
        chat(json!({"messages": picture("file:///picture.png")})),
        chat(json!({"messages": picture("data:image/png;base64,aGk=")})),
        ("/detokenize", json!({"tokens": [99999]})),
        ("/tokenize", json!({"prompt": "a".repeat(9 << 20)})),
    ] {
        let reply = server.post(path, &body);
        assert_eq!(reply.status, 400, "{body}");
        assert_eq!(reply.error().1, "invalid_request");
    }
    let raw = |body: &[u8]| Reply::from(server.send_raw(&format!("POST {TEXT}"), JSON, body));
    let nested = format!(r#"{{"prompt":"\\\"","metadata":{}{}}}"#, "[".repeat(64), "]".repeat(64));
    for (reply, status, code) in [
        (raw(b"{"), 400, "invalid_request"),
        (raw(b"{\"prompt\":\"\xff\"}"), 400, "invalid_request"),
        (raw(nested.as_bytes()), 400, "invalid_request"),
        (raw(format!("{{\"prompt\":[{}0]}}", "0,".repeat(1 << 20)).as_bytes()), 413, "request_too_large"),
        (raw(&vec![b' '; 33 << 20]), 413, "request_too_large"),
        (server.post(TEXT, &json!({"prompt": vec![5; 600]})), 400, "context_length_exceeded"),
        (server.post(TEXT, &json!({"prompt": "a", "model": "other"})), 404, "model_not_found"),
        (server.ask("GET /v1/models/other/name"), 404, "model_not_found"),
        (server.ask("DELETE /v1/sessions/none"), 404, "session_not_found"),
        (server.ask("DELETE /v1/sessions/%ff"), 400, "invalid_request"),
        (server.ask("GET /chat/completions"), 404, "not_found"),
        (server.ask("GET /v1/completions"), 405, "method_not_allowed"),
    ] {
        assert_eq!(reply.error(), (status, code.into()));
    }
    // Brackets in a string are not nesting, and a BOM is not JSON's concern.
    raw(format!("\u{feff}{}", json!({"prompt": format!("\\\"{}", "[".repeat(99))})).as_bytes()).json();
    assert_eq!(Reply::from(beside).json()["choices"], server.post(TEXT, &good).json()["choices"]);
}

#[test]
fn a_schema_that_outgrows_memory_costs_only_itself() {
    // A keyword beside `$ref` makes the compiler copy what it refers to, so each level doubles.
    let mut levels = json!({"0": {"type": "null"}});
    for level in 1..40 {
        let below = json!({"type": ["object", "null"], "$ref": format!("#/$defs/{}", level - 1)});
        levels[level.to_string()] = json!({"type": "object", "properties": {"a": below, "b": below}});
    }
    let server = Server::start("");
    let ask = |top| server.post(TEXT, &json!({"prompt": "a", "guided_json": {"$defs": levels, "$ref": top}}));
    let refusal = ask("#/$defs/39");
    assert_eq!(refusal.status, 400);
    assert!(refusal.text().contains("compiling it takes more than"));
    assert_eq!(ask("#/$defs/0").json()["choices"][0]["text"].as_str().unwrap().trim(), "null");
}

#[test]
fn a_chunked_body_has_the_same_limit() {
    let (server, chunk) = (Server::start(""), format!("100000\r\n{}\r\n", " ".repeat(1 << 20)));
    let mut stream = server.connect();
    write!(stream, "POST {TEXT} HTTP/1.1\r\n{JSON}transfer-encoding: chunked\r\n\r\n{}", chunk.repeat(33)).unwrap();
    assert_eq!(Reply::from(stream).error(), (413, "request_too_large".into()));
}
