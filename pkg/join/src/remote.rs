//! Requests to one server.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use coracle_pki::{Credential, JoinToken, Trust};
use coracle_tunnel::Stream;
use coracle_workflow::Report;
use http::header::{CONNECTION, DATE, HOST, UPGRADE};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;
use tracing::warn;

use crate::protocol::{self, Refusal};
use crate::{Error, Problem};

/// Only listeners have a certificate for this name, and all do, so a server may be reached by any address.
const LISTENER_NAME: &str = "kubernetes";
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const REQUEST_DEADLINE: Duration = Duration::from_secs(30);
/// How long a first join keeps trying a server that is down or busy.
const PATIENCE: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Tokens and leases go wrong between clocks that differ by more.
const NOTABLE_SKEW: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Remote {
    address: String,
    tls: Arc<ClientConfig>,
}

fn unreachable(error: impl std::error::Error) -> Problem {
    Problem::Unreachable(Report(&error).to_string())
}

fn handshake_problem(error: std::io::Error) -> Problem {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
        )) => Problem::Clock("far from".to_owned()),
        Some(rustls::Error::InvalidCertificate(_)) => Problem::Untrusted(error.to_string()),
        Some(_) => Problem::Strange(error.to_string()),
        None => unreachable(error),
    }
}

/// As in "3days ahead of", if it is worth a word.
fn describe_skew(ours: SystemTime, servers: SystemTime) -> Option<String> {
    let (span, side) =
        ours.duration_since(servers).map_or_else(|behind| (behind.duration(), "behind"), |span| (span, "ahead of"));
    let (count, unit) =
        if span.as_secs() >= 2 * 86_400 { (span.as_secs() / 86_400, "days") } else { (span.as_secs() / 60, "minutes") };
    (span >= NOTABLE_SKEW).then(|| format!("{count} {unit} {side}"))
}

impl Remote {
    pub(crate) fn new(address: String, tls: Arc<ClientConfig>) -> Self {
        Self { address, tls }
    }

    /// Fetches the server's CA, and trusts it if it is the one that the token names and, if `known`, that one too.
    pub async fn verify(
        address: &str,
        token: Option<&JoinToken>,
        known: Option<(&str, &Credential)>,
    ) -> Result<Self, Error> {
        let failed = |problem| Error::Remote { step: "check the server's CA", address: address.to_owned(), problem };
        let stranger = Self::new(address.to_owned(), Trust::Anybody.client_config(None)?);
        let fetch = async { stranger.connect().await?.exchange(Request::get("/cacerts"), Bytes::new()).await };
        let answer = fetch.await.map_err(failed)?;
        let ca = String::from_utf8_lossy(answer.body());
        let date = answer.headers().get(DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let skew = date.and_then(|date| describe_skew(SystemTime::now(), date));
        if !ca.contains("BEGIN CERTIFICATE") {
            return Err(failed(Problem::Strange("/cacerts holds no certificate".to_owned())));
        }
        let root =
            token.map(|token| token.pinned_root(&ca).ok_or(Problem::ForeignToken)).transpose().map_err(failed)?;
        let trust = match known {
            Some((known, _)) => Trust::pem(known),
            None => Trust::Roots(vec![root.ok_or(Error::NoToken)?]),
        };
        let remote = Self::new(address.to_owned(), trust.client_config(known.map(|(_, identity)| identity))?);
        match (remote.connect().await, skew) {
            (Err(Problem::Clock(_)), Some(skew)) => return Err(failed(Problem::Clock(skew))),
            (Err(Problem::Clock(_)), None) => {
                return Err(failed(Problem::Refused(
                    "its certificate has ended; see that server's log for why it was not renewed".to_owned(),
                )));
            }
            (Err(Problem::Untrusted(_)), _) if known.is_some_and(|(known, _)| known != ca) => {
                return Err(failed(Problem::ForeignServer));
            }
            (Err(problem), _) => return Err(failed(problem)),
            (Ok(_), Some(skew)) => warn!("this machine's clock is {skew} the server's; set it, as with NTP"),
            (Ok(_), None) => {}
        }
        if known.is_none() && token.is_some_and(|token| !token.names_ca()) {
            warn!(
                address,
                "the token does not name the cluster's CA, so whoever answers is trusted; prefer its K10 form"
            );
        }
        Ok(remote)
    }

    /// `step` names the request in an error.
    pub async fn post<A: DeserializeOwned>(
        &self,
        step: &'static str,
        path: &str,
        request: &impl Serialize,
    ) -> Result<A, Error> {
        let body = serde_json::to_vec(request).expect("a request is valid JSON");
        let call = async { self.connect().await?.json(Request::post(path), body.into()).await };
        call.await.map_err(|problem| Error::Remote { step, address: self.address.clone(), problem })
    }

    pub(crate) async fn connect(&self) -> Result<Connection, Problem> {
        let open = async {
            let stream = TcpStream::connect(&self.address).await.map_err(unreachable)?;
            stream.set_nodelay(true).map_err(unreachable)?;
            let name = ServerName::try_from(LISTENER_NAME).expect("it is a valid name");
            let stream = TlsConnector::from(self.tls.clone()).connect(name, stream).await.map_err(handshake_problem)?;
            http1::handshake(TokioIo::new(stream)).await.map_err(unreachable)
        };
        let (sender, connection) = timeout(CONNECT_DEADLINE, open).await.map_err(unreachable)??;
        // It ends with the sender.
        tokio::spawn(connection.with_upgrades());
        Ok(Connection(sender))
    }

    pub(crate) async fn open_tunnel(&self, password: &str) -> Result<Stream, Problem> {
        let head =
            Request::get(protocol::TUNNEL).header(CONNECTION, "Upgrade").header(UPGRADE, protocol::TUNNEL_PROTOCOL);
        let head = head.header(protocol::PASSWORD_HEADER, hex::encode(password));
        let mut connection = self.connect().await?;
        let response = timeout(REQUEST_DEADLINE, connection.send(head, Bytes::new())).await.map_err(unreachable)??;
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(unreachable)?)))
    }
}

