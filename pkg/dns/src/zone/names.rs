//! Finds what a name under a Service, or an address, stands for.

use std::net::IpAddr;

use hickory_proto::rr::Name;

use super::table::{Endpoint, Port, Service, Slice, Table};
use crate::service;

/// The cluster's state, once both tables are complete.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub services: &'a Table<Service>,
    pub slices: &'a Table<Slice>,
}

/// What exists at a name.
pub enum Node<'a> {
    Absent,
    /// No records, but there are names below it.
    Branch,
    Apex,
    Version,
    Addresses(Vec<IpAddr>),
    Alias(&'a Name),
    Service {
        namespace: &'a str,
        name: &'a str,
        members: Vec<Member<'a>>,
    },
}

/// One address of a Service, with the ports that the name selects.
pub struct Member<'a> {
    pub address: IpAddr,
    /// `None` for a cluster IP.
    pub endpoint: Option<&'a Endpoint>,
    pub ports: Vec<u16>,
}

impl<'a> View<'a> {
    /// Looks up `<prefix>.<name>.<namespace>.svc`.
    pub fn service(self, prefix: &[&str], name: &'a str, namespace: &'a str) -> Node<'a> {
        let Some(service) = self.services.of_service(namespace, name).next() else { return Node::Absent };
        let endpoints = || {
            self.slices.of_service(namespace, name).flat_map(|slice| {
                slice.endpoints.iter().map(|endpoint| (endpoint.address, Some(endpoint), &*slice.ports))
            })
        };
        let mut candidates: Vec<(IpAddr, Option<&Endpoint>, &[Port])> = match (service, prefix) {
            (Service::ExternalName(target), []) => return Node::Alias(target),
            (Service::ExternalName(_), _) => return Node::Absent,
            (_, [label]) if !label.starts_with('_') => {
                let address = parse_dashed(label);
                let named = |e: &Endpoint| e.hostname.as_deref() == Some(label) || Some(e.address) == address;
                endpoints().filter(|(_, endpoint, _)| endpoint.is_some_and(named)).collect()
            }
            (Service::ClusterIp { addresses, ports }, _) => addresses.iter().map(|ip| (*ip, None, &**ports)).collect(),
            (Service::Headless, _) => endpoints().collect(),
        };

        let speaks = |port: &Port, label: &str| !port.name.is_empty() && label.strip_prefix('_') == Some(port.protocol);
        let selected = |port: &Port| match prefix {
            [name, protocol] => name.strip_prefix('_') == Some(&port.name) && speaks(port, protocol),
            _ => true,
        };
        match prefix {
            [protocol] if protocol.starts_with('_') => {
                let spoken = candidates.iter().flat_map(|(.., ports)| *ports).any(|port| speaks(port, protocol));
                return if spoken { Node::Branch } else { Node::Absent };
            }
            [] | [_] => {}
            [_, _] => candidates.retain(|(.., ports)| ports.iter().any(selected)),
            _ => return Node::Absent,
        }
        if candidates.is_empty() {
            return Node::Absent;
        }
        let members = candidates.into_iter().map(|(address, endpoint, ports)| Member {
            address,
            endpoint,
            ports: ports.iter().filter(|port| selected(port)).map(|port| port.number).collect(),
        });
        Node::Service { namespace, name, members: members.collect() }
    }

    /// The namespace, Service and endpoint of each name for an address.
    ///
    /// Most programs read only the first name, and a pod is often behind several Services. So a stable hostname comes
    /// first, and the endpoints of ordinary Services are named only where nothing else names the address.
    pub fn holders(self, address: IpAddr) -> Vec<(&'a str, &'a str, Option<&'a Endpoint>)> {
        let mut own: Vec<_> = self.services.with_address(address).map(|(ns, name, _)| (ns, name, None)).collect();
        let mut incidental = Vec::new();
        for (namespace, name, slice) in self.slices.with_address(address) {
            let holders = match self.services.of_service(namespace, name).next() {
                Some(Service::Headless) => &mut own,
                // Every node is an endpoint of cluster DNS. That must not hide the name its own network gives it.
                Some(_) if (namespace, name) == (service::NAMESPACE, service::NAME) => continue,
                Some(Service::ClusterIp { .. }) => &mut incidental,
                Some(Service::ExternalName(_)) | None => continue,
            };
            let endpoints = slice.endpoints.iter().filter(|endpoint| endpoint.address == address);
            holders.extend(endpoints.map(|endpoint| (namespace, name, Some(endpoint))));
        }
        let mut holders = if own.is_empty() { incidental } else { own };
        holders.sort_by_key(|(.., endpoint)| endpoint.is_some_and(|endpoint| endpoint.hostname.is_none()));
        holders
    }
}

/// Reads `10-42-0-5` or `fd00--5`.
pub fn parse_dashed(label: &str) -> Option<IpAddr> {
    if label.contains(['.', ':']) {
        return None;
    }
    label.replace('-', ".").parse().or_else(|_| label.replace('-', ":").parse()).ok()
}
