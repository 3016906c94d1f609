//! A tunnel is HTTP/2 the other way round: the side that was dialled sends CONNECT requests to the side that dialled.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{Dial, Duplex, Stream, proxy};

/// Both sides ask after this long a silence, which also keeps a NAT's mapping open.
const PING: Duration = Duration::from_secs(15);
const MAX_STREAMS: u32 = 256;
/// The most that is buffered for one stream whose reader has stalled. A connection has room for all of them.
const STREAM_WINDOW: u32 = 256 << 10;
/// A node has several while it knows a server by several names, or until a dead one is noticed.
const TUNNELS_PER_NAME: usize = 4;
const DIAL_DEADLINE: Duration = Duration::from_secs(20);
const REASON_BYTES: usize = 1024;

struct Tunnel {
    id: u64,
    sender: SendRequest<Empty<Bytes>>,
    _close: tokio_util::sync::DropGuard,
}

/// The tunnels that lead from this machine, by the name of their far end.
#[derive(Default)]
pub struct Hub {
    tunnels: Mutex<HashMap<String, Vec<Tunnel>>>,
    next_id: AtomicU64,
}

impl Hub {
    fn tunnels(&self) -> MutexGuard<'_, HashMap<String, Vec<Tunnel>>> {
        self.tunnels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lasts as long as the tunnel. The caller must have checked that the far end is `name`.
    pub async fn attach(&self, name: &str, stream: impl Duplex + 'static) -> hyper::Result<()> {
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS)
            .handshake(TokioIo::new(stream))
            .await?;
        let (id, displaced) = (self.next_id.fetch_add(1, Ordering::Relaxed), CancellationToken::new());
        {
            let mut all = self.tunnels();
            let tunnels = all.entry(name.to_owned()).or_default();
            tunnels.insert(0, Tunnel { id, sender, _close: displaced.clone().drop_guard() });
            tunnels.truncate(TUNNELS_PER_NAME);
        }
        let outcome = displaced.run_until_cancelled(connection).await;
        let mut all = self.tunnels();
        all.get_mut(name).into_iter().for_each(|tunnels| tunnels.retain(|tunnel| tunnel.id != id));
        if all.get(name).is_some_and(Vec::is_empty) {
            all.remove(name);
        }
        outcome.unwrap_or(Ok(()))
    }

    /// Asks the far end of the newest tunnel to `name` for a stream. `None` if there is no such tunnel.
    pub async fn dial(&self, name: &str, host: &str, port: u16) -> Option<Result<Stream, String>> {
        let mut sender = self.tunnels().get(name)?.first()?.sender.clone();
        let target = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let open = async {
            let response = sender.send_request(Request::connect(target).body(Empty::new())?).await?;
            if !response.status().is_success() {
                let reason = Limited::new(response.into_body(), REASON_BYTES).collect().await?.to_bytes();
                return Err(String::from_utf8_lossy(&reason).into());
            }
            Ok::<Stream, Box<dyn std::error::Error + Send + Sync>>(Box::new(TokioIo::new(
                hyper::upgrade::on(response).await?,
            )))
        };
        let opened = timeout(DIAL_DEADLINE, open).await.unwrap_or_else(|_| Err("it does not answer".into()));
        Some(opened.map_err(|error| format!("the tunnel to {name} gave no connection: {error}")))
    }
}

/// The side that dialled. It lasts as long as the tunnel, and dropping it ends every stream.
pub async fn serve_tunnel(stream: Stream, dial: Dial) -> hyper::Result<()> {
    let closing = CancellationToken::new();
    let _close_all = closing.clone().drop_guard();
    hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING)
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS)
        .serve_connection(
            TokioIo::new(stream),
            service_fn(move |request| proxy::answer(request, dial.clone(), closing.clone())),
        )
        .await
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn the_far_end_decides_what_is_reached_and_every_byte_arrives() {
        let dial: Dial = Arc::new(|host, port| {
            Box::pin(async move {
                let (near, mut far) = duplex(4096);
                tokio::spawn(async move { far.write_all(&vec![7; 3 << 20]).await });
                if (&*host, port) == ("fd00::1", 80) { Ok(Box::new(near) as Stream) } else { Err("not allowed".into()) }
            })
        });
        let ((near, far), hub) = (duplex(4096), Hub::default());
        let node = tokio::spawn(serve_tunnel(Box::new(far), dial));
        let use_it = async {
            while hub.dial("node", "x", 1).await.is_none() {
                tokio::task::yield_now().await;
            }
            assert!(hub.dial("node", "fd00::2", 80).await.unwrap().err().unwrap().ends_with("not allowed"));
            let mut received = Vec::new();
            hub.dial("node", "fd00::1", 80).await.unwrap().unwrap().read_to_end(&mut received).await.unwrap();
            assert_eq!(received.len(), 3 << 20);
            node.abort();
        };
        let _ = tokio::join!(hub.attach("node", Box::new(near)), use_it);
        assert!(hub.dial("node", "fd00::1", 80).await.is_none());
    }
}
