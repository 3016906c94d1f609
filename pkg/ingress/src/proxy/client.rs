//! Clients' connections.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use coracle_pki::{Authority, OffsetDateTime, Profile, Role};
use coracle_tunnel::Duplex;
use coracle_workflow::Cause;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::pool::Pool;
use super::watchdog::Activity;
use super::{Routers, accept, forward};
use crate::table::Certificate;

const MAX_STREAMS: u32 = 250;
pub const MAX_HEAD_BYTES: u32 = 64 << 10;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

struct Certificates {
    routers: Routers,
    /// For a host that has none. No client trusts it.
    fallback: Option<Arc<CertifiedKey>>,
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Certificates")
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.routers.borrow().certificate(hello.server_name().unwrap_or_default()).or(self.fallback.as_ref()).cloned()
    }
}

pub fn acceptor(routers: Routers) -> Result<TlsAcceptor, Cause> {
    let now = OffsetDateTime::now_utc();
    let own =
        Authority::throwaway(Role::Server, now)?.issue(&Profile::server("Coracle's default certificate", []), now)?;
    let fallback = Certificate { hosts: Vec::new(), chain: own.cert, key: own.key }.parse();
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Certificates { routers, fallback }));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

pub struct Worker {
    pub routers: Routers,
    pub pool: Arc<Pool>,
    acceptor: TlsAcceptor,
    slots: Arc<Semaphore>,
}

/// One connection.
pub struct Client {
    pub worker: Arc<Worker>,
    pub address: IpAddr,
    /// The same, as a header's value.
    pub shown: http::HeaderValue,
    pub is_tls: bool,
    pub activity: Arc<Activity>,
    _slot: OwnedSemaphorePermit,
}

impl Worker {
    pub fn new(routers: Routers, acceptor: TlsAcceptor, slots: Arc<Semaphore>) -> Result<Arc<Self>, Cause> {
        Ok(Arc::new(Self { routers, pool: Pool::new()?.into(), acceptor, slots }))
    }

    /// `listeners` are the plain one and the one for TLS.
    pub async fn run(self: Arc<Self>, listeners: [std::net::TcpListener; 2]) -> io::Result<Infallible> {
        let [plain, secure] = listeners.map(TcpListener::from_std);
        let (plain, secure, mut sweeps) = (plain?, secure?, tokio::time::interval(SWEEP_INTERVAL));
        loop {
            let slot = self.slots.clone().acquire_owned().await.map_err(io::Error::other)?;
            let ((stream, address), is_tls) = tokio::select! {
                accepted = accept(&plain) => (accepted, false),
                accepted = accept(&secure) => (accepted, true),
                _ = sweeps.tick() => {
                    self.pool.sweep();
                    continue;
                }
            };
            let shown = address.to_string().try_into().map_err(io::Error::other)?;
            let client = Client { worker: self.clone(), address, shown, is_tls, activity: Arc::default(), _slot: slot };
            tokio::spawn(Arc::new(client).serve(stream));
            // The other workers get their turn at the queue.
            tokio::task::yield_now().await;
        }
    }
}

/// Whether a client without TLS opens with HTTP/2's preface, as gRPC's do. No method of HTTP/1 starts like it.
async fn speaks_http2(stream: &TcpStream) -> io::Result<bool> {
    let mut start = [0; 4];
    stream.peek(&mut start).await?;
    Ok(&start == b"PRI ")
}

impl Client {
    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let converse = async {
            if !self.is_tls {
                let is_http2 = speaks_http2(&stream).await?;
                return self.converse(Box::new(stream), is_http2).await;
            }
            // Boxed, so that a connection does not carry room for a handshake all its life.
            let stream = Box::pin(self.worker.acceptor.accept(stream)).await?;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            self.converse(Box::new(stream), is_http2).await
        };
        tokio::select! {
            biased;
            outcome = converse => if let Err(error) = outcome {
                debug!(client = %self.address, %error, "a connection failed");
            },
            () = self.activity.stalled() => debug!(client = %self.address, "closed a stalled connection"),
        }
    }

    async fn converse(self: &Arc<Self>, stream: Box<dyn Duplex>, is_http2: bool) -> Result<(), Cause> {
        let (client, stream) = (self.clone(), TokioIo::new(stream));
        let service = hyper::service::service_fn(move |request| forward::answer(client.clone(), request));
        if is_http2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD_BYTES);
            return Ok(Box::pin(builder.serve_connection(stream, service)).await?);
        }
        Ok(http1::Builder::new()
            .max_buf_size(MAX_HEAD_BYTES as usize)
            .serve_connection(stream, service)
            .with_upgrades()
            .await?)
    }
}
