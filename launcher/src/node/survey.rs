//! Runs this executable once on each host, to learn something of them all, even if some fail.

use nix::sys::resource::{Resource, setrlimit};

use super::{Route, connect, surroundings};
use crate::error::During;
use crate::wire::{Assignment, Event, Order, Source, Stream};
use crate::{Error, Fault, Host, Site, process};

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
        file_limit: None,
    })));
    orders.send(&Order::Start { master: None });
    let (mut printed, mut complaint, mut failure) = (Vec::new(), Vec::new(), None);
    events.pump(|event| match event {
        Event::Output { source: Source::Stdout, text, .. } => printed.extend(text),
        Event::Output { source: Source::Stderr, text, .. } => complaint.extend(text),
        Event::Failed { cause, .. } => failure = Some(cause),
        _ => {}
    })?;
    let Some(cause) = failure else { return Ok(String::from_utf8_lossy(&printed).into_owned()) };
    let said = String::from_utf8_lossy(&complaint).lines().map(|line| format!("\n  | {line}")).collect();
    Err(Error::Node { host: host.name.clone(), fault: Fault::Refused(format!("ran a check that {cause}")), said })
}
