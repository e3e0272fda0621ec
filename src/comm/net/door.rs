//! Making and accepting authenticated connections. Neither ever blocks a rank: both run on threads of their own.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::sys::signal::SigSet;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use super::address::{Address, Listeners};
use super::auth::Secret;
use crate::comm::error::{OrSystem, Result};
use crate::comm::wait::NAP;

/// How long a caller may be silent before it has proved itself, and how long an address may take to connect.
const PATIENCE: Duration = Duration::from_secs(20);
/// Beyond this many unproven callers the oldest is dropped, so strangers can't use up threads or descriptors.
const MAX_UNPROVEN: usize = 512;

/// Starts a thread that leaves signals to the program's own threads.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let body = || {
        let _ = SigSet::all().thread_block();
        body();
    };
    std::thread::Builder::new().name(format!("comm-{name}")).stack_size(256 << 10).spawn(body).map(drop)
}

fn configure(socket: &Socket, timeout: Duration) -> io::Result<()> {
    if socket.local_addr()?.as_socket().is_some() {
        socket.set_tcp_nodelay(true)?;
        // A firewall forgets a connection that an idle server leaves silent.
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(120)))?;
    }
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))
}

/// A rank's way in and out.
pub struct Door {
    secret: Secret,
    listeners: Listeners,
    timeout: Duration,
    closed: AtomicBool,
}

impl Door {
    pub fn new(secret: Secret, listeners: Listeners, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { secret, listeners, timeout, closed: AtomicBool::new(false) })
    }

    pub fn address(&self) -> &Address {
        &self.listeners.address
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    /// Refuses further callers, and says whether the door was open.
    pub fn close(&self) -> bool {
        let was_open = !self.closed.swap(true, Ordering::AcqRel);
        for listener in &self.listeners.sockets {
            let _ = listener.shutdown(Shutdown::Both);
        }
        was_open
    }

    /// Starts accepting. Each caller that proves itself is handed to `serve`, on a thread of its own.
    pub fn open(self: &Arc<Self>, serve: impl Fn(Socket) + Clone + Send + 'static) -> Result<()> {
        for listener in 0..self.listeners.sockets.len() {
            let (door, serve) = (self.clone(), serve.clone());
            spawn("accept", move || door.accept(listener, serve)).or_system("start a thread")?;
        }
        Ok(())
    }

    fn accept(self: Arc<Self>, listener: usize, serve: impl Fn(Socket) + Clone + Send + 'static) {
        let mut unproven = VecDeque::<Weak<Socket>>::new();
        while !self.is_closed() {
            let accepted = self.listeners.sockets[listener].accept();
            unproven.retain(|socket| socket.strong_count() > 0);
            let out_of_descriptors = accepted.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EMFILE));
            if (unproven.len() >= MAX_UNPROVEN || out_of_descriptors)
                && let Some(oldest) = unproven.pop_front().and_then(|socket| socket.upgrade())
            {
                let _ = oldest.shutdown(Shutdown::Both);
            }
            let Ok((socket, _)) = accepted else {
                std::thread::sleep(NAP);
                continue;
            };
            let (socket, door, serve) = (Arc::new(socket), self.clone(), serve.clone());
            unproven.push_back(Arc::downgrade(&socket));
            // Without a thread the connection closes, which its caller reports.
            let _ = spawn("link", move || door.admit(socket).into_iter().for_each(serve));
        }
    }

    fn admit(&self, socket: Arc<Socket>) -> Option<Socket> {
        configure(&socket, PATIENCE).ok()?;
        self.secret.answer(&socket, &self.address().name).ok()?;
        configure(&socket, self.timeout).ok()?;
        Arc::into_inner(socket)
    }

    /// Calls a rank on all of `routes` at once. The first that proves to be that rank is kept.
    pub fn call(&self, to: &Address, routes: Vec<SockAddr>) -> Result<Calling> {
        let (results, receiver) = mpsc::channel();
        let pending = routes.len();
        for route in routes {
            let (results, secret, name, timeout) = (results.clone(), self.secret.clone(), to.name, self.timeout);
            let attempt = move || {
                let socket = Socket::new(route.domain(), Type::STREAM, None)?;
                configure(&socket, timeout)?;
                match route.as_socket() {
                    Some(at) => socket
                        .connect_timeout(&route, PATIENCE.min(timeout))
                        .map_err(|error| io::Error::new(error.kind(), format!("{at}: {error}")))?,
                    None => socket.connect(&route)?,
                }
                secret.call(&socket, &name).map(|()| socket)
            };
            spawn("call", move || drop(results.send(attempt()))).or_system("start a thread")?;
        }
        Ok(Calling { results: receiver, pending, error: None })
    }
}

/// A call in progress.
pub struct Calling {
    results: Receiver<io::Result<Socket>>,
    pending: usize,
    error: Option<io::Error>,
}

impl Calling {
    /// Waits about `limit` for the outcome. If all routes fail, it is the first error that came from the rank's host.
    pub fn outcome(&mut self, limit: Duration) -> Option<io::Result<Socket>> {
        while self.pending > 0 {
            match self.results.recv_timeout(limit) {
                Ok(Ok(socket)) => return Some(Ok(socket)),
                Ok(Err(error)) if !self.error.as_ref().is_some_and(is_hang_up) => self.error = Some(error),
                Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => {}
                Err(RecvTimeoutError::Timeout) => return None,
            }
            self.pending -= 1;
        }
        Some(Err(self.error.take().unwrap_or_else(|| io::ErrorKind::NotConnected.into())))
    }

    pub fn finish(mut self) -> io::Result<Socket> {
        loop {
            if let Some(outcome) = self.outcome(PATIENCE) {
                return outcome;
            }
        }
    }
}

/// Whether an error means that the other end is gone, rather than out of reach.
pub fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::super::address::Reach;
    use super::super::socket::{read_array, write_all};
    use super::*;

    #[test]
    fn strangers_are_dropped_and_members_still_get_in() {
        let timeout = Duration::from_secs(60);
        let door = Door::new(Secret::random(), Listeners::bind(Reach::Interface("lo")).unwrap(), timeout);
        door.open(|socket| write_all(&socket, b"in").unwrap()).unwrap();
        let address = door.address();
        for route in [address.unix().unwrap(), address.routes(address).unwrap().remove(0)] {
            let connect = || {
                let socket = Socket::new(route.domain(), Type::STREAM, None).unwrap();
                socket.connect(&route).map(|()| socket).unwrap()
            };
            let (_silent, mut junk) = (connect(), connect());
            write_all(&junk, b"GET / HTTP/1.1\r\n\r\n").unwrap();
            assert_eq!(junk.read(&mut [0; 64]).unwrap_or(0), 0);

            let outsider = Door::new(Secret::random(), Listeners::bind(Reach::None).unwrap(), timeout);
            assert!(outsider.call(address, vec![route.clone()]).unwrap().finish().is_err());
            let member = door.call(address, vec![route]).unwrap().finish().unwrap();
            assert_eq!(&read_array(&member).unwrap(), b"in");
        }
        door.close();
    }
}
