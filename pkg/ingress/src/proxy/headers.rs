//! Turns a client's request head into a backend's.

use coracle_tunnel::hop;
use http::header::{CONTENT_TYPE, COOKIE, FORWARDED, HOST, TE};
use http::request::Parts;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Uri, Version};

use super::client::Client;
use crate::table::Protocol;

static FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
pub static PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// Whom a request is for. `None` if it says so twice or badly, since a backend might then read it otherwise.
pub fn authority(head: &Parts) -> Option<Authority> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let found = match (head.uri.authority(), hosts.next(), hosts.next()) {
        (Some(authority), ..) => authority.clone(),
        (None, Some(host), None) => host.as_bytes().try_into().ok()?,
        (None, None, _) if head.version == Version::HTTP_10 => Authority::from_static("localhost"),
        _ => return None,
    };
    (!found.as_str().contains('@')).then_some(found)
}

pub fn is_grpc(head: &Parts) -> bool {
    let rest = head.headers.get(CONTENT_TYPE).and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    head.version == Version::HTTP_2 && matches!(rest, Some([] | [b'+' | b';', ..]))
}

/// CGI reads `_` as `-`, and takes a `Proxy` header for its own setting.
fn speaks_for_a_proxy(name: &HeaderName) -> bool {
    let text = name.as_str();
    let claims = || ["x-forwarded-", "x-real-ip"].iter().any(|start| text.replace('_', "-").starts_with(start));
    name == FORWARDED || text == "proxy" || ((text.starts_with("x-") || text.starts_with("x_")) && claims())
}

fn join(headers: &HeaderMap, name: &HeaderName, last: Option<&HeaderValue>, between: &[u8]) -> Option<HeaderValue> {
    let values = Vec::from_iter(headers.get_all(name).iter().chain(last).map(HeaderValue::as_bytes));
    values.join(between).try_into().ok()
}

/// Gives the protocol to which the client asks to switch, if that is passed on.
pub fn rewrite(head: &mut Parts, authority: &Authority, client: &Client, is_trusted: bool) -> Option<HeaderValue> {
    let headers = &mut head.headers;
    // After a switch to HTTP/2, the client could ask the backend for any path.
    let is_http = |protocol: &HeaderValue| protocol.to_str().map_or(true, |text| text.to_lowercase().contains("h2"));
    let upgrade = hop::upgrade(headers).filter(|protocol| head.version == Version::HTTP_11 && !is_http(protocol));
    let takes_trailers = headers.get(TE).is_some_and(|codings| codings == "trailers");
    hop::strip(headers);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    upgrade.iter().for_each(|protocol| hop::ask_for_upgrade(headers, protocol.clone()));
    if head.version == Version::HTTP_2 && headers.contains_key(COOKIE) {
        join(headers, &COOKIE, None, b"; ").map(|cookies| headers.insert(COOKIE, cookies));
    }

    let mut chain = client.shown.clone();
    if is_trusted {
        chain = join(headers, &FOR, Some(&client.shown), b", ").unwrap_or(chain);
    } else {
        for name in Vec::from_iter(headers.keys().filter(|name| speaks_for_a_proxy(name)).cloned()) {
            headers.remove(name);
        }
    }
    let host = HeaderValue::from_str(authority.as_str()).expect("an authority is a valid value");
    let (scheme, port) = if client.is_tls { ("https", "443") } else { ("http", "80") };
    headers.insert(&FOR, chain);
    headers.entry(&REAL_IP).or_insert_with(|| client.shown.clone());
    headers.entry(&PROTO).or_insert(HeaderValue::from_static(scheme));
    headers.entry(&PORT).or_insert_with(|| authority.port_u16().map_or(HeaderValue::from_static(port), Into::into));
    headers.entry(&FORWARDED_HOST).or_insert_with(|| host.clone());
    headers.insert(HOST, host);
    upgrade
}

/// Gives a rewritten head the form that `protocol` wants.
pub fn address(head: &mut Parts, authority: &Authority, protocol: Protocol) {
    let mut uri = http::uri::Parts::default();
    uri.path_and_query = Some(head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/")));
    head.version = Version::HTTP_11;
    if protocol.is_http2 {
        (head.version, uri.authority) = (Version::HTTP_2, Some(authority.clone()));
        uri.scheme = Some(if protocol.is_tls { Scheme::HTTPS } else { Scheme::HTTP });
        head.headers.remove(HOST);
    }
    head.uri = Uri::from_parts(uri).expect("it has a path, and a scheme only with an authority");
}
