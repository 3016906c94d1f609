//! The node's addresses and its pod network: a bridge, routes or a tunnel to other nodes, egress NAT, and a way through
//! a firewall that drops forwarding.
//!
//! Invariant: this crate changes only links, routes, tables and chains that it names itself, and can remove them all.

mod addresses;
mod cni;
mod firewall;
mod iptables;
mod mesh;
mod netlink;
mod nftables;
mod overlay;
mod wireguard;

use std::net::IpAddr;

pub use addresses::NodeAddresses;
pub use cni::render_cni_settings;
use coracle_config::{AddressSettings, NetworkSettings};
use coracle_host::command::CommandError;
use coracle_host::files::FileError;
use coracle_host::kernel;
pub use firewall::{
    Firewall, HostPorts, remove_kubernetes_rules, remove_policy_table, remove_proxy_rules, untrusted_by_firewalld,
};
use ipnet::IpNet;
pub use mesh::Mesh;
pub use overlay::{Card, Peer, pod_mtu};
pub use wireguard::WireGuardKey;

use crate::netlink::Netlink;

/// The bridge that pods are attached to.
pub const BRIDGE: &str = "coracle0";
/// The nftables table, of the family `inet`, that enforces NetworkPolicy.
pub const POLICY_TABLE: &str = "coracle-policy";
/// The VXLAN or WireGuard link to the other nodes.
pub const OVERLAY: &str = "coracle-mesh";
/// A link with no ports. It holds the node's address when the machine has none, and the route to Services when no
/// default route covers them. It is a bridge because small kernels lack the dummy driver.
pub const ANCHOR: &str = "coracle-node";

const BRIDGED_IPV6: &str = "net/bridge/bridge-nf-call-ip6tables";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}")]
    Netlink { action: String, source: Box<dyn std::error::Error + Send + Sync> },
    #[error("{0} is not an address of this machine; correct --node-ip, or leave it out")]
    ForeignAddress(IpAddr),
    #[error("the node at {0} has an older one's WireGuard key; remove its agent/wireguard.key, and restart it")]
    CopiedKey(IpAddr),
    #[error(
        "there is no link {0} that is up and has an address of each of the cluster's families; correct --flannel-iface"
    )]
    UnusableLink(String),
    #[error(
        "the address {address} of {link} lies in the cluster's range {range}; \
         choose other ranges with --cluster-cidr and --service-cidr"
    )]
    Overlap { link: String, address: IpAddr, range: IpNet },
    #[error(
        "neither nft (1.0.1 or later, on Linux 5.13 or later) nor iptables works here; \
         install the package nftables or iptables"
    )]
    NoFirewall,
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error(transparent)]
    File(#[from] FileError),
}

/// Chooses the node's addresses. Changes nothing.
pub async fn load_addresses(wanted: &AddressSettings, settings: &NetworkSettings) -> Result<NodeAddresses, Error> {
    addresses::plan(&Netlink::connect()?.observe().await?, wanted, settings)
}

/// Whether packets between two pods on the bridge pass through the firewall, which Services depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BridgeFilter {
    On,
    Unavailable,
}

/// Prepares the machine to route for pods. Running pods are not disturbed.
pub async fn ensure_routing(
    settings: &NetworkSettings,
    addresses: &NodeAddresses,
    firewall: &Firewall,
    ports: HostPorts,
) -> Result<BridgeFilter, Error> {
    kernel::request_modules(&["bridge", "br_netfilter", "veth", "nf_conntrack"]).await;
    let mut filter = BridgeFilter::On;
    for range in &settings.pods {
        let (forwarding, filtering) = match range {
            IpNet::V4(_) => ("net/ipv4/ip_forward", "net/bridge/bridge-nf-call-iptables"),
            IpNet::V6(_) => {
                keep_router_advertisements(addresses)?;
                ("net/ipv6/conf/all/forwarding", BRIDGED_IPV6)
            }
        };
        kernel::ensure_sysctl(forwarding, "1")?;
        match kernel::load_sysctl(filtering) {
            Some(_) => kernel::ensure_sysctl(filtering, "1")?,
            None => filter = BridgeFilter::Unavailable,
        }
    }
    // Pods have link-local IPv6 addresses in any cluster, by which they could pass a NetworkPolicy.
    if kernel::load_sysctl(BRIDGED_IPV6).is_some() {
        kernel::ensure_sysctl(BRIDGED_IPV6, "1")?;
    }
    Netlink::connect()?.ensure_anchor(addresses).await?;
    if settings.pod_network.is_built_in() {
        firewall.ensure_rules(&settings.pods, ports).await?;
    } else {
        remove_mesh(&Netlink::connect()?).await?;
        firewall::remove_own_rules().await?;
    }
    Ok(filter)
}

/// A host that starts to forward IPv6 stops listening to routers, and would lose its default route.
fn keep_router_advertisements(addresses: &NodeAddresses) -> Result<(), FileError> {
    let settings = addresses.links.iter().map(|link| format!("net/ipv6/conf/{link}/accept_ra"));
    settings
        .filter(|name| kernel::load_sysctl(name).as_deref() == Some("1"))
        .try_for_each(|name| kernel::ensure_sysctl(&name, "2"))
}

async fn remove_mesh(netlink: &Netlink) -> Result<(), Error> {
    netlink.remove_link(OVERLAY).await?;
    netlink.ensure_routes(&Default::default(), 0).await
}

/// Removes our links, routes and rules.
pub async fn remove_own() -> Result<(), Error> {
    let netlink = Netlink::connect()?;
    remove_mesh(&netlink).await?;
    for link in [BRIDGE, ANCHOR] {
        netlink.remove_link(link).await?;
    }
    firewall::remove_own_rules().await
}
