//! Runs this executable once on each host, to learn something of them all, even if some fail.

use std::sync::mpsc::{self, RecvTimeoutError};

use nix::sys::resource::{Resource, setrlimit};

use super::{Route, connect, surroundings};
use crate::error::During;
use crate::wire::{Assignment, Event, Order, Source, Stream};
use crate::{Error, Fault, Host, Site, process};

/// How many node timeouts a check may take. Opening many idle GPUs is slow, and a faulty one may never open.
const PATIENCE: u32 = 4;

pub fn survey(site: &Site, hosts: &[Host], args: &[&str]) -> Vec<Result<String, Error>> {
    let before = process::raise_file_limit();
    let answers = std::thread::scope(|scope| {
        let start =
            |(host, route)| std::thread::Builder::new().spawn_scoped(scope, move || ask(site, host, route, args));
        let threads: Vec<_> = hosts.iter().zip(Route::to_all(site, hosts.iter())).map(start).collect();
        threads.into_iter().map(|thread| thread.during("start a thread")?.join().expect("it does not panic")).collect()
    });
    let _ = before.and_then(|(soft, hard)| setrlimit(Resource::RLIMIT_NOFILE, soft, hard));
    answers
}

fn ask(site: &Site, host: &Host, route: Route, args: &[&str]) -> Result<String, Error> {
    let (mut orders, events) = connect(site, host, route)?;
    orders.send(&Order::Prepare(Box::new(Assignment {
        job_id: "survey".into(),
        attempt: 0,
        program: None,
        args: args.iter().map(Into::into).collect(),
        surroundings: surroundings(site, host, route),
        n_ranks: 1,
        n_nodes: 1,
        node: 0,
        ranks: 0..1,
        leader_streams: [Stream::Usual; 3],
        leader_drains: false,
        file_limit: None,
    })));
    orders.send(&Order::Start { master: None });
    let (limit, (_is_waiting, waiter)) = (PATIENCE * site.node_timeout, mpsc::channel::<()>());
    let (tell_late, late) = mpsc::channel();
    process::start_thread(move || {
        if waiter.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            let _ = tell_late.send(());
        }
        drop(orders);
    })?;
    let (mut printed, mut complaint, mut failure) = (Vec::new(), Vec::new(), None);
    events.pump(|event| match event {
        Event::Output { source: Source::Stdout, text, .. } => printed.extend(text),
        Event::Output { source: Source::Stderr, text, .. } => complaint.extend(text),
        Event::Failed { cause, .. } => failure = Some(cause),
        _ => {}
    })?;
    let reason = match failure {
        Some(cause) => format!("ran a check that {cause}"),
        None if late.try_recv().is_ok() => {
            format!("has not finished a check in {limit:?}: see whether nvidia-smi hangs, or raise --node-timeout")
        }
        None => return Ok(String::from_utf8_lossy(&printed).into_owned()),
    };
    let said = String::from_utf8_lossy(&complaint).lines().map(|line| format!("\n  | {line}")).collect();
    Err(Error::Node { host: host.name.clone(), fault: Fault::Refused(reason), said })
}
