//! The proxy's process.
//!
//! Each worker is a thread with a runtime and a pool of its own, so a request never crosses threads. The main thread
//! takes tables and serves the metrics.

mod client;
mod forward;
mod headers;
mod metrics;
mod pool;
mod router;
mod watchdog;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use coracle_host::{files, privileges};
use coracle_workflow::Cause;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{Semaphore, watch};
use tracing::{debug, warn};

use self::client::Worker;
use self::metrics::Metrics;
use self::router::Router;
use crate::{HTTP_PORT, HTTPS_PORT, METRICS_PORT, USER};

const MAX_WORKERS: usize = 4;
const MAX_CONNECTIONS: usize = 16_384;
const MAX_TABLE_BYTES: u32 = 256 << 20;
const BACKLOG: i32 = 4096;
/// How long a silent peer has before the kernel asks whether it is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

type Routers = watch::Receiver<Arc<Router>>;

/// On every address of both families. Accepted connections inherit its options.
fn listen(port: u16) -> io::Result<std::net::TcpListener> {
    let (socket, any) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) => socket.set_only_v6(false).map(|()| (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED)))?,
        Err(_) => (Socket::new(Domain::IPV4, Type::STREAM, None)?, Ipv4Addr::UNSPECIFIED.into()),
    };
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    socket.bind(&SocketAddr::new(any, port).into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// An error concerns one connection, or is a shortage that will pass.
async fn accept(listener: &TcpListener) -> (TcpStream, IpAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => return (stream, peer.ip().to_canonical()),
            Err(error) => debug!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(PAUSE_AFTER_ERROR).await;
    }
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// The proxy's main. It must be called before any thread exists, and serves until the process is ended.
pub fn serve(socket: &Path, node: &str) -> Result<(), Cause> {
    let open = |port| listen(port).map_err(|error| format!("cannot listen on port {port}: {error}; free it"));
    let (plain, secure) = (open(HTTP_PORT)?, open(HTTPS_PORT)?);
    let scraped = open(METRICS_PORT).inspect_err(|error| warn!(error, "the ingress has no metrics")).ok();
    files::ensure_absent(socket)?;
    let control = std::os::unix::net::UnixListener::bind(socket)?;
    control.set_nonblocking(true)?;
    std::env::set_current_dir("/")?;
    privileges::give_up_root(USER)?;

    runtime()?.block_on(async {
        let (control, metrics) = (UnixListener::from_std(control)?, Arc::new(Metrics::default()));
        // Until the first table, clients wait in the kernel's queue.
        let (first, mut _line) = receive(&control, node, &metrics).await?;
        let (routers, slots) = (watch::Sender::new(first), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let acceptor = client::acceptor(routers.subscribe())?;
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS) {
            let worker = Worker::new(routers.subscribe(), acceptor.clone(), slots.clone())?;
            let (runtime, listeners) = (runtime()?, [plain.try_clone()?, secure.try_clone()?]);
            std::thread::Builder::new().name("worker".into()).spawn(move || {
                let Err(error) = runtime.block_on(worker.run(listeners));
                warn!(%error, "a worker has failed");
                std::process::exit(1)
            })?;
        }
        if let Some(listener) = scraped {
            tokio::spawn(metrics.clone().serve(TcpListener::from_std(listener)?, routers.subscribe()));
        }
        loop {
            let (router, line) = receive(&control, node, &metrics).await?;
            routers.send_replace(router);
            // The keeper learns of our end by this connection's.
            _line = line;
        }
    })
}

/// A table comes as its length and its JSON, and one byte acknowledges it.
async fn receive(control: &UnixListener, node: &str, metrics: &Metrics) -> io::Result<(Arc<Router>, UnixStream)> {
    loop {
        let (mut line, _) = control.accept().await?;
        let Some(length) = line.read_u32().await.ok().filter(|length| *length <= MAX_TABLE_BYTES) else { continue };
        let mut json = vec![0; length as usize];
        if line.read_exact(&mut json).await.is_ok()
            && let Ok(table) = serde_json::from_slice(&json)
        {
            let router = Router::new(table, node, metrics);
            let _ = line.write_u8(0).await;
            return Ok((router.into(), line));
        }
    }
}

#[cfg(test)]
mod tests;
