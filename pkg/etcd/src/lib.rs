//! A client for an etcd cluster that somebody else runs.
//!
//! Invariant: this crate knows nothing of what Coracle stores there.

use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_host::files::{self, At, FileError};
use coracle_workflow::Report;
use etcd_client::{Certificate, Client, Compare, CompareOp, ConnectOptions, Identity, TlsOptions, Txn, TxnOp};
use tokio::time::{Instant, sleep};
use tracing::warn;
use url::Url;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the etcd endpoints cannot be used; write https://a:2379,https://b:2379, with one scheme, no user and no path"
    )]
    Malformed,
    #[error(
        "the datastore's TLS files do not fit; use https:// with them, and give a certificate together with its key"
    )]
    TlsFiles,
    #[error("etcd had no quorum within {} s ({failures}); check the members, the addresses and the TLS files", waited.as_secs())]
    NoQuorum { waited: Duration, failures: String },
    #[error("cannot {step} at {endpoint}: {reason}; check that member, and the rights of the client certificate")]
    Request { endpoint: String, step: &'static str, reason: String },
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Clone, Debug)]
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
        let options = ConnectOptions::new().with_connect_timeout(REQUEST_TIMEOUT).with_timeout(REQUEST_TIMEOUT);
        if self.endpoints.iter().any(|endpoint| endpoint.starts_with("http://")) {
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

    /// Waits for a member that can answer a linearizable read, which takes a quorum.
    pub async fn connect(&self, patience: Duration) -> Result<Member, Error> {
        let (options, started) = (self.load_options()?, Instant::now());
        for pass in 0.. {
            let mut failures = Vec::new();
            for endpoint in &self.endpoints {
                match probe(endpoint, options.clone()).await {
                    Ok(client) => return Ok(Member { endpoint: endpoint.clone(), client }),
                    Err((step, error)) => failures.push(format!("cannot {step} {endpoint}: {}", reason(&error))),
                }
            }
            if started.elapsed() >= patience {
                return Err(Error::NoQuorum { waited: patience, failures: failures.join(", ") });
            }
            if pass == 0 {
                warn!(failures = failures.join(", "), for_up_to = ?patience, "waiting for etcd");
            }
            sleep(PAUSE).await;
        }
        unreachable!("the patience ends long before the count does")
    }
}

async fn probe(endpoint: &str, options: ConnectOptions) -> Result<Client, (&'static str, etcd_client::Error)> {
    let mut client = Client::connect([endpoint], Some(options)).await.map_err(|error| ("connect to", error))?;
    client.status().await.map_err(|error| ("connect to", error))?;
    client.get("health", None).await.map_err(|error| ("read with a quorum at", error))?;
    Ok(client)
}

fn reason(error: &etcd_client::Error) -> String {
    match error {
        etcd_client::Error::GRpcStatus(status) => match std::error::Error::source(status) {
            Some(cause) => Report(cause).to_string(),
            None => status.message().to_owned(),
        },
        other => Report(other).to_string(),
    }
}

pub struct Member {
    endpoint: String,
    client: Client,
}

impl Member {
    fn failed(&self, step: &'static str) -> impl FnOnce(etcd_client::Error) -> Error {
        move |error| Error::Request { endpoint: self.endpoint.clone(), step, reason: reason(&error) }
    }

    /// The value and the revision of its last change.
    pub async fn get(&self, key: &[u8]) -> Result<Option<(Vec<u8>, i64)>, Error> {
        let response = self.client.kv_client().get(key, None).await.map_err(self.failed("read"))?;
        Ok(response.kvs().first().map(|kv| (kv.value().to_vec(), kv.mod_revision())))
    }

    /// Whether it was stored, which it is if the key was last changed at `revision`. Zero expects no such key.
    /// If this fails or is cancelled, it may have been stored.
    pub async fn put_if(&self, key: &[u8], revision: i64, value: Vec<u8>) -> Result<bool, Error> {
        let txn = Txn::new()
            .when([Compare::mod_revision(key, CompareOp::Equal, revision)])
            .and_then([TxnOp::put(key, value, None)]);
        Ok(self.client.kv_client().txn(txn).await.map_err(self.failed("write"))?.succeeded())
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
