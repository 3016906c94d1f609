//! Accepts connections and speaks HTTP/2 on them.

use std::pin::pin;
use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tracing::{debug, warn};

/// The API server keeps a connection for each kind of resource. Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 8192;
const MAX_STREAMS: u32 = 4096;
/// Larger than a stream's 1 MiB, so that one stream that is not being read cannot block the others.
const CONNECTION_WINDOW: u32 = 4 << 20;
/// How long requests in flight get to finish after a stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(500);

/// Serves until `stop`. All connections are closed when this returns or is dropped.
pub(crate) async fn run(listener: &UnixListener, routes: Routes, stop: CancellationToken) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = stop.cancelled() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(connections.spawn(converse(stream, routes.clone(), stop.child_token()))),
                // Usually a lack of file descriptors, which passes.
                Err(error) => {
                    warn!(%error, retry_in = ?ACCEPT_RETRY, "cannot accept a datastore connection");
                    stop.run_until_cancelled(sleep(ACCEPT_RETRY)).await;
                }
            },
        }
    }
    let drained = async { while connections.join_next().await.is_some() {} };
    if timeout(DRAIN_TIMEOUT, drained).await.is_err() {
        connections.shutdown().await;
    }
}

/// There are no keep-alive pings: the kernel reports it when the other end of a Unix socket goes.
async fn converse(stream: UnixStream, routes: Routes, stop: CancellationToken) {
    let connection = http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(MAX_STREAMS)
        // A client that cancels many calls at once is not an attacker here.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    let mut connection = pin!(connection);
    let result = match stop.run_until_cancelled(connection.as_mut()).await {
        Some(result) => result,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = result {
        debug!(%error, "datastore connection ended");
    }
}
