//! How a server starts and ends.

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use serde_json::json;

use crate::harness::{Reply, Server, TEXT, command, endless, eventually, model, signal, with};

#[test]
fn health_fails_while_the_model_loads() {
    for ranks in ["", "-n 2"] {
        // Reading the tokenizer blocks for ever.
        let model = model("qwen3-default");
        let path = model.path().join("tokenizer.json");
        std::fs::remove_file(&path).unwrap();
        nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
        let mut server = Server::spawn(&mut command(model.path(), ranks), model);
        assert_eq!(server.ask("GET /health").error(), (503, "loading".into()));
        assert_eq!(server.post(TEXT, &endless(false)).error(), (503, "loading".into()));
        signal(server.process.id(), Signal::SIGTERM);
        assert_eq!(server.wait().0, Some(0));
    }
}

#[test]
fn health_fails_while_a_rank_is_stopped() {
    let server = Server::start("-n 2 --stall-timeout 0.2");
    let (_client, rank) = (server.post(TEXT, &endless(true)), server.ranks()[1]);
    signal(rank, Signal::SIGSTOP);
    let mut failure = None;
    eventually("health fails", || {
        failure = Some(server.ask("GET /health")).filter(|reply| reply.status != 200);
        failure.is_some()
    });
    assert_eq!(failure.unwrap().error(), (503, "stalled".into()));
    signal(rank, Signal::SIGCONT);
    eventually("health returns", || server.ask("GET /health").status == 200);
}

#[test]
fn a_signal_drains_whoever_gets_it() {
    for (ranks, to_all, sent) in [(1, false, Signal::SIGINT), (2, false, Signal::SIGTERM), (2, true, Signal::SIGTERM)] {
        let mut server = Server::start(&format!("-n {ranks} --max-num-seqs 1"));
        let in_the_way = server.post(TEXT, &endless(true));
        let mut queued = server.post(TEXT, &with(endless(true), json!({"max_tokens": 20})));
        let _idle = server.connect();
        let others = if to_all { server.ranks() } else { Vec::new() };
        others.into_iter().chain([server.process.id()]).for_each(|pid| signal(pid, sent));

        server.await_line("finishing the open requests");
        assert_eq!(server.ask("GET /health").error(), (503, "shutting_down".into()));
        assert_eq!(server.post(TEXT, &endless(true)).error(), (503, "shutting_down".into()));
        drop(in_the_way);
        assert_eq!(queued.events().last().unwrap()["choices"][0]["finish_reason"], "length");
        assert_eq!(server.wait(), (Some(0), String::new()));
    }
}

#[test]
fn requests_that_outlast_the_drain_get_an_error() {
    let mut server = Server::start("--drain-timeout 0.1");
    let (whole, mut streamed) = (server.send(TEXT, &endless(false)), server.post(TEXT, &endless(true)));
    server.await_metric("requests_running", 2);
    signal(server.process.id(), Signal::SIGTERM);
    assert_eq!(streamed.events().last().unwrap()["error"]["code"], "shutting_down");
    assert_eq!(Reply::from(whole).error(), (503, "shutting_down".into()));
    assert_eq!(server.wait().0, Some(0));
}

#[test]
fn a_dead_rank_fails_the_open_requests_and_the_process() {
    let mut server = Server::start("-n 2");
    let (whole, mut streamed) = (server.send(TEXT, &endless(false)), server.post(TEXT, &endless(true)));
    server.await_metric("requests_running", 2);
    signal(server.ranks()[1], Signal::SIGKILL);
    assert_eq!(streamed.events().last().unwrap()["error"]["code"], "stopped");
    assert_eq!(Reply::from(whole).error(), (503, "stopped".into()));
    let (status, stderr) = server.wait();
    assert!(status == Some(137) && stderr.contains("rank 1"), "{status:?} {stderr}");
}
