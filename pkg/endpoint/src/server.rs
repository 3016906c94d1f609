//! Accepts connections and speaks HTTP on them.

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures::future::BoxFuture;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use crate::calls::Calls;
use crate::routes::Routes;

/// The API server keeps a connection for each kind of resource. Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 8192;
const MAX_STREAMS: u32 = 4096;
/// Larger than a stream's 1 MiB, so that one stream that is not being read cannot block the others.
const CONNECTION_WINDOW: u32 = 4 << 20;
/// How long requests in flight get to finish after a stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(500);

pub(crate) type Stream = Either<UnixStream, Either<TcpStream, Box<TlsStream<TcpStream>>>>;

/// A connection that may still have its TLS handshake to do.
pub(crate) type Opening = BoxFuture<'static, io::Result<Stream>>;

/// Serves until `stop`. All connections are closed when this returns or is dropped.
pub(crate) async fn run<F>(accept: impl Fn() -> F, routes: Routes, stop: CancellationToken)
where
    F: Future<Output = io::Result<Opening>>,
{
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = stop.cancelled() => break,
            Some(_) = connections.join_next() => {}
            accepted = accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok(opening) => drop(connections.spawn(converse(opening, routes.clone(), stop.child_token()))),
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

/// There are no keep-alive pings: the kernel reports it when the other end goes.
async fn converse(opening: Opening, routes: Routes, stop: CancellationToken) {
    let stream = match opening.await {
        Ok(stream) => stream,
        Err(error) => return debug!(%error, "a datastore client failed its handshake"),
    };
    let (calls, executor) = Calls::new();
    let mut builder = auto::Builder::new(executor);
    builder.http1().timer(TokioTimer::new());
    builder
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        // A client that cancels many calls at once is not an attacker here.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .auto_date_header(false);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), routes));
    let serve = async {
        match stop.run_until_cancelled(connection.as_mut()).await {
            Some(result) => result,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    if let Err(error) = calls.beside(serve).await {
        debug!(%error, "datastore connection ended");
    }
}
