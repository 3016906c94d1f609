//! Where an etcd cluster is, and how to reach it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_host::files::{self, At, FileError};
use coracle_workflow::Report;
use etcd_client::{Certificate, Channel, Client, ConnectOptions, Identity, TlsOptions};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tonic::transport::Endpoint;
use tracing::warn;
use url::Url;

use crate::member::{REQUEST_TIMEOUT, reason};
use crate::{Error, Member};

const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub endpoints: Vec<String>,
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Target {
    /// `None` if `text` does not name etcd at all.
    pub fn parse(
        text: &str,
        ca: Option<PathBuf>,
        cert: Option<PathBuf>,
        key: Option<PathBuf>,
    ) -> Result<Option<Self>, Error> {
        let Some(scheme) = ["http", "https"].into_iter().find(|scheme| text.starts_with(&format!("{scheme}://")))
        else {
            return Ok(None);
        };
        // The endpoints go onto the API server's command line, so they must hold no password.
        let is_plain = |url: &Url| {
            url.scheme() == scheme
                && url.username().is_empty()
                && url.password().is_none()
                && url.path() == "/"
                && url.query().is_none()
        };
        let endpoint =
            |text: &str| Url::parse(text).ok().filter(is_plain).map(|_| text.trim_end_matches('/').to_owned());
        let endpoints = text.split(',').map(str::trim).map(endpoint).collect::<Option<_>>().ok_or(Error::Malformed)?;
        if cert.is_some() != key.is_some() || (scheme == "http" && (ca.is_some() || cert.is_some())) {
            return Err(Error::TlsFiles);
        }
        Ok(Some(Self { endpoints, ca, identity: cert.zip(key) }))
    }

    fn load_options(&self) -> Result<ConnectOptions, FileError> {
        let load = |path: &Path| files::load(path)?.ok_or(std::io::ErrorKind::NotFound).at("read", path);
        let options = ConnectOptions::new().with_connect_timeout(REQUEST_TIMEOUT);
        if self.endpoints.iter().any(|endpoint| !endpoint.starts_with("https://")) {
            return Ok(options);
        }
        let mut tls = match &self.ca {
            Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(load(ca)?)),
            None => TlsOptions::new().with_native_roots(),
        };
        if let Some((cert, key)) = &self.identity {
            tls = tls.identity(Identity::from_pem(load(cert)?, load(key)?));
        }
        Ok(options.with_tls(tls))
    }

    /// A client for one member, which connects at its first request.
    pub async fn reach(&self, endpoint: &str) -> Result<Member, Error> {
        let failed = |reason| Error::Request { endpoint: endpoint.to_owned(), step: "connect", reason };
        let client = if endpoint.starts_with("unix://") {
            let socket = Endpoint::from_shared(endpoint.to_owned()).map_err(|error| failed(error.to_string()))?;
            Client::from_channel(Channel::Tonic(socket.connect_lazy()), None).await
        } else {
            Client::connect([endpoint], Some(self.load_options()?)).await
        };
        Ok(Member { endpoint: endpoint.to_owned(), client: client.map_err(|error| failed(reason(&error)))? })
    }

    /// The same identity, towards other members.
    pub fn at(&self, endpoints: Vec<String>) -> Self {
        Self { endpoints, ..self.clone() }
    }

    /// Waits for a member that can answer a linearizable read, which takes a quorum.
    pub async fn connect(&self, patience: Duration) -> Result<Member, Error> {
        self.load_options()?;
        let (started, mut has_warned) = (Instant::now(), false);
        loop {
            // All at once, so that a member that is silent costs no time.
            let mut probes: FuturesUnordered<_> = self.endpoints.iter().map(|endpoint| self.probe(endpoint)).collect();
            let mut failures = Vec::new();
            while let Some(outcome) = probes.next().await {
                match outcome {
                    Ok(member) => return Ok(member),
                    Err(failure) => failures.push(failure),
                }
            }
            if started.elapsed() >= patience {
                return Err(Error::NoQuorum { waited: patience, failures: failures.join(", ") });
            }
            if !std::mem::replace(&mut has_warned, true) {
                warn!(failures = failures.join(", "), for_up_to = ?patience, "waiting for etcd");
            }
            sleep(PAUSE).await;
        }
    }

    async fn probe(&self, endpoint: &str) -> Result<Member, String> {
        let probe = async {
            let member = self.reach(endpoint).await?;
            member.ask("connect to", member.client.clone().status()).await?;
            member.ask("read with a quorum at", member.client.clone().get("health", None)).await?;
            Ok(member)
        };
        probe.await.map_err(|error| match error {
            Error::Request { step, reason, .. } => format!("cannot {step} {endpoint}: {reason}"),
            other => Report(&other).to_string(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Option<Target>, Error> {
        Target::parse(text, None, None, None)
    }

    #[test]
    fn only_plain_endpoints_of_one_scheme_are_taken() {
        assert_eq!(
            parse("https://a:2379/, https://b:2379").unwrap().unwrap().endpoints,
            ["https://a:2379", "https://b:2379"]
        );
        assert!(parse("postgres://a").unwrap().is_none());
        assert!(
            ["https://a,http://b", "https://u:p@a", "https://a/path", "https://a,"]
                .iter()
                .all(|text| parse(text).is_err())
        );
    }

    #[tokio::test]
    async fn a_failure_names_the_endpoint_and_the_step() {
        let closed = format!("http://{}", std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
        let error = parse(&closed).unwrap().unwrap().connect(Duration::ZERO).await.err().unwrap().to_string();
        assert!(error.contains(&format!("cannot connect to {closed}: ")) && error.contains("refused"), "{error}");
    }
}
