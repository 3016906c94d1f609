//! The cluster's address ranges.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::values::Values;
use crate::{Error, names};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodNetwork {
    Vxlan,
    /// Plain routes, between nodes that share a link.
    HostGateway,
    WireGuard,
    /// The user installs a CNI plugin.
    External,
}

impl PodNetwork {
    /// As `--flannel-backend` calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vxlan => "vxlan",
            Self::HostGateway => "host-gw",
            Self::WireGuard => "wireguard-native",
            Self::External => "none",
        }
    }

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let all = [Self::Vxlan, Self::HostGateway, Self::WireGuard, Self::External];
        all.into_iter().find(|kind| kind.name() == text).ok_or("choose vxlan, host-gw, wireguard-native or none")
    }

    pub fn is_built_in(self) -> bool {
        self != Self::External
    }
}

/// The lists of ranges hold one per address family, in the same order. The first is the cluster's primary family.
#[derive(Clone, Debug, PartialEq)]
pub struct NetworkSettings {
    pub pods: Vec<IpNet>,
    pub services: Vec<IpNet>,
    pub dns: Vec<IpAddr>,
    pub domain: String,
    pub node_ports: RangeInclusive<u16>,
    pub pod_network: PodNetwork,
}

impl NetworkSettings {
    pub(crate) fn from_values(values: &Values, serves_dns: bool) -> Result<Self, Error> {
        let pods = ranges(values, "cluster-cidr", Ipv4Addr::new(10, 42, 0, 0), pod_range)?;
        let services = ranges(values, "service-cidr", Ipv4Addr::new(10, 43, 0, 0), service_range)?;
        let refuse = |problem: String| Err(Error::at(&values.origin(&["service-cidr", "cluster-cidr"]), problem));
        if !pods.iter().map(is_ipv4).eq(services.iter().map(is_ipv4)) {
            return refuse("give cluster-cidr and service-cidr the same address families, in the same order".into());
        }
        if let Some((pods, services)) = pods.iter().zip(&services).find(|(a, b)| a.contains(*b) || b.contains(*a)) {
            return refuse(format!(
                "the pod range {pods} overlaps the Service range {services}; give cluster-cidr and service-cidr separate ranges"
            ));
        }

        let dns_address = |text: &str| {
            let address = address(text)?;
            let usable = |range: &IpNet| (nth(range, 2)..range.broadcast()).contains(&address);
            if !serves_dns || services.iter().any(usable) {
                return Ok(address);
            }
            Err("choose a free address in service-cidr, or add `disable: coredns` to use a DNS server of your own")
        };
        let mut dns = values.list("cluster-dns", dns_address)?;
        if dns.is_empty() {
            dns = services.iter().map(|range| nth(range, 10)).collect();
        } else if serves_dns {
            one_per_family(values, "cluster-dns", &dns)?;
        }

        Ok(Self {
            dns,
            domain: values.one("cluster-domain", names::domain)?.unwrap_or_else(|| "cluster.local".into()),
            node_ports: values.one("service-node-port-range", port_range)?.unwrap_or(30000..=32767),
            pod_network: values.one("flannel-backend", PodNetwork::parse)?.unwrap_or(PodNetwork::Vxlan),
            pods,
            services,
        })
    }

    /// The first address of each Service range, which is that of the `kubernetes` Service.
    pub fn api_addresses(&self) -> Vec<IpAddr> {
        self.services.iter().map(|range| nth(range, 1)).collect()
    }

    /// The pod and Service ranges.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.pods.iter().chain(&self.services).copied()
    }
}

fn is_ipv4(range: &IpNet) -> bool {
    range.addr().is_ipv4()
}

fn nth(range: &IpNet, offset: u8) -> IpAddr {
    match range.network() {
        IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits() | u32::from(offset)).into(),
        IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits() | u128::from(offset)).into(),
    }
}

fn ranges(
    values: &Values,
    name: &'static str,
    default: Ipv4Addr,
    parse: fn(&str) -> Result<IpNet, String>,
) -> Result<Vec<IpNet>, Error> {
    let given = values.list(name, parse)?;
    one_per_family(values, name, &given.iter().map(IpNet::addr).collect::<Vec<_>>())?;
    Ok(if given.is_empty() { vec![IpNet::new_assert(default.into(), 16)] } else { given })
}

pub(crate) fn one_per_family(values: &Values, name: &'static str, addresses: &[IpAddr]) -> Result<(), Error> {
    let ipv4 = addresses.iter().filter(|address| address.is_ipv4()).count();
    if ipv4 > 1 || addresses.len() - ipv4 > 1 {
        return Err(Error::at(&values.origin(&[name]), format!("give {name} at most one IPv4 and one IPv6 value")));
    }
    Ok(())
}

fn range(text: &str, ipv4: RangeInclusive<u8>, ipv6: RangeInclusive<u8>) -> Result<IpNet, String> {
    let range: IpNet = text.parse().map_err(|_| "write an address and a prefix length, such as 10.42.0.0/16")?;
    let lengths = if is_ipv4(&range) { ipv4 } else { ipv6 };
    if !lengths.contains(&range.prefix_len()) {
        return Err(format!("use a prefix length from /{} to /{}", lengths.start(), lengths.end()));
    }
    Ok(range.trunc())
}

/// Each node gets a /24 or a /64, and Kubernetes hands out at most 2^16 of those.
fn pod_range(text: &str) -> Result<IpNet, String> {
    range(text, 8..=24, 48..=64)
}

/// The smallest range still holds the DNS Service's default address.
fn service_range(text: &str) -> Result<IpNet, String> {
    range(text, 8..=28, 64..=124)
}

pub(crate) fn address(text: &str) -> Result<IpAddr, &'static str> {
    text.parse().map_err(|_| "write an IP address, with no port or prefix length")
}

pub(crate) fn usable_address(text: &str) -> Result<IpAddr, String> {
    let is_usable = |address: &IpAddr| !address.is_loopback() && !address.is_unspecified() && !address.is_multicast();
    let problem = "pods could not reach it; use an address of one of this machine's network interfaces";
    Ok(Some(address(text)?).filter(is_usable).ok_or(problem)?)
}

pub(crate) fn port(text: &str) -> Result<u16, &'static str> {
    text.parse().ok().filter(|&port| port != 0).ok_or("write a number from 1 to 65535")
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let bounds = text.split_once('-').and_then(|(from, to)| Some(port(from.trim()).ok()?..=port(to.trim()).ok()?));
    bounds.filter(|range| !range.is_empty()).ok_or("write two ports, the lower first, such as 30000-32767")
}
