//! One caller's connection.
//!
//! It gets a connection to kube-apiserver of its own, in its own protocol. Callers never share one: kube-apiserver
//! closes an HTTP/2 connection after a 401, limits the streams on each, and takes over one that asks for an upgrade.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use coracle_pki::{Caller, Identity, OffsetDateTime};
use coracle_tunnel::hop;
use coracle_workflow::Cause;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::server::conn as server;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, OwnedSemaphorePermit};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::upstream::Vouching;
use super::{Front, headers};

pub const MAX_STREAMS: u32 = 250;
pub const MAX_HEADER_BYTES: u32 = 64 << 10;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(15);
/// How long an HTTP/1 connection may take to send a request's head, idle time included.
const HEAD_DEADLINE: Duration = Duration::from_secs(90);

/// How long a caller may hold a connection without being known. It outlasts the API server's own limit on a request.
const STRANGER_DEADLINE: Duration = Duration::from_secs(75);

pub type Reply = Response<Either<Incoming, Full<Bytes>>>;

struct Session {
    front: Arc<Front>,
    peer: IpAddr,
    caller: Caller,
    /// Who the caller was, if its certificate has ended. That counts only towards renewing a node's.
    lapsed: Option<Identity>,
    http1: Mutex<Option<(Vouching, http1::SendRequest<Incoming>)>>,
    http2: Mutex<Option<(Vouching, http2::SendRequest<Incoming>)>>,
    /// Cancelled once the caller is known, by a certificate or by credentials that the API server accepted.
    known: CancellationToken,
    closing: CancellationToken,
    _slot: OwnedSemaphorePermit,
}

enum Failure {
    /// kube-apiserver has not seen the request, so the caller may repeat it.
    Unsent(Cause),
    Lost(hyper::Error),
}

impl From<TrySendError<Request<Incoming>>> for Failure {
    fn from(error: TrySendError<Request<Incoming>>) -> Self {
        if error.message().is_some() { Self::Unsent(error.into_error().into()) } else { Self::Lost(error.into_error()) }
    }
}

pub async fn serve(
    front: Arc<Front>,
    stream: TcpStream,
    peer: IpAddr,
    slot: OwnedSemaphorePermit,
    closing: CancellationToken,
) {
    let known = CancellationToken::new();
    let converse = async {
        let stream = tokio::time::timeout(HANDSHAKE_DEADLINE, front.acceptor.accept(stream)).await??;
        let tls = stream.get_ref().1;
        let is_http2 = tls.alpn_protocol() == Some(b"h2");
        let (chain, now) = (tls.peer_certificates().unwrap_or_default(), OffsetDateTime::now_utc());
        let caller = front.trust.identify(chain, now);
        let lapsed = (caller == Caller::Uncertified).then(|| front.trust.identify_lapsed(chain, now)).flatten();
        let (http1, http2) = Default::default();
        if matches!(caller, Caller::Certified(_)) {
            known.cancel();
        }
        let session =
            Arc::new(Session { front, peer, caller, lapsed, http1, http2, known: known.clone(), closing, _slot: slot });
        let service = hyper::service::service_fn(move |request| session.clone().answer(request));
        if is_http2 {
            let mut builder = server::http2::Builder::new(TokioExecutor::new());
            builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEADER_BYTES);
            builder.serve_connection(TokioIo::new(stream), service).await?;
        } else {
            let mut builder = server::http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(HEAD_DEADLINE).max_buf_size(MAX_HEADER_BYTES as usize);
            builder.title_case_headers(true).serve_connection(TokioIo::new(stream), service).with_upgrades().await?;
        }
        Ok::<(), Cause>(())
    };
    tokio::select! {
        Err(_) = tokio::time::timeout(STRANGER_DEADLINE, known.cancelled()) => debug!(%peer, "closed a stranger's connection"),
        outcome = converse => if let Err(error) = outcome {
            debug!(%peer, %error, "a connection failed");
        },
    }
}

