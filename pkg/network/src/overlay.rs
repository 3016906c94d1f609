//! Decides how this node's pods reach those of the others.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use coracle_config::PodNetwork;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub const VXLAN_PORT: u16 = 8472;
pub const WIREGUARD_PORT: u16 = 51820;

/// What a node tells the others, as JSON in the annotation [`Self::ANNOTATION`]. Fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// Where it takes pods' packets, for each of the cluster's address families in order.
    pub addresses: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_key: Option<String>,
}

impl Card {
    pub const ANNOTATION: &str = "coracle.io/network";
}

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    /// Its share of the pod ranges, which the cluster gives out.
    pub ranges: Vec<IpNet>,
    pub card: Card,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub to: IpNet,
    pub via: Option<IpAddr>,
    /// Through the overlay's link, and not whichever leads to `via`.
    pub is_tunnelled: bool,
}

/// The overlay link's address for a neighbour, or in a forwarding entry, where to send its frames.
pub(crate) type Mapping = (IpAddr, [u8; 6]);

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Plan {
    pub routes: BTreeSet<Route>,
    pub neighbours: BTreeSet<Mapping>,
    pub forwarding: BTreeSet<Mapping>,
    /// Each WireGuard peer's key, endpoint and ranges.
    pub secured: Vec<(String, SocketAddr, Vec<IpNet>)>,
    /// A node that was left out because an earlier one has its key.
    pub copycat: Option<IpAddr>,
}

/// The MTU that is left for pods on a link with this one.
pub fn pod_mtu(kind: PodNetwork, link_mtu: u32, is_over_ipv4: bool) -> u32 {
    let header = if is_over_ipv4 { 20 } else { 40 };
    link_mtu.saturating_sub(match kind {
        PodNetwork::Vxlan => header + 30,
        PodNetwork::WireGuard => header + 40,
        PodNetwork::HostGateway | PodNetwork::External => 0,
    })
}

/// A node's hardware address follows from its range, so none has to be announced, and none changes at a reboot.
pub(crate) fn hardware_address(ranges: &[IpNet]) -> [u8; 6] {
    let [a, b, c, d] = match ranges.first().map(IpNet::network) {
        Some(IpAddr::V4(base)) => base.octets(),
        // The ranges differ in the last 16 bits of their 64.
        Some(IpAddr::V6(base)) => std::array::from_fn(|at| base.octets()[4 + at]),
        None => [0; 4],
    };
    [0x02, 0xc0, a, b, c, d]
}

/// `cluster` are the whole pod ranges. A peer with a range outside them, or with one of `own`, is left out.
/// `peers` are in order of age.
pub(crate) fn plan(kind: PodNetwork, cluster: &[IpNet], own: &[IpNet], peers: &[Peer]) -> Plan {
    let mut plan = Plan::default();
    let is_sound = |range: &IpNet| cluster.iter().any(|whole| whole.contains(range)) && !own.contains(range);
    for Peer { ranges, card } in peers.iter().filter(|peer| !peer.ranges.is_empty() && peer.ranges.iter().all(is_sound))
    {
        let of_family =
            |range: &IpNet| card.addresses.iter().copied().find(|at| at.is_ipv4() == range.addr().is_ipv4());
        let Some(endpoint) = cluster.first().and_then(of_family) else { continue };
        match (kind, &card.public_key) {
            (PodNetwork::HostGateway, _) => {
                plan.routes.extend(
                    ranges.iter().filter_map(|&to| Some(Route { to, via: Some(of_family(&to)?), is_tunnelled: false })),
                );
            }
            (PodNetwork::Vxlan, _) => {
                plan.routes.extend(ranges.iter().map(|&to| Route { to, via: Some(to.network()), is_tunnelled: true }));
                plan.neighbours.extend(ranges.iter().map(|to| (to.network(), hardware_address(ranges))));
                plan.forwarding.insert((endpoint, hardware_address(ranges)));
            }
            (PodNetwork::WireGuard, Some(key)) if plan.secured.iter().any(|(taken, ..)| taken == key) => {
                plan.copycat = Some(endpoint);
            }
            (PodNetwork::WireGuard, Some(key)) => {
                plan.routes.extend(ranges.iter().map(|&to| Route { to, via: None, is_tunnelled: true }));
                plan.secured.push((key.clone(), (endpoint, WIREGUARD_PORT).into(), ranges.clone()));
            }
            (PodNetwork::WireGuard | PodNetwork::External, _) => {}
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(kind: PodNetwork, peers: &[(&str, &str)]) -> Vec<String> {
        fn list<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> Vec<T> {
            text.split_whitespace().map(|word| word.parse().unwrap()).collect()
        }
        let peer = |(ranges, addresses): &(&str, &str)| Peer {
            ranges: list(ranges),
            card: Card { addresses: list(addresses), public_key: None },
        };
        let plan = plan(
            kind,
            &list("10.42.0.0/16 fd42::/56"),
            &list("10.42.0.0/24 fd42::/64"),
            &Vec::from_iter(peers.iter().map(peer)),
        );
        let routes = plan.routes.iter().map(|route| format!("{} via {}", route.to, route.via.unwrap()));
        routes.chain(plan.forwarding.iter().map(|(to, mac)| format!("{mac:x?} to {to}"))).collect()
    }

    #[test]
    fn one_tunnel_carries_both_families_and_plain_routes_need_an_address_of_each() {
        let peer = [("10.42.1.0/24 fd42:0:0:1::/64", "192.0.2.5 2001:db8::5")];
        assert_eq!(
            check(PodNetwork::Vxlan, &peer),
            ["10.42.1.0/24 via 10.42.1.0", "fd42:0:0:1::/64 via fd42:0:0:1::", "[2, c0, a, 2a, 1, 0] to 192.0.2.5"]
        );
        assert_eq!(
            check(PodNetwork::HostGateway, &peer),
            ["10.42.1.0/24 via 192.0.2.5", "fd42:0:0:1::/64 via 2001:db8::5"]
        );
    }

    #[test]
    fn no_node_draws_packets_that_are_not_for_its_own_pods() {
        let peers =
            [("0.0.0.0/0", "192.0.2.5"), ("10.42.0.0/24", "192.0.2.5"), ("", "192.0.2.5"), ("10.42.2.0/24", "")];
        assert_eq!(check(PodNetwork::Vxlan, &peers), [""; 0]);
    }

    #[test]
    fn a_wireguard_key_stays_with_the_oldest_node_that_has_it() {
        let peer = |n: u8| Peer {
            ranges: vec![format!("10.42.{n}.0/24").parse().unwrap()],
            card: Card { addresses: vec![[192, 0, 2, n].into()], public_key: Some("same".into()) },
        };
        let plan = plan(PodNetwork::WireGuard, &["10.42.0.0/16".parse().unwrap()], &[], &[peer(1), peer(2)]);
        assert_eq!(Vec::from_iter(plan.secured.iter().map(|peer| peer.1.ip())), peer(1).card.addresses);
        assert_eq!(plan.copycat, Some([192, 0, 2, 2].into()));
    }

    #[test]
    fn each_header_comes_off_the_mtu() {
        let mtus = [
            (PodNetwork::Vxlan, true),
            (PodNetwork::Vxlan, false),
            (PodNetwork::WireGuard, true),
            (PodNetwork::HostGateway, true),
        ];
        assert_eq!(mtus.map(|(kind, is_ipv4)| pod_mtu(kind, 1500, is_ipv4)), [1450, 1430, 1440, 1500]);
    }
}
