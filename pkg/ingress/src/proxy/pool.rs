//! One worker's connections to backends.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use coracle_pki::Trust;
use coracle_tunnel::Duplex;
use coracle_workflow::Cause;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::sys::socket::{setsockopt, sockopt};
use rustls::ClientConfig;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::KEEPALIVE;
use super::client::MAX_HEAD_BYTES;
use super::watchdog::Relayed;
use crate::table::Protocol;

/// It allows for one lost SYN. The address of a pod that is gone may not answer at all.
const CONNECT_DEADLINE: Duration = Duration::from_millis(2500);
/// Under the five seconds after which Node.js and Apache hang up, which would race with a request.
const IDLE_LIMIT: Duration = Duration::from_secs(4);
const MAX_IDLE_PER_ENDPOINT: usize = 256;

pub type Target = (SocketAddr, Protocol);

enum Sender {
    Http1(http1::SendRequest<Relayed>),
    Http2(http2::SendRequest<Relayed>),
}

pub struct Pool {
    /// The last to be used comes last. One of HTTP/2 stays here while it is in use.
    idle: Mutex<HashMap<Target, Vec<(Sender, Instant)>>>,
    /// For HTTP/1 and for HTTP/2. As with other controllers, an Ingress has no way to name a backend's CA.
    tls: [TlsConnector; 2],
}

/// The use of a connection. Dropping it closes one of HTTP/1 after its exchange.
pub struct Lease {
    pool: Arc<Pool>,
    target: Target,
    sender: Sender,
    pub is_reused: bool,
}

impl Lease {
    pub async fn send(
        &mut self,
        request: Request<Relayed>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Relayed>>> {
        match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2(sender) => sender.try_send_request(request).await,
        }
    }

    pub fn give_back(self) {
        if let Sender::Http1(_) = self.sender {
            self.pool.keep(self.target, self.sender);
        }
    }
}

async fn open(endpoint: SocketAddr, sources: &[IpAddr]) -> io::Result<TcpStream> {
    let socket = if endpoint.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    if let Some(source) = sources.iter().find(|source| source.is_ipv4() == endpoint.is_ipv4()) {
        // Otherwise all endpoints together would have one range of ports.
        setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
        // Without it, only a NetworkPolicy would not know us.
        let _ = socket.bind((*source, 0).into());
    }
    socket.connect(endpoint).await
}

impl Pool {
    pub fn new() -> Result<Self, Cause> {
        let plain = Trust::Anybody.client_config(None)?;
        let mut multiplexed = ClientConfig::clone(&plain);
        multiplexed.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self { idle: Mutex::default(), tls: [plain.into(), Arc::new(multiplexed).into()] })
    }

    fn idle(&self) -> MutexGuard<'_, HashMap<Target, Vec<(Sender, Instant)>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, target: Target, sender: Sender) {
        let mut idle = self.idle();
        let kept = idle.entry(target).or_default();
        if kept.len() < MAX_IDLE_PER_ENDPOINT {
            kept.push((sender, Instant::now()));
        }
    }

    fn take(&self, target: &Target) -> Option<Sender> {
        let mut idle = self.idle();
        let kept = idle.get_mut(target)?;
        loop {
            match kept.pop()? {
                (Sender::Http1(sender), since) if sender.is_ready() && since.elapsed() < IDLE_LIMIT => {
                    return Some(Sender::Http1(sender));
                }
                (Sender::Http2(sender), _) if !sender.is_closed() => {
                    kept.push((Sender::Http2(sender.clone()), Instant::now()));
                    return Some(Sender::Http2(sender));
                }
                _ => {}
            }
        }
    }

    /// Closes what has been idle for too long. Streams that are under way go on.
    pub fn sweep(&self) {
        self.idle().retain(|_, kept| {
            kept.retain(|(_, since)| since.elapsed() < IDLE_LIMIT);
            !kept.is_empty()
        });
    }

    pub fn reuse(self: &Arc<Self>, target: Target) -> Option<Lease> {
        Some(Lease { sender: self.take(&target)?, pool: self.clone(), target, is_reused: true })
    }

    pub async fn connect(self: &Arc<Self>, target: Target, sources: &[IpAddr]) -> Result<Lease, Cause> {
        let (endpoint, Protocol { is_http2, is_tls }) = target;
        let stream = timeout(CONNECT_DEADLINE, open(endpoint, sources)).await??;
        let stream: Box<dyn Duplex> = match is_tls {
            true => Box::new(
                timeout(KEEPALIVE, self.tls[usize::from(is_http2)].connect(endpoint.ip().into(), stream)).await??,
            ),
            false => Box::new(stream),
        };
        // A connection's task ends with its last sender and its last body.
        let sender = if is_http2 {
            let (sender, connection) =
                http2::Builder::new(TokioExecutor::new()).handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            self.keep(target, Sender::Http2(sender.clone()));
            Sender::Http2(sender)
        } else {
            let (sender, connection) =
                http1::Builder::new().max_buf_size(2 * MAX_HEAD_BYTES as usize).handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection.with_upgrades());
            Sender::Http1(sender)
        };
        Ok(Lease { pool: self.clone(), target, sender, is_reused: false })
    }

    /// Drops a connection of HTTP/2 that has failed a request, since it may be going away.
    pub fn forget(&self, target: &Target) {
        self.idle().remove(target);
    }
}
