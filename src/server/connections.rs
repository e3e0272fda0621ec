//! Accepts connections, and ends those of clients that idle, trickle or stop reading.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::state::Shared;

/// Further connections wait to be accepted.
const MOST_CONNECTIONS: u64 = 16_384;
/// The open files that connections leave to the rest of the process.
const SPARE_FILES: u64 = 128;
const BACKLOG: u32 = 4096;
const MOST_HEAD_BYTES: usize = 64 << 10;
/// How long a closed connection goes on discarding what its client sends.
const LINGER: Duration = Duration::from_secs(2);

pub(super) fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let bound = socket.local_addr()?;
    Ok((socket.listen(BACKLOG)?, bound))
}

pub(super) async fn accept(listener: TcpListener, routes: Router, shared: Arc<Shared>) {
    let room = raise_file_limit().unwrap_or(1024).saturating_sub(SPARE_FILES).clamp(16, MOST_CONNECTIONS);
    let places = Arc::new(Semaphore::new(room as usize));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let conversation = converse(stream, routes.clone(), shared.clone());
                tokio::spawn(async move { drop((conversation.await, place)) });
            }
            // Without files or memory, accepting would fail again at once.
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

fn raise_file_limit() -> nix::Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard))
}

async fn converse(mut stream: TcpStream, routes: Router, shared: Arc<Shared>) -> io::Result<()> {
    let patience = shared.config.client_timeout;
    stream.set_nodelay(true)?;
    // The kernel ends the connection of a client that takes nothing for that long, or whose machine has gone.
    SockRef::from(&stream).set_tcp_user_timeout(Some(patience.min(Duration::from_millis(i32::MAX as u64))))?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(30)))?;
    {
        let mut closing = shared.closing.subscribe();
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(patience)
            .max_buf_size(MOST_HEAD_BYTES)
            .serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(routes));
        let mut connection = std::pin::pin!(connection);
        tokio::select! {
            _ = &mut connection => {}
            () = async { drop(closing.wait_for(|&closing| closing).await) } => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
    // Closing on unread input would reset the connection, and lose the refusal of a body that is still coming.
    stream.shutdown().await?;
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}
