//! All that a proxy knows. Releases exchange it, so fields are only added. It holds keys, and so has no `Debug`.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use coracle_pki::Credential;
use ipnet::IpNet;
use rustls::crypto::aws_lc_rs;
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Table {
    /// The nodes that are to serve, each with the addresses to call pods from.
    pub nodes: BTreeMap<String, Vec<IpAddr>>,
    /// Where two say the same, the earlier one counts.
    pub sites: Vec<Site>,
    pub certificates: Vec<Certificate>,
    /// Who may read the metrics, besides the node itself.
    pub pods: Vec<IpNet>,
}

/// One Ingress.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Site {
    pub namespace: String,
    pub name: String,
    pub options: Options,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// `None` admits every client.
    pub clients: Option<Vec<IpNet>>,
    /// Clients whose forwarding headers are passed on.
    pub trusted_proxies: Vec<IpNet>,
    pub plain: Plain,
    pub is_logged: bool,
}

/// What becomes of a request without TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Eq, Ord, Serialize, Deserialize)]
pub enum Plain {
    #[default]
    Served,
    /// Unless the host has no certificate yet, or the request is the challenge that would get it one.
    Redirected,
    /// It is always redirected.
    NeverServed,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Route {
    /// It may start with `*.`. Empty is every host.
    pub host: String,
    pub path: PathMatch,
    pub backend: Backend,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PathMatch {
    Exact(String),
    Prefix(String),
    /// What no other route takes.
    Default,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backend {
    pub endpoints: Vec<SocketAddr>,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Protocol {
    pub is_http2: bool,
    pub is_tls: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Certificate {
    /// As in a [`Route`].
    pub hosts: Vec<String>,
    /// These two are PEM.
    pub chain: String,
    pub key: String,
}

impl Certificate {
    /// `None` unless it is a chain with its own key.
    pub fn parse(&self) -> Option<Arc<CertifiedKey>> {
        let (chain, key) = Credential { cert: self.chain.clone(), key: self.key.clone() }.to_der().ok()?;
        CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).ok().map(Arc::new)
    }
}
