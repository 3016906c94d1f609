//! The paths under `/v1-coracle/`, and their JSON. Nodes of different releases speak this, so fields are only added.
//!
//! None of the types that carry a secret has `Debug`.

use std::net::IpAddr;
use std::time::Duration;

use coracle_bundle::Release;
use coracle_config::{NetworkSettings, NodeFeatures, PodNetwork, ServerSettings};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub const PREFIX: &str = "/v1-coracle/";
/// POST [`NodeRequest`], for a [`NodeGrant`].
pub const NODE: &str = "/v1-coracle/node";
/// POST [`ServerRequest`], for a [`ServerGrant`].
pub const SERVER: &str = "/v1-coracle/server";
/// POST [`NameClaim`] with that node's certificate, to have its Node deleted.
pub const LEAVE: &str = "/v1-coracle/leave";
/// POST [`FeedRequest`] with that node's certificate, for its pages that have changed. The answer waits for some.
pub const FEED: &str = "/v1-coracle/feed";
/// GET as anyone who may get `/metrics`.
pub const METRICS: &str = "/v1-coracle/metrics";
/// GET with a client certificate, for the `HOST:PORT` of each server that has an API. It fails unless this one is well.
pub const SERVERS: &str = "/v1-coracle/servers";
/// Like [`SERVERS`], but while there is only one, the answer waits for a second, for up to [`NEWS_WAIT`].
pub const NEWS: &str = "/v1-coracle/servers/news";
pub const NEWS_WAIT: Duration = Duration::from_secs(20);
/// GET with a node's certificate, its password as hex in [`PASSWORD_HEADER`], and an upgrade to [`TUNNEL_PROTOCOL`].
pub const TUNNEL: &str = "/v1-coracle/tunnel";
pub const TUNNEL_PROTOCOL: &str = "coracle-tunnel/1";
pub const PASSWORD_HEADER: &str = "coracle-node-password";
/// The bound on a body, either way.
pub const MAX_BYTES: usize = 256 << 10;

/// One thing for each of a node's identities.
#[derive(Clone, Serialize, Deserialize)]
pub struct PerIdentity<T> {
    pub kubelet: T,
    pub kube_proxy: T,
    pub dns: T,
    pub serving: T,
}

/// A node's name, and the proof that it is this machine's.
#[derive(Clone, Serialize, Deserialize)]
pub struct NameClaim {
    pub name: String,
    pub password: String,
}

#[derive(Serialize, Deserialize)]
pub struct FeedRequest {
    pub claim: NameClaim,
    pub knows: coracle_feed::Digests,
}

#[derive(Serialize, Deserialize)]
pub struct NodeRequest {
    /// Not needed with the certificate of the same node.
    pub token: Option<String>,
    pub claim: NameClaim,
    pub addresses: Vec<IpAddr>,
    /// PEM.
    pub public_keys: PerIdentity<String>,
    pub release: Option<Release>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NodeGrant {
    pub server_ca: String,
    pub client_ca: String,
    pub certificates: PerIdentity<String>,
    /// Those that have an API, which the one that answers may not.
    pub servers: Vec<String>,
    /// Of the certificates, in seconds. It is a year if this is missing.
    pub lifetime: Option<u64>,
    pub settings: Shared,
}

impl NodeGrant {
    pub fn lifetime(&self) -> Duration {
        Duration::from_secs(self.lifetime.unwrap_or(365 * 86_400))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ServerRequest {
    pub token: String,
    pub claim: Option<NameClaim>,
    pub settings: Shared,
}

#[derive(Serialize, Deserialize)]
pub struct ServerGrant {
    /// Sealed under the token, as the datastore holds it.
    pub bootstrap: String,
    pub etcd: Vec<String>,
}

/// The body of any answer but 200 and 101.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub message: String,
}

/// The settings on which all nodes must agree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shared {
    pub pods: Vec<IpNet>,
    pub services: Vec<IpNet>,
    pub dns: Vec<IpAddr>,
    pub domain: String,
    pub node_ports: (u16, u16),
    pub pod_network: String,
    pub serves_dns: bool,
    pub api_port: u16,
    /// The parts that are off. A release that has none does not say.
    pub disabled: Option<Vec<String>>,
}

impl Shared {
    pub fn of(settings: &ServerSettings) -> Self {
        let NetworkSettings { pods, services, dns, domain, node_ports, pod_network } = settings.network.clone();
        let proxy = (!settings.features.runs_kube_proxy).then_some("kube-proxy");
        Self {
            pods,
            services,
            dns,
            domain,
            node_ports: node_ports.into_inner(),
            pod_network: pod_network.name().to_owned(),
            serves_dns: settings.features.on_nodes().serves_dns,
            disabled: Some(settings.features.disabled_names().chain(proxy).map(str::to_owned).collect()),
            api_port: settings.control_plane.advertise_port,
        }
    }

    pub fn network(&self) -> Result<NetworkSettings, String> {
        let Self { pods, services, dns, domain, node_ports, pod_network, .. } = self.clone();
        let unknown = |_| format!("this release lacks the cluster's pod network, {pod_network}; upgrade this node");
        let pod_network = PodNetwork::parse(&pod_network).map_err(unknown)?;
        Ok(NetworkSettings { pods, services, dns, domain, node_ports: node_ports.0..=node_ports.1, pod_network })
    }

    pub fn features(&self) -> NodeFeatures {
        let is_off = |name: &str| self.disabled.iter().flatten().any(|disabled| disabled == name);
        let enforces_policy = self.disabled.is_some() && !is_off("network-policy");
        NodeFeatures { serves_dns: self.serves_dns, enforces_policy, runs_kube_proxy: !is_off("kube-proxy") }
    }

    fn rows(&self) -> [(&'static str, String); 8] {
        fn list(items: &[impl ToString]) -> String {
            items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
        }
        [
            ("cluster-cidr", list(&self.pods)),
            ("service-cidr", list(&self.services)),
            ("cluster-dns", list(&self.dns)),
            ("cluster-domain", self.domain.clone()),
            ("service-node-port-range", format!("{}-{}", self.node_ports.0, self.node_ports.1)),
            ("flannel-backend", self.pod_network.clone()),
            ("coredns", if self.serves_dns { "on" } else { "disabled" }.to_owned()),
            ("advertise-port", self.api_port.to_string()),
        ]
    }

    /// The error names each difference between these, the cluster's, and a newcomer's.
    pub fn admits(&self, newcomer: &Self) -> Result<(), String> {
        let differing = self.rows().into_iter().zip(newcomer.rows()).filter(|(ours, theirs)| ours != theirs);
        let mut all: Vec<String> = differing
            .map(|((name, ours), (_, theirs))| format!("{name} is {theirs} here and {ours} in the cluster"))
            .collect();
        if let (Some(ours), Some(theirs)) = (&self.disabled, &newcomer.disabled) {
            for (one, other, place) in [(ours, theirs, "in the cluster"), (theirs, ours, "here")] {
                let alone = one.iter().filter(|name| !other.contains(name) && *name != "coredns");
                all.extend(alone.map(|name| format!("{name} is disabled only {place}")));
            }
        }
        if all.is_empty() { Ok(()) } else { Err(format!("{}; give every server the same settings", all.join(", "))) }
    }
}
