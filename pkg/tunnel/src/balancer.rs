//! Spreads the connections to a local port over the backends that are healthy.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream, ToSocketAddrs};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::proxy::ACCEPT_PAUSE;
use crate::splice;

/// Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 4096;
/// While there is another backend to try, and for the last.
const CONNECT: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Backend {
    address: String,
    /// Ends its connections, whose clients would otherwise wait for their own timeouts.
    lost: CancellationToken,
}

pub type Backends = watch::Receiver<Vec<Backend>>;

/// What is known of the backends' health.
#[derive(Default)]
pub struct Pool {
    tokens: BTreeMap<String, CancellationToken>,
    usable: watch::Sender<Vec<Backend>>,
}

impl Pool {
    pub fn backends(&self) -> Backends {
        self.usable.subscribe()
    }

    /// `health` has each backend's `HOST:PORT`. While none is healthy, all stay in use: the fault may be the checker's.
    pub fn update(&mut self, health: &BTreeMap<String, bool>) {
        let any_is_healthy = health.values().any(|&is_healthy| is_healthy);
        let is_usable = |address: &String| health.get(address).is_some_and(|&is_healthy| is_healthy || !any_is_healthy);
        self.tokens.extract_if(.., |address, _| !is_usable(address)).for_each(|(_, lost)| lost.cancel());
        let backend = |address: &String| Backend {
            address: address.clone(),
            lost: self.tokens.entry(address.clone()).or_default().clone(),
        };
        self.usable.send_replace(health.keys().filter(|address| is_usable(address)).map(backend).collect());
    }
}

pub(crate) async fn connect(address: impl ToSocketAddrs, limit: Duration) -> io::Result<TcpStream> {
    let stream = timeout(limit, TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(stream)
}

pub struct Balancer(TcpListener);

impl Balancer {
    /// On loopback.
    pub async fn bind(port: u16) -> io::Result<Self> {
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map(Self)
    }

    /// Serves until it is dropped, which ends every connection.
    pub async fn run(self, backends: Backends) -> Infallible {
        let (mut connections, mut turn) = (JoinSet::new(), fastrand::usize(..));
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = self.0.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((client, _)) => {
                        turn = turn.wrapping_add(1);
                        connections.spawn(relay(client, backends.borrow().clone(), turn));
                    }
                    Err(_) => sleep(ACCEPT_PAUSE).await,
                },
            }
        }
    }
}

async fn relay(client: TcpStream, mut candidates: Vec<Backend>, turn: usize) {
    let _ = client.set_nodelay(true);
    let first = turn.checked_rem(candidates.len()).unwrap_or(0);
    candidates.rotate_left(first);
    while let Some(Backend { address, lost }) = candidates.pop() {
        let limit = if candidates.is_empty() { CONNECT.1 } else { CONNECT.0 };
        if let Some(Ok(server)) = lost.run_until_cancelled(connect(&address, limit)).await {
            lost.run_until_cancelled(splice(client, server)).await;
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_backend_loses_its_connections_only_once_another_is_healthy() {
        let [a, b] = [Balancer::bind(0).await.unwrap().0, Balancer::bind(0).await.unwrap().0];
        let names = [&a, &b].map(|listener| listener.local_addr().unwrap().to_string());
        let (mut pool, balancer) = (Pool::default(), Balancer::bind(0).await.unwrap());
        let address = balancer.0.local_addr().unwrap();
        tokio::spawn(balancer.run(pool.backends()));
        let mut report = |health: [bool; 2]| pool.update(&names.clone().into_iter().zip(health).collect());

        report([true, false]);
        let mut client = TcpStream::connect(address).await.unwrap();
        let mut served = a.accept().await.unwrap().0;
        report([false, false]);
        served.write_u8(7).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), 7);

        report([false, true]);
        assert!(client.read_u8().await.is_err());
        let _client = TcpStream::connect(address).await.unwrap();
        b.accept().await.unwrap();
    }
}
