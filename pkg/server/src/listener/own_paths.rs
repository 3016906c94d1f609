//! The desk's paths, as HTTP.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use coracle_join::protocol;
use coracle_pki::Identity;
use http::header::{AUTHORIZATION, CONNECTION, UPGRADE};
use http::{HeaderValue, Method, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::Front;
use super::session::{Reply, refusal, reply};
use crate::desk::{Denial, node_name};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn answer(
    front: &Arc<Front>,
    peer: IpAddr,
    caller: Option<&Identity>,
    request: Request<Incoming>,
    closing: &CancellationToken,
) -> Reply {
    let desk = &front.desk;
    if request.uri().path() == protocol::NEWS && caller.is_some() {
        let mut servers = desk.servers.clone();
        let _ = tokio::time::timeout(protocol::NEWS_WAIT, servers.wait_for(|servers| servers.len() > 1)).await;
    }
    let outcome = async {
        match (request.method().clone(), request.uri().path(), caller) {
            (Method::POST, protocol::NODE, _) => Ok(json(&desk.admit_node(peer, caller, read(request).await?).await?)),
            (Method::POST, protocol::SERVER, _) => Ok(json(&desk.admit_server(peer, read(request).await?).await?)),
            (Method::GET, protocol::SERVERS | protocol::NEWS, Some(_))
                if front.api_is_ready.load(Ordering::Relaxed) && desk.is_well() =>
            {
                Ok(json(&*desk.servers.borrow()))
            }
            (Method::GET, protocol::SERVERS | protocol::NEWS, Some(_)) => Err(Denial(
                StatusCode::SERVICE_UNAVAILABLE,
                "it has no API at the moment, or no quorum; see its log".to_owned(),
            )),
            (Method::POST, protocol::LEAVE, Some(caller)) => {
                Ok(json(&desk.dismiss(caller, read(request).await?).await?))
            }
            (Method::POST, protocol::FEED, Some(caller)) => Ok(json(&desk.news(caller, read(request).await?).await?)),
            (Method::GET, protocol::METRICS, _) => {
                let bearer =
                    request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
                Ok(reply(StatusCode::OK, OPEN_METRICS, desk.metrics(caller, bearer).await?.into()))
            }
            (Method::GET, protocol::TUNNEL, Some(caller)) => {
                tunnel(front.clone(), caller, request, closing.clone()).await
            }
            (_, protocol::SERVERS | protocol::NEWS | protocol::TUNNEL | protocol::LEAVE | protocol::FEED, None) => {
                Err(Denial(
                    StatusCode::UNAUTHORIZED,
                    "this needs a valid client certificate; restart the node to renew its own".to_owned(),
                ))
            }
            _ => Err(Denial(
                StatusCode::NOT_FOUND,
                "the server does not know this request; upgrade the servers first".to_owned(),
            )),
        }
    };
    outcome.await.unwrap_or_else(|Denial(status, message)| refusal(status, &message))
}

fn json(value: &impl Serialize) -> Reply {
    reply(StatusCode::OK, "application/json", serde_json::to_vec(value).expect("an answer is valid JSON").into())
}

/// The error does not quote the body, which holds a token.
async fn read<T: DeserializeOwned>(request: Request<Incoming>) -> Result<T, Denial> {
    // Strangers may send this, on many streams at once.
    let body = Limited::new(request.into_body(), 8 << 10).collect().await.ok();
    let parsed = body.and_then(|body| serde_json::from_slice(&body.to_bytes()).ok());
    parsed.ok_or_else(|| {
        Denial(StatusCode::BAD_REQUEST, "the request cannot be read; upgrade the servers first".to_owned())
    })
}

async fn tunnel(
    front: Arc<Front>,
    caller: &Identity,
    request: Request<Incoming>,
    closing: CancellationToken,
) -> Result<Reply, Denial> {
    let is_asked = request.headers().get(UPGRADE).is_some_and(|asked| asked == protocol::TUNNEL_PROTOCOL);
    let refuse = || Denial(StatusCode::FORBIDDEN, "only a node can open a tunnel; use its certificate".to_owned());
    let node = node_name(caller).filter(|_| is_asked).ok_or_else(refuse)?.to_owned();
    let password = request.headers().get(protocol::PASSWORD_HEADER).and_then(|value| value.to_str().ok());
    let password = password.and_then(|text| String::from_utf8(hex::decode(text).ok()?).ok()).unwrap_or_default();
    front.desk.check_holds(&protocol::NameClaim { name: node.clone(), password }).await?;
    // The hub bounds the tunnels of each node.
    tokio::spawn(closing.run_until_cancelled_owned(async move {
        let attach = async { front.desk.hub.attach(&node, TokioIo::new(hyper::upgrade::on(request).await?)).await };
        let outcome = attach.await;
        debug!(node, error = ?outcome.err(), "a tunnel ended");
    }));
    let mut reply = reply(StatusCode::SWITCHING_PROTOCOLS, "text/plain", bytes::Bytes::new());
    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    reply.headers_mut().insert(UPGRADE, HeaderValue::from_static(protocol::TUNNEL_PROTOCOL));
    Ok(reply)
}
