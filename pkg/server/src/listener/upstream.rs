//! Connections from the listener to kube-apiserver.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use coracle_pki::{Authority, Credential};
use coracle_workflow::Cause;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::Error;

const CONNECT_DEADLINE: Duration = Duration::from_secs(30);
/// The most that is buffered for one stream whose reader has stalled.
const STREAM_WINDOW: u32 = 256 << 10;

/// Whether a connection carries the certificate that makes kube-apiserver believe identity headers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vouching {
    Yes,
    No,
}

pub struct Upstream {
    address: SocketAddr,
    // Each has a session cache of its own, so a resumed connection cannot inherit the other's certificate.
    vouching: TlsConnector,
    plain: TlsConnector,
}

impl Upstream {
    pub fn new(address: SocketAddr, server_ca: &Authority, front_proxy: &Credential) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(server_ca.certificates().iter().cloned());
        let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_root_certificates(roots);
        let (chain, key) = front_proxy.to_der()?;
        let vouching = Arc::new(builder.clone().with_client_auth_cert(chain, key)?).into();
        Ok(Self { address, vouching, plain: Arc::new(builder.with_no_client_auth()).into() })
    }

    async fn dial(&self, vouching: Vouching, protocol: &[u8]) -> Result<TokioIo<TlsStream<TcpStream>>, Cause> {
        let connector = if vouching == Vouching::Yes { &self.vouching } else { &self.plain };
        let dial = async {
            let stream = TcpStream::connect(self.address).await?;
            stream.set_nodelay(true)?;
            connector.with_alpn(vec![protocol.to_vec()]).connect(self.address.ip().into(), stream).await
        };
        Ok(TokioIo::new(tokio::time::timeout(CONNECT_DEADLINE, dial).await??))
    }

    /// The connection closes once the sender and its responses are dropped.
    pub async fn http1(&self, vouching: Vouching) -> Result<http1::SendRequest<Incoming>, Cause> {
        let (sender, connection) = http1::handshake(self.dial(vouching, b"http/1.1").await?).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(sender)
    }

    /// The connection closes once the senders and their responses are dropped.
    pub async fn http2(&self, vouching: Vouching) -> Result<http2::SendRequest<Incoming>, Cause> {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(STREAM_WINDOW)
            // Room for every stream's window, so that stalled watches cannot starve the rest.
            .initial_connection_window_size(STREAM_WINDOW * (super::session::MAX_STREAMS + 1))
            .max_header_list_size(super::session::MAX_HEADER_BYTES)
            .handshake(self.dial(vouching, b"h2").await?)
            .await?;
        tokio::spawn(connection);
        Ok(sender)
    }
}
