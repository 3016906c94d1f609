//! kube-proxy's flags.

use std::net::{Ipv4Addr, SocketAddr};

use coracle_config::{Args, Overrides};
use coracle_network::BridgeFilter;

use crate::Node;

const HEALTH: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10256);

/// `None` if the user has turned it off.
pub fn health_address(user: &Overrides) -> Option<SocketAddr> {
    let with_port = |text: &str| text.parse().ok().or_else(|| Some(SocketAddr::new(text.parse().ok()?, HEALTH.port())));
    user.get("healthz-bind-address").map_or(Some(HEALTH), with_port)
}

pub fn plan_args(node: &Node<'_>, user: &Overrides, filter: BridgeFilter) -> Args {
    let mut args = Args::default();
    args.path("kubeconfig", &node.credentials.kube_proxy.path)
        .set("hostname-override", node.name)
        .set("proxy-mode", node.machine.firewall.name())
        .join("cluster-cidr", &node.network.pods)
        .set("healthz-bind-address", HEALTH)
        // In nftables mode the default is the node's main address alone.
        .set("nodeport-addresses", "0.0.0.0/0,::/0")
        // Without the filter, a reply across the bridge would miss the reverse translation.
        .set("masquerade-all", filter == BridgeFilter::Unavailable)
        // These limits are the whole machine's, and cannot be set from a container.
        .set("conntrack-max-per-core", 0)
        .set("conntrack-tcp-timeout-established", "0s")
        .set("conntrack-tcp-timeout-close-wait", "0s")
        .set("oom-score-adj", if node.machine.may_protect_processes { -999 } else { 0 })
        .set("v", node.log.verbosity)
        .apply(user);
    args
}