pub(crate) struct Connection(SendRequest<Full<Bytes>>);

impl Connection {
    async fn send(&mut self, head: http::request::Builder, body: Bytes) -> Result<Response<Incoming>, Problem> {
        let request = head.header(HOST, LISTENER_NAME).body(body.into()).expect("the head is ours");
        self.0.ready().await.map_err(unreachable)?;
        self.0.send_request(request).await.map_err(unreachable)
    }

    async fn exchange(&mut self, head: http::request::Builder, body: Bytes) -> Result<Response<Bytes>, Problem> {
        let exchange = async {
            let (head, body) = self.send(head, body).await?.into_parts();
            let body = Limited::new(body, protocol::MAX_BYTES).collect().await;
            Ok(Response::from_parts(head, body.map_err(|error| Problem::Unreachable(error.to_string()))?.to_bytes()))
        };
        let response = timeout(REQUEST_DEADLINE, exchange).await.map_err(unreachable)??;
        // Whoever answers may not be trusted yet, and this goes to a terminal.
        let message =
            || Some(serde_json::from_slice::<Refusal>(response.body()).ok()?.message.replace(char::is_control, " "));
        match response.status() {
            StatusCode::OK => Ok(response),
            status @ (StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) => {
                Err(Problem::Busy(message().unwrap_or_else(|| format!("{status}; try again"))))
            }
            StatusCode::UPGRADE_REQUIRED if let Some(message) = message() => Err(Problem::TooNew(message)),
            status => Err(message().map_or_else(|| Problem::Strange(status.to_string()), Problem::Refused)),
        }
    }

    pub async fn json<A: DeserializeOwned>(&mut self, head: http::request::Builder, body: Bytes) -> Result<A, Problem> {
        serde_json::from_slice(self.exchange(head, body).await?.body())
            .map_err(|error| Problem::Strange(error.to_string()))
    }
}

/// Repeats `attempt` for as long as its failures may pass, up to ten minutes, and reports each new one.
pub async fn persist<T, F: Future<Output = Result<T, Error>>>(attempt: impl Fn() -> F) -> Result<T, Error> {
    let (started, mut told) = (Instant::now(), String::new());
    loop {
        match attempt().await {
            Err(error) if error.is_passing() && started.elapsed() < PATIENCE => {
                if std::mem::replace(&mut told, error.to_string()) != told {
                    warn!("{told}. Trying again");
                }
            }
            outcome => return outcome,
        }
        sleep((started.elapsed() / 4).clamp(LONGEST_PAUSE / 10, LONGEST_PAUSE).mul_f64(0.5 + fastrand::f64())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_notable_skew_is_described() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        assert_eq!(describe_skew(at(100), at(0)), None);
        assert_eq!(describe_skew(at(0), at(600)).unwrap(), "10 minutes behind");
        assert_eq!(describe_skew(at(400 * 86_400), at(0)).unwrap(), "400 days ahead of");
    }
}
