//! Reads name servers from resolv.conf, and chooses between the copies that a host keeps.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    path::{Path, PathBuf},
};

/// As many as the C library uses.
const MAX_UPSTREAMS: usize = 3;
const SYSTEM: &str = "/etc/resolv.conf";
/// The system's file, then the lists of real servers that local stub resolvers keep.
const CANDIDATES: [&str; 3] = [SYSTEM, "/run/systemd/resolve/resolv.conf", "/run/NetworkManager/no-stub-resolv.conf"];

/// Picks the file that the kubelet gives to pods with `dnsPolicy: Default`: the first with a name server that can be
/// reached from a pod's network, where the host's loopback cannot. `read` returns a file's text.
pub fn pod_resolv_conf(read: impl Fn(&Path) -> Option<String>) -> Option<PathBuf> {
    let reachable = |address: IpAddr| {
        let address = address.to_canonical();
        // IPv4 link-local addresses are routed, and some clouds put their resolver on one.
        let on_link = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        !(address.is_loopback() || address.is_unspecified() || address.is_multicast() || on_link)
    };
    first_with(read, |server| server.parse().is_ok_and(reachable))
}

/// Picks the file for [`Settings::resolv_conf`](crate::Settings): `/etc/resolv.conf`, unless it names no server and a
/// local resolver's own list does. A loopback stub is kept, since it knows which network serves which domain.
pub fn host_resolv_conf(read: impl Fn(&Path) -> Option<String>) -> PathBuf {
    first_with(read, |server| parse_server(server, |_| Some(0)).is_some()).unwrap_or_else(|| SYSTEM.into())
}

fn first_with(read: impl Fn(&Path) -> Option<String>, usable: impl Fn(&str) -> bool) -> Option<PathBuf> {
    CANDIDATES.into_iter().map(PathBuf::from).find(|path| read(path).is_some_and(|text| servers(&text).any(&usable)))
}

/// Where this server itself is reached.
#[derive(Clone)]
pub(crate) struct OwnAddresses {
    pub listen: Vec<SocketAddr>,
    pub service_ips: Vec<IpAddr>,
}

impl OwnAddresses {
    pub fn has(&self, server: &SocketAddr) -> bool {
        self.listen.contains(server) || self.service_ips.contains(&server.ip())
    }
}

/// The servers to forward to, in order. `interface` gives the index for an interface's name.
pub(crate) fn plan_upstreams(
    text: &str,
    own: &OwnAddresses,
    interface: impl Fn(&str) -> Option<u32>,
) -> Vec<SocketAddr> {
    let mut upstreams = Vec::new();
    for server in servers(text).filter_map(|server| parse_server(server, &interface)) {
        if !own.has(&server) && !upstreams.contains(&server) && upstreams.len() < MAX_UPSTREAMS {
            upstreams.push(server);
        }
    }
    upstreams
}

fn servers(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}').lines().filter_map(|line| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        (words.next()? == "nameserver").then(|| words.next())?
    })
}

/// Reads `192.0.2.1`, `fe80::1%eth0` and, as an extension, `192.0.2.1:5353` or `[2001:db8::1]:5353`.
fn parse_server(text: &str, interface: impl Fn(&str) -> Option<u32>) -> Option<SocketAddr> {
    let mut server = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 53))).ok().or_else(|| {
        let (address, scope) = text.split_once('%')?;
        let scope = scope.parse().ok().or_else(|| interface(scope))?;
        Some(SocketAddrV6::new(address.parse().ok()?, 53, 0, scope).into())
    })?;
    // Give each destination one spelling, so that none slips past the comparison with our own addresses.
    server.set_ip(match server.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        address => address,
    });
    (!server.ip().is_multicast() && server.port() != 0).then_some(server)
}

#[cfg(test)]
mod tests;
