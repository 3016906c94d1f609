//! A TCP port, with or without TLS. Whoever is let in can read every secret of the cluster.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::routes::Routes;
use crate::server::{self, Opening, Stream};
use crate::service::Service;
use crate::{Error, Monitor};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Finds clients that vanished, whose watches would otherwise stay for ever.
const KEEPALIVE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct ServerTls {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// With this, every client must show a certificate from it.
    pub client_ca: Option<PathBuf>,
}

fn unusable<E: ToString>(path: &Path) -> impl FnOnce(E) -> Error {
    move |problem| Error::Tls { path: path.to_owned(), problem: problem.to_string() }
}

fn load_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(unusable(path))
}

impl ServerTls {
    fn load(&self) -> Result<TlsAcceptor, Error> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let clients = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(load_certificates(path)?);
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                    .build()
                    .map_err(unusable(path))?
            }
        };
        let key = PrivateKeyDer::from_pem_file(&self.key).map_err(unusable(&self.key))?;
        let builder = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable(&self.cert))?;
        let config = builder.with_client_cert_verifier(clients).with_single_cert(load_certificates(&self.cert)?, key);
        let mut config = config.map_err(unusable(&self.cert))?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}

pub struct TcpEndpoint {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

impl TcpEndpoint {
    /// Listens at `address`, which is a host and a port. Clients that connect now wait for `serve`.
    pub async fn bind(address: &str, tls: Option<&ServerTls>) -> Result<Self, Error> {
        let tls = tls.map(ServerTls::load).transpose()?;
        let failed = |cause| Error::Port { address: address.to_owned(), cause };
        // Go's way of naming every address.
        let host = if address.starts_with(':') { "0.0.0.0" } else { "" };
        let listener = TcpListener::bind([host, address].concat()).await.map_err(failed)?;
        // Accepted connections inherit these.
        let socket = SockRef::from(&listener);
        socket
            .set_tcp_nodelay(true)
            .and_then(|()| socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE)))
            .map_err(failed)?;
        Ok(Self { address: listener.local_addr().map_err(failed)?, listener, tls })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    /// Serves the store until `stop`. Open streams then end with `server stopped`, and other calls get a second to finish.
    pub async fn serve(self, monitor: Monitor, stop: CancellationToken) {
        let service = Service::new(monitor.store.clone(), self.url(), stop.clone());
        server::run(|| self.accept(), Routes::new(Some(service), monitor), stop).await;
    }

    /// Serves only `/health` and `/metrics`, so that a scraper needs no certificate that opens the data.
    pub async fn serve_pages(self, monitor: Monitor, stop: CancellationToken) {
        server::run(|| self.accept(), Routes::new(None, monitor), stop).await;
    }

    async fn accept(&self) -> io::Result<Opening> {
        let (stream, tls) = (self.listener.accept().await?.0, self.tls.clone());
        let open = async move {
            Ok(Stream::Right(match tls {
                Some(tls) => Either::Right(Box::new(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??)),
                None => Either::Left(stream),
            }))
        };
        Ok(open.boxed())
    }
}
