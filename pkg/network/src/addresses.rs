//! Chooses the node's addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use coracle_config::{AddressSettings, NetworkSettings};
use ipnet::IpNet;

use crate::{ANCHOR, BRIDGE, Error, OVERLAY};

/// For a machine with no network. They are reserved for documentation, so no real host has them; Kubernetes does not
/// accept loopback or link-local addresses.
const OFFLINE: (Ipv4Addr, Ipv6Addr) = (Ipv4Addr::new(192, 0, 2, 1), Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));
const DEFAULT_MTU: u32 = 1500;
/// Links of container and VM software, by prefix. Their addresses come and go, and lead nowhere else.
const VIRTUAL: [&str; 12] =
    ["coracle", "docker", "br-", "virbr", "cni", "podman", "lxc", "lxd", "flannel", "cilium", "kube-", "vxlan.calico"];

#[derive(Debug, Default)]
pub struct Observed {
    pub links: Vec<Link>,
    pub default_routes: Vec<DefaultRoute>,
}

/// A link that is up.
#[derive(Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// Those of global scope that will last.
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug)]
pub struct DefaultRoute {
    pub is_ipv4: bool,
    pub link: Option<u32>,
    pub metric: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeAddresses {
    /// One for each of the cluster's address families, in its order.
    pub ips: Vec<IpAddr>,
    /// The same, for pods' packets from other nodes.
    pub overlay: Vec<IpAddr>,
    /// Of the links that hold `overlay`.
    pub mtu: u32,
    /// Those of `ips` that the machine does not have, and that go on the anchor link.
    pub invented: Vec<IpAddr>,
    /// Every address of the machine that is not ours or Kubernetes's, with its link's name.
    pub held: Vec<(String, IpAddr)>,
    /// The names of the links that hold `ips`.
    pub(crate) links: Vec<String>,
    /// Service ranges with no route, each with the address to send from. A connection from the host is routed before
    /// kube-proxy's rules can redirect it.
    pub(crate) unrouted: Vec<(IpNet, IpAddr)>,
}

impl NodeAddresses {
    /// Fails if the machine is already on a network that the cluster's routes would hide.
    pub fn check_ranges_are_free(&self, settings: &NetworkSettings) -> Result<(), Error> {
        // A pod network of the user's own has links in the pod range.
        let checked = self.held.iter().filter(|(_, ip)| settings.pod_network.is_built_in() || self.ips.contains(ip));
        for (link, address) in checked {
            if let Some(range) = settings.ranges().find(|range| range.contains(address)) {
                return Err(Error::Overlap { link: link.clone(), address: *address, range });
            }
        }
        Ok(())
    }
}

pub fn plan(observed: &Observed, wanted: &AddressSettings, settings: &NetworkSettings) -> Result<NodeAddresses, Error> {
    let held = || {
        let links = observed.links.iter().filter(|link| link.name != ANCHOR && link.name != OVERLAY);
        links.flat_map(|link| link.addresses.iter().map(move |&address| (link, address)))
    };
    let others = held().filter(|(link, _)| ![BRIDGE, "kube-ipvs0", "nodelocaldns"].contains(&link.name.as_str()));
    let mut plan =
        NodeAddresses { held: others.map(|(link, ip)| (link.name.clone(), ip)).collect(), ..Default::default() };
    let mut mtus = Vec::new();
    for services in &settings.services {
        let is_ipv4 = services.addr().is_ipv4();
        let routes = || observed.default_routes.iter().filter(|route| route.is_ipv4 == is_ipv4);
        let metric =
            |link: &Link| routes().filter(|route| route.link == Some(link.index)).map(|route| route.metric).min();
        let is_real = |link: &Link| !VIRTUAL.iter().any(|prefix| link.name.starts_with(prefix));
        let on_named = |name: &String| {
            held()
                .find(|(link, address)| link.name == *name && address.is_ipv4() == is_ipv4)
                .ok_or(Error::UnusableLink(name.clone()))
        };
        let named = wanted.link.as_ref().map(on_named).transpose()?;
        let chosen = match wanted.ips.iter().find(|address| address.is_ipv4() == is_ipv4) {
            Some(&wanted) => Some(held().find(|(_, address)| *address == wanted).ok_or(Error::ForeignAddress(wanted))?),
            None if named.is_some() => named,
            None => held()
                .filter(|(link, address)| address.is_ipv4() == is_ipv4 && (metric(link).is_some() || is_real(link)))
                .min_by_key(|(link, _)| (metric(link).is_none(), metric(link))),
        };
        let address = match chosen {
            Some((link, address)) => {
                mtus.push(named.map_or(link.mtu, |(named, _)| named.mtu));
                plan.links.push(link.name.clone());
                address
            }
            None => {
                let address = if is_ipv4 { OFFLINE.0.into() } else { OFFLINE.1.into() };
                plan.invented.push(address);
                address
            }
        };
        plan.ips.push(address);
        let is_elsewhere = |(link, _): &(&Link, IpAddr)| !link.addresses.contains(&address);
        plan.overlay.push(named.filter(is_elsewhere).map_or(address, |(_, address)| address));
        if routes().next().is_none() {
            plan.unrouted.push((*services, address));
        }
    }
    // The loopback link, where some hosts keep their address, has an MTU that no bridge can.
    plan.mtu = mtus.into_iter().filter(|&mtu| mtu <= u16::MAX.into()).min().unwrap_or(DEFAULT_MTU);
    Ok(plan)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each link is `name address mtu`, and then the metric of its default route if it has one.
    fn check(links: &[&str], wanted: &[&str]) -> String {
        let mut observed = Observed::default();
        for (index, link) in (1..).zip(links) {
            let words: Vec<&str> = link.split(' ').collect();
            let addresses = vec![words[1].parse().unwrap()];
            observed.links.push(Link { index, name: words[0].into(), mtu: words[2].parse().unwrap(), addresses });
            let route =
                |metric: &&str| DefaultRoute { is_ipv4: true, link: Some(index), metric: metric.parse().unwrap() };
            observed.default_routes.extend(words.get(3).map(route));
        }
        let settings = NetworkSettings {
            pods: vec!["10.42.0.0/16".parse().unwrap()],
            services: vec!["10.43.0.0/16".parse().unwrap()],
            dns: Vec::new(),
            domain: String::new(),
            node_ports: 1..=1,
            pod_network: coracle_config::PodNetwork::Vxlan,
        };
        let wanted = AddressSettings {
            ips: wanted.iter().filter_map(|address| address.parse().ok()).collect(),
            link: wanted.iter().find(|word| word.starts_with("eth")).map(|&name| name.to_owned()),
        };
        match plan(&observed, &wanted, &settings).and_then(|plan| plan.check_ranges_are_free(&settings).map(|()| plan))
        {
            Ok(plan) => format!(
                "{:?} mtu {} invented {} routes {}",
                plan.ips,
                plan.mtu,
                plan.invented.len(),
                plan.unrouted.len()
            ),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn the_best_default_route_decides_unless_the_user_does() {
        let links = ["eth1 172.16.0.2 1500", "wlan0 192.168.1.5 1500 600", "eth0 192.168.0.5 1400 100"];
        assert_eq!(check(&links, &[]), "[192.168.0.5] mtu 1400 invented 0 routes 0");
        assert_eq!(check(&links, &["172.16.0.2"]), "[172.16.0.2] mtu 1500 invented 0 routes 0");
        assert_eq!(check(&links, &["eth1"]), "[172.16.0.2] mtu 1500 invented 0 routes 0");
        assert_eq!(check(&links, &["172.16.0.2", "eth0"]), "[172.16.0.2] mtu 1400 invented 0 routes 0");
        assert!(check(&links, &["eth9"]).starts_with("there is no link eth9"));
        assert!(check(&links, &["172.16.0.3"]).starts_with("172.16.0.3 is not an address of this machine"));
    }

    #[test]
    fn without_a_default_route_a_real_link_serves_and_services_get_a_route() {
        let links = ["docker0 172.17.0.1 1500", "coracle0 10.42.0.1 1500", "eth0 192.168.0.5 1500"];
        assert_eq!(check(&links, &[]), "[192.168.0.5] mtu 1500 invented 0 routes 1");
    }

    #[test]
    fn with_no_network_the_node_gets_the_same_address_at_every_start() {
        assert_eq!(check(&[], &[]), "[192.0.2.1] mtu 1500 invented 1 routes 1");
        assert_eq!(check(&["coracle-node 192.0.2.1 1500", "coracle0 10.42.0.1 1500"], &[]), check(&[], &[]));
    }

    #[test]
    fn a_machine_inside_the_pod_range_is_refused() {
        assert!(check(&["eth0 192.168.0.5 1500 0", "wlan0 10.42.0.1 1500"], &[]).contains("of wlan0 lies in"));
        assert!(check(&["eth0 10.42.0.7 1500 0"], &[]).contains("of eth0 lies in the cluster's range 10.42.0.0/16"));
    }
}
