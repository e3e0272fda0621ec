//! The launcher's end of one node: starting its agent, and the streams of orders to it and events from it.

mod events;
mod route;
mod survey;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};

pub use self::events::Events;
pub use self::route::Route;
pub use self::survey::survey;
use crate::wire::{self, Order, Surroundings};
use crate::{Error, Fault, Host, Site, process};

/// The starts of the names of the variables that follow a job to other nodes.
const FORWARDED: [&str; 6] = ["NCCL_", "GLOO_", "HF_", "RANKWISE_", "LD_LIBRARY_PATH", "RUST_BACKTRACE"];

/// What `--interface` sets besides `RANKWISE_INTERFACE`, unless the user has.
const INTERFACE_VARIABLES: [&str; 2] = ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"];

/// Starts the agent of `host`, without waiting for it. The calling thread must outlive the agent.
pub fn connect(site: &Site, host: &Host, route: Route) -> Result<(Orders, Events), Error> {
    let refused = |reason| Error::Node { host: host.name.clone(), fault: Fault::Refused(reason), said: String::new() };
    let mut command = route.command(site, host).map_err(|error| refused(format!("cannot start: {error}")))?;
    let program = command.get_program().to_string_lossy().into_owned();
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let patience = (route != Route::Local).then_some(site.node_timeout);
    if patience.is_some() {
        // The terminal's signals are the launcher's to pass on, and must not end the connection.
        // SAFETY: these are only system calls, which are safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().and_then(|_| SigSet::empty().thread_set_mask())?)) };
        command.stderr(Stdio::piped());
    }
    if route == Route::Ssh {
        // While it connects, ssh would not notice that its streams have closed.
        // SAFETY: as above.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)) };
    }
    let mut child =
        command.spawn().map_err(|error| refused(format!("needs `{program}`, which cannot run: {error}")))?;
    let pipe = child.stdin.take().expect("it is piped");
    let way = match patience {
        None => Way::Direct(pipe),
        Some(patience) => {
            let (queue, frames) = mpsc::channel();
            process::start_thread(move || write_frames(pipe, &frames, wire::beat_interval(patience)))?;
            Way::Queued(queue)
        }
    };
    let ending = Arc::new(AtomicBool::new(false));
    let events = Events::new(host.name.clone(), program, child, patience, ending.clone());
    Ok((Orders { way, ending }, events))
}

/// What the ranks on `host` are to find around them.
pub fn surroundings(site: &Site, host: &Host, route: Route) -> Surroundings {
    let is_remote = route != Route::Local;
    let mut env: Vec<(OsString, OsString)> = Vec::new();
    if is_remote {
        let is_forwarded = |name: &OsString| FORWARDED.iter().any(|it| name.as_bytes().starts_with(it.as_bytes()));
        env.extend(std::env::vars_os().filter(|(name, _)| is_forwarded(name)));
    }
    if let Some(interface) = &site.interface {
        let unset = INTERFACE_VARIABLES.into_iter().filter(|name| std::env::var_os(name).is_none());
        env.extend(unset.chain(["RANKWISE_INTERFACE"]).map(|name| (name.into(), interface.into())));
    }
    env.extend(site.env.iter().cloned());
    let directory = is_remote.then(std::env::current_dir).and_then(Result::ok).map(OsString::from);
    Surroundings { env, directory, gpus: host.gpus.clone(), patience: is_remote.then_some(site.node_timeout) }
}

/// The stream to an agent. Dropping it orders the end of the node's ranks.
pub struct Orders {
    way: Way,
    ending: Arc<AtomicBool>,
}

enum Way {
    Direct(ChildStdin),
    /// To a thread, as a dead link may block a write. A frame's sender is dropped once it is written.
    Queued(Sender<(Vec<u8>, Sender<()>)>),
}

impl Orders {
    /// Sends an order. The receiver disconnects once the order has left this process.
    ///
    /// An agent that is gone is noticed by the end of its events, not here.
    pub fn send(&mut self, order: &Order) -> Receiver<()> {
        let (frame, (unsent, receipt)) = (wire::frame(order), mpsc::channel());
        match &mut self.way {
            Way::Direct(pipe) => drop(pipe.write_all(&frame)),
            Way::Queued(queue) => drop(queue.send((frame, unsent))),
        }
        receipt
    }
}

impl Drop for Orders {
    fn drop(&mut self) {
        self.ending.store(true, Ordering::SeqCst);
    }
}

fn write_frames(mut pipe: ChildStdin, frames: &Receiver<(Vec<u8>, Sender<()>)>, beat: Duration) {
    loop {
        let written = match frames.recv_timeout(beat) {
            Ok((frame, _unsent)) => pipe.write_all(&frame),
            Err(RecvTimeoutError::Timeout) => pipe.write_all(&wire::frame(&Order::Beat)),
            Err(RecvTimeoutError::Disconnected) => return,
        };
        if written.is_err() {
            return;
        }
    }
}