impl Session {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Reply, Infallible> {
        Ok(match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/ping") => reply(StatusCode::OK, "text/plain", "pong".into()),
            (&Method::GET | &Method::HEAD, "/cacerts") => {
                reply(StatusCode::OK, "text/plain", self.front.server_ca.clone())
            }
            (_, path) if path.starts_with(coracle_join::protocol::PREFIX) => {
                let caller = self.identity().or(self.lapsed.as_ref().filter(|_| path == coracle_join::protocol::NODE));
                super::own_paths::answer(&self.front, self.peer, caller, request, &self.closing).await
            }
            (&Method::CONNECT, _) => refusal(StatusCode::METHOD_NOT_ALLOWED, "this server is not a proxy"),
            _ if !self.front.api_is_ready.load(Ordering::Relaxed) => unavailable("the API server is starting"),
            _ => self.forward(request).await.unwrap_or_else(|failure| match failure {
                Failure::Unsent(error) => {
                    debug!(%error, "cannot reach kube-apiserver");
                    unavailable("the API server is not running at the moment")
                }
                Failure::Lost(error) => {
                    debug!(%error, "kube-apiserver did not answer");
                    refusal(StatusCode::BAD_GATEWAY, "the API server did not answer; the request may have taken effect")
                }
            }),
        })
    }

    /// A connection can outlive its certificate.
    fn identity(&self) -> Option<&Identity> {
        let Caller::Certified(identity) = &self.caller else { return None };
        Some(identity).filter(|who| OffsetDateTime::now_utc() <= who.expires)
    }

    async fn forward(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Reply, Failure> {
        let unrepresentable = || {
            let message = "the client certificate's subject has empty, padded or unprintable parts; issue another";
            Ok(refusal(StatusCode::UNAUTHORIZED, message))
        };
        if self.caller == Caller::Unrepresentable {
            return unrepresentable();
        }
        let identity = self.identity();
        let vouching = if identity.is_some() { Vouching::Yes } else { Vouching::No };
        if headers::rewrite(request.headers_mut(), self.peer, identity).is_err() {
            return unrepresentable();
        }
        let has_credentials = identity.is_some() || request.headers().contains_key(AUTHORIZATION);
        let mut response = match request.version() {
            Version::HTTP_2 => self.send_http2(request, vouching).await?,
            _ if hop::upgrade(request.headers()).is_some() => self.clone().upgrade(request, vouching).await?,
            _ => self.send_http1(request, vouching).await?,
        };
        if has_credentials && response.status() != StatusCode::UNAUTHORIZED {
            self.known.cancel();
        } else {
            // kube-apiserver is about to close its connection, and the next request must not race with that.
            self.http2.lock().await.take();
        }
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            hop::strip(response.headers_mut());
        }
        Ok(response.map(Either::Left))
    }

    async fn send_http1(&self, request: Request<Incoming>, vouching: Vouching) -> Result<Response<Incoming>, Failure> {
        let mut kept = self.http1.lock().await;
        let mut reusable = kept.take().filter(|(was, _)| *was == vouching).map(|(_, sender)| sender);
        if let Some(sender) = &mut reusable
            && sender.ready().await.is_err()
        {
            reusable = None;
        }
        let sender = match reusable {
            Some(sender) => sender,
            None => self.front.upstream.http1(vouching).await.map_err(Failure::Unsent)?,
        };
        Ok(kept.insert((vouching, sender)).1.try_send_request(request).await?)
    }

    async fn send_http2(&self, request: Request<Incoming>, vouching: Vouching) -> Result<Response<Incoming>, Failure> {
        let mut sender = {
            let mut kept = self.http2.lock().await;
            match kept.as_ref().filter(|(was, sender)| *was == vouching && !sender.is_closed()) {
                Some((_, sender)) => sender.clone(),
                None => kept
                    .insert((vouching, self.front.upstream.http2(vouching).await.map_err(Failure::Unsent)?))
                    .1
                    .clone(),
            }
        };
        let response = sender.try_send_request(request).await;
        if response.is_err() {
            self.http2.lock().await.take();
        }
        Ok(response?)
    }

    /// Joins the two connections, but only after a 101. After any other answer the upstream one is dropped: it may by
    /// then lead to a kubelet, with kube-apiserver's own rights (CVE-2018-1002105).
    async fn upgrade(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        vouching: Vouching,
    ) -> Result<Response<Incoming>, Failure> {
        let caller = hyper::upgrade::on(&mut request);
        let mut sender = self.front.upstream.http1(vouching).await.map_err(Failure::Unsent)?;
        let mut response = sender.try_send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let api_server = hyper::upgrade::on(&mut response);
            tokio::spawn(self.closing.clone().run_until_cancelled_owned(async move {
                // It holds the connection's slot.
                let _session = self;
                if let Ok((caller, api_server)) = tokio::try_join!(caller, api_server) {
                    coracle_tunnel::splice(TokioIo::new(caller), TokioIo::new(api_server)).await;
                }
            }));
        }
        Ok(response)
    }
}

pub fn reply(status: StatusCode, content_type: &'static str, body: Bytes) -> Reply {
    let mut reply = Response::new(Either::Right(Full::new(body)));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

pub fn refusal(status: StatusCode, message: &str) -> Reply {
    reply(status, "application/json", coracle_api::failure(status, message).to_string().into())
}

/// With this header, Kubernetes's clients try again by themselves.
fn unavailable(message: &str) -> Reply {
    let mut reply = refusal(StatusCode::SERVICE_UNAVAILABLE, message);
    reply.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    reply
}
