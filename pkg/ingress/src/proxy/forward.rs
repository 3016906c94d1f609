//! One request's way to a backend and back.

use std::borrow::Cow;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use coracle_tunnel::hop;
use http::header::{CONTENT_TYPE, LOCATION};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{Either, Full};
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use tokio::time::Instant;
use tracing::{debug, info};

use super::client::Client;
use super::headers;
use super::pool::Lease;
use super::router::{Route, normalise};
use super::watchdog::{Awaited, Relayed};
use crate::table::{Plain, Protocol};

const MAX_ATTEMPTS: usize = 5;
const CHALLENGES: &[u8] = b"/.well-known/acme-challenge/";

type Reply = Response<Either<Relayed, Full<Bytes>>>;

fn own_reply(status: StatusCode) -> Reply {
    let mut reply = Response::new(Either::Right(format!("{status}\n").into()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}

/// What routes are matched against.
fn host(authority: &Authority) -> Cow<'_, str> {
    let host = authority.host().trim_end_matches('.');
    if host.bytes().any(|byte| byte.is_ascii_uppercase()) { host.to_ascii_lowercase().into() } else { host.into() }
}

pub async fn answer(client: Arc<Client>, request: Request<Incoming>) -> Result<Reply, Infallible> {
    let (_wait, started) = (client.activity.wait_for(Awaited::Backend), Instant::now());
    let (head, body) = request.into_parts();
    let uri = head.uri.clone();
    let parsed = headers::authority(&head).zip(normalise(uri.path())).filter(|_| head.method != Method::CONNECT);
    let Some((authority, path)) = parsed else { return Ok(own_reply(StatusCode::BAD_REQUEST)) };
    let exchange = Exchange { client: &client, host: &host(&authority), path: &path, authority: &authority };
    let Some(route) = exchange.route() else { return Ok(own_reply(StatusCode::NOT_FOUND)) };

    let (site, method) = (route.site.clone(), head.method.clone());
    let reply = exchange.serve(route, head, body).await.unwrap_or_else(own_reply);
    let (status, took) = (reply.status(), started.elapsed());
    site.meter.record(status, took);
    if site.options.is_logged {
        // Without the query, which often holds a token.
        let (host, path, status) = (exchange.host, uri.path(), status.as_u16());
        info!(ingress = site.name, client = %client.address, %method, host, path, status, ?took, "request");
    }
    Ok(reply)
}

struct Exchange<'a> {
    client: &'a Arc<Client>,
    authority: &'a Authority,
    host: &'a str,
    path: &'a [u8],
}

impl Exchange<'_> {
    fn route(&self) -> Option<Arc<Route>> {
        self.client.worker.routers.borrow().route(self.host, self.path).cloned()
    }

    fn redirects(&self, plain: Plain) -> bool {
        let has_certificate = || self.client.worker.routers.borrow().certificate(self.host).is_some();
        plain == Plain::NeverServed
            || (plain == Plain::Redirected && !self.path.starts_with(CHALLENGES) && has_certificate())
    }

    async fn serve(&self, route: Arc<Route>, mut head: Parts, body: Incoming) -> Result<Reply, StatusCode> {
        let (client, options) = (self.client, &route.site.options);
        let is_among = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&client.address));
        if options.clients.as_deref().is_some_and(|admitted| !is_among(admitted)) {
            return Err(StatusCode::FORBIDDEN);
        }
        let upgrade = headers::rewrite(&mut head, self.authority, client, is_among(&options.trusted_proxies));
        if self.redirects(options.plain) && head.headers[&headers::PROTO] != "https" {
            let location =
                format!("https://{}{}", self.host, head.uri.path_and_query().map_or("/", |rest| rest.as_str()));
            let mut reply = own_reply(StatusCode::PERMANENT_REDIRECT);
            reply.headers_mut().insert(LOCATION, location.try_into().map_err(|_| StatusCode::BAD_REQUEST)?);
            return Ok(reply);
        }
        let switch = head.extensions.remove::<OnUpgrade>().filter(|_| upgrade.is_some());
        let (is_grpc, Protocol { is_http2, is_tls }) = (headers::is_grpc(&head), route.backend.protocol);
        let protocol = Protocol { is_http2: (is_http2 || is_grpc) && upgrade.is_none(), is_tls };
        headers::address(&mut head, self.authority, protocol);
        let body = Relayed::new(Some(body), &client.activity, if is_grpc { Awaited::Nobody } else { Awaited::Client });

        let (mut response, lease) = self.send(route, protocol, Request::from_parts(head, body)).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let (ours, theirs) = (switch.ok_or(StatusCode::BAD_GATEWAY)?, hyper::upgrade::on(&mut response));
            let client = client.clone();
            tokio::spawn(async move {
                // It holds the connection's slot.
                let _client = client;
                if let Ok((ours, theirs)) = tokio::try_join!(ours, theirs) {
                    coracle_tunnel::splice(TokioIo::new(ours), TokioIo::new(theirs)).await;
                }
            });
            return Ok(response.map(|_| Either::Right(Full::default())));
        }
        hop::strip(response.headers_mut());
        // The client's own version counts, whatever the backend speaks.
        *response.version_mut() = http::Version::default();
        Ok(response.map(|body| {
            let mut body = Relayed::new(Some(body), &client.activity, Awaited::Backend);
            body.lease = Some(lease);
            Either::Left(body)
        }))
    }

    /// Tries other endpoints while the request is unsent, or can be repeated without harm.
    async fn send(
        &self,
        mut route: Arc<Route>,
        protocol: Protocol,
        mut request: Request<Relayed>,
    ) -> Result<(Response<Incoming>, Lease), StatusCode> {
        let (worker, mut failed) = (&self.client.worker, Vec::<SocketAddr>::new());
        for attempt in 0..MAX_ATTEMPTS {
            if attempt > 0 {
                // The endpoints may have changed meanwhile. Another Ingress may have other restrictions.
                route = self.route().filter(|now| now.site.name == route.site.name).unwrap_or(route);
            }
            let Some(endpoint) = route.pick(&failed) else { break };
            let mut lease = match worker.pool.reuse((endpoint, protocol)) {
                Some(lease) => lease,
                None => {
                    let sources = worker.routers.borrow().sources.clone();
                    match Box::pin(worker.pool.connect((endpoint, protocol), &sources)).await {
                        Ok(lease) => lease,
                        Err(error) => {
                            debug!(%endpoint, %error, "cannot connect to a backend");
                            failed.push(endpoint);
                            continue;
                        }
                    }
                }
            };
            let spare = (request.method().is_idempotent() && request.body().is_end_stream()).then(|| {
                let mut spare = Request::new(Relayed::new(None, &self.client.activity, Awaited::Nobody));
                (*spare.method_mut(), *spare.uri_mut()) = (request.method().clone(), request.uri().clone());
                (*spare.version_mut(), *spare.headers_mut()) = (request.version(), request.headers().clone());
                spare
            });
            match lease.send(request).await {
                Ok(response) => return Ok((response, lease)),
                Err(mut error) => {
                    worker.pool.forget(&(endpoint, protocol));
                    failed.extend((!lease.is_reused).then_some(endpoint));
                    let again = error.take_message().or(spare);
                    debug!(%endpoint, error = %error.into_error(), "a backend did not answer");
                    request = again.ok_or(StatusCode::BAD_GATEWAY)?;
                }
            }
        }
        Err(if route.backend.endpoints.is_empty() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_GATEWAY })
    }
}
