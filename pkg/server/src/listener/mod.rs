//! The one public port. It ends TLS, answers `/ping`, `/cacerts` and the desk's paths, and passes the rest to kube-apiserver.

mod headers;
mod own_paths;
mod session;
mod tls;
mod upstream;

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use coracle_host::ports::PortInUse;
use coracle_pki::{Authorities, ClientTrust, Role};
pub use headers::{EXTRA_PREFIX, GROUP_HEADER, UID_HEADER, USER_HEADER};
use socket2::{Domain, Socket, TcpKeepalive, Type};
pub use tls::TlsPolicy;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::upstream::Upstream;
use crate::{Desk, Error, Identities};

/// Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 8192;
const BACKLOG: i32 = 1024;
/// Finds peers that vanished, which matters for streams that are silent by nature.
const KEEPALIVE: Duration = Duration::from_secs(120);
/// The pause after a failed accept, which usually means that descriptors ran out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What all connections share.
pub struct Front {
    acceptor: TlsAcceptor,
    trust: Arc<ClientTrust>,
    upstream: Upstream,
    server_ca: Bytes,
    api_is_ready: AtomicBool,
    desk: Desk,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ApiState {
    /// Callers get 503, since a starting kube-apiserver would deny what it will later allow.
    Starting,
    Ready,
}

impl Front {
    pub fn new(
        policy: &TlsPolicy,
        authorities: &Authorities,
        identities: &Identities,
        api_server: SocketAddr,
        desk: Desk,
    ) -> Result<Arc<Self>, Error> {
        let (server_ca, trust) =
            (authorities.get(Role::Server), Arc::new(ClientTrust::new(authorities.get(Role::Client))?));
        Ok(Arc::new(Self {
            acceptor: policy.acceptor(&identities.listener, trust.clone())?,
            upstream: Upstream::new(api_server, server_ca, &identities.front_proxy)?,
            server_ca: Bytes::copy_from_slice(server_ca.pem().as_bytes()),
            api_is_ready: AtomicBool::new(false),
            trust,
            desk,
        }))
    }

    pub fn set_api(&self, state: ApiState) {
        self.api_is_ready.store(state == ApiState::Ready, Ordering::Relaxed);
    }
}

pub struct Listener(TcpListener);

impl Listener {
    /// Connections queue up from now on. `None` is every address, of both families where the kernel has both.
    pub fn bind(address: Option<IpAddr>, port: u16) -> Result<Self, Error> {
        let has_ipv6 = Socket::new(Domain::IPV6, Type::STREAM, None).is_ok();
        let everywhere = if has_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let address = SocketAddr::new(address.unwrap_or(everywhere), port);
        listen(address).map(Self).map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => {
                PortInUse { port, user: "the API", otherwise: "choose another with --https-listen-port" }.into()
            }
            _ => Error::Listen { address, cause },
        })
    }

    /// Serves until it is dropped, which ends every connection.
    pub async fn run(self, front: Arc<Front>) -> Infallible {
        let (slots, closing) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), CancellationToken::new());
        let _close_all = closing.drop_guard_ref();
        loop {
            let slot = slots.clone().acquire_owned().await.expect("the semaphore is never closed");
            match self.0.accept().await {
                Ok((stream, peer)) => {
                    let session =
                        session::serve(front.clone(), stream, peer.ip().to_canonical(), slot, closing.clone());
                    tokio::spawn(closing.clone().run_until_cancelled_owned(session));
                }
                Err(error) => {
                    debug!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

/// Accepted connections inherit the options.
fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
