//! The cluster's records, as a pure function of its state and a question.

mod names;
mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
};

use hickory_proto::{
    op::ResponseCode,
    rr::{
        Name, RData, Record, RecordType,
        rdata::{CNAME, NS, PTR, SOA, SRV, TXT},
    },
};

pub use self::table::{Cluster, Entry, Table};
use self::{
    names::{Member, Node, View, parse_dashed},
    table::Endpoint,
};
use crate::{Error, wire::Answer};

/// Seconds for which a client may keep a record, or the absence of one.
const TTL: u32 = 5;
const SCHEMA_VERSION: &str = "1.1.0";
/// ExternalName Services followed for one question.
const MAX_ALIASES: usize = 8;

pub struct Zone {
    origin: Name,
    name_server: Name,
    name_server_addresses: Vec<IpAddr>,
    soa: Record,
}

pub enum Resolution {
    Answer(Answer),
    /// The question leads out of the cluster to `name`, through these CNAME records if any.
    Outside {
        aliases: Vec<Record>,
        name: Name,
    },
}

impl Zone {
    pub fn new(domain: &str, service_ips: &[IpAddr]) -> Result<Self, Error> {
        let build = || {
            if !domain.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
                return None;
            }
            let origin = parse_name(domain)?;
            let name_server = below(&origin, &["ns", "dns"])?;
            // The serial never changes: there are no transfers, so nothing compares it.
            let soa = SOA::new(name_server.clone(), below(&origin, &["hostmaster"])?, 1, 7200, 1800, 86400, TTL);
            let soa = record(&origin, RData::SOA(soa));
            Some(Self { origin, name_server, name_server_addresses: service_ips.to_vec(), soa })
        };
        build().ok_or_else(|| Error::Domain { domain: domain.to_owned() })
    }

    pub fn resolve(&self, cluster: &Cluster, name: &Name, kind: RecordType) -> Resolution {
        let view = cluster.services.as_ref().zip(cluster.slices.as_ref());
        let view = view.map(|(services, slices)| View { services, slices });
        let failure = || Resolution::Answer(Answer::failure(ResponseCode::ServFail));
        let mut aliases = Vec::new();
        let mut name = name.clone();
        let mut answer = loop {
            if !self.origin.zone_of(&name) {
                let Some(address) = reversed_address(&name).filter(|_| kind == RecordType::PTR) else {
                    return Resolution::Outside { aliases, name };
                };
                // Before the first sync, an upstream could deny an address that turns out to be the cluster's.
                let Some(view) = view else { return failure() };
                let records = self.pointers(view, &name, address);
                if records.is_empty() {
                    return Resolution::Outside { aliases, name };
                }
                break Answer { records, ..Answer::default() };
            }
            let Some(view) = view else { return failure() };
            let labels = self.relative_labels(&name);
            match self.find(view, &labels) {
                Node::Alias(target) if !matches!(kind, RecordType::CNAME | RecordType::ANY) => {
                    if aliases.len() == MAX_ALIASES {
                        return failure();
                    }
                    aliases.push(record(&name, RData::CNAME(CNAME(target.clone()))));
                    name = target.clone();
                }
                node => break self.answer(node, &name, kind),
            }
        };
        answer.authoritative = true;
        answer.records.splice(..0, aliases);
        Resolution::Answer(answer)
    }

    /// The labels before the origin, in lower case. One that no Kubernetes name can equal becomes `?`.
    fn relative_labels(&self, name: &Name) -> Vec<String> {
        let labels = name.iter().take(name.iter().len() - self.origin.iter().len());
        let text = |label: &[u8]| {
            let plain = label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
            if plain { String::from_utf8_lossy(label).to_ascii_lowercase() } else { "?".to_owned() }
        };
        labels.map(text).collect()
    }

    fn find<'a>(&self, view: View<'a>, labels: &'a [String]) -> Node<'a> {
        match *labels.iter().map(String::as_str).collect::<Vec<_>>() {
            [] => Node::Apex,
            ["dns-version"] => Node::Version,
            ["svc" | "pod" | "dns"] | [_, "pod"] => Node::Branch,
            ["ns", "dns"] => Node::Addresses(self.name_server_addresses.clone()),
            [address, _, "pod"] => parse_dashed(address).map_or(Node::Absent, |address| Node::Addresses(vec![address])),
            [namespace, "svc"] if view.services.has_namespace(namespace) => Node::Branch,
            [ref prefix @ .., name, namespace, "svc"] => view.service(prefix, name, namespace),
            _ => Node::Absent,
        }
    }

    fn answer(&self, node: Node, name: &Name, kind: RecordType) -> Answer {
        let mut answer = Answer::default();
        match node {
            Node::Absent => answer.code = ResponseCode::NXDomain,
            Node::Branch => {}
            Node::Apex if kind == RecordType::NS => {
                answer.records.push(record(name, RData::NS(NS(self.name_server.clone()))));
                answer.additionals = addresses(&self.name_server, self.name_server_addresses.iter().copied());
            }
            Node::Apex => answer.records.push(self.soa.clone()),
            Node::Version => {
                let text = TXT::try_from(SCHEMA_VERSION.to_owned()).expect("the version fits in a TXT string");
                answer.records.push(record(name, RData::TXT(text)));
            }
            Node::Addresses(list) => answer.records = addresses(name, list),
            Node::Alias(target) => answer.records.push(record(name, RData::CNAME(CNAME(target.clone())))),
            Node::Service { namespace, name: service, members } if kind == RecordType::SRV => {
                answer = self.locations(name, namespace, service, &members);
            }
            Node::Service { members, .. } => answer.records = addresses(name, members.iter().map(|m| m.address)),
        }
        answer.records.retain(|record| kind == RecordType::ANY || record.record_type() == kind);
        if answer.records.is_empty() {
            answer.authorities.push(self.soa.clone());
        }
        answer
    }

    /// SRV records, with their targets' addresses. Slices may overlap, and a dual-stack pod is in two of them.
    fn locations(&self, owner: &Name, namespace: &str, service: &str, members: &[Member]) -> Answer {
        let mut targets = BTreeSet::new();
        let mut glue = BTreeSet::new();
        for member in members.iter().filter(|member| !member.ports.is_empty()) {
            let Some(target) = self.name_of(namespace, service, member.endpoint) else { continue };
            targets.extend(member.ports.iter().map(|port| (target.clone(), *port)));
            glue.insert((target, member.address));
        }
        let weight = u16::try_from(100 / targets.len().clamp(1, 100)).unwrap_or(1);
        let location = |(target, port)| record(owner, RData::SRV(SRV::new(0, weight, port, target)));
        Answer {
            records: targets.into_iter().map(location).collect(),
            additionals: glue.into_iter().map(|(target, address)| record(&target, address.into())).collect(),
            ..Answer::default()
        }
    }

    fn pointers(&self, view: View, owner: &Name, address: IpAddr) -> Vec<Record> {
        let mut seen = HashSet::new();
        view.holders(address)
            .into_iter()
            .filter_map(|(namespace, service, endpoint)| self.name_of(namespace, service, endpoint))
            .filter(|name| seen.insert(name.clone()))
            .map(|name| record(owner, RData::PTR(PTR(name))))
            .collect()
    }

    /// `None` if the name would be too long for DNS.
    fn name_of(&self, namespace: &str, service: &str, endpoint: Option<&Endpoint>) -> Option<Name> {
        match endpoint {
            Some(endpoint) => below(&self.origin, &[&endpoint.label(), service, namespace, "svc"]),
            None => below(&self.origin, &[service, namespace, "svc"]),
        }
    }
}

pub fn record(name: &Name, data: RData) -> Record {
    Record::from_rdata(name.clone(), TTL, data)
}

fn addresses(name: &Name, addresses: impl IntoIterator<Item = IpAddr>) -> Vec<Record> {
    BTreeSet::from_iter(addresses).into_iter().map(|address| record(name, address.into())).collect()
}

fn below(origin: &Name, labels: &[&str]) -> Option<Name> {
    Name::from_labels(labels.iter().map(|label| label.as_bytes()).chain(origin.iter())).ok()
}

/// Reads an absolute name, with or without its final dot.
pub fn parse_name(text: &str) -> Option<Name> {
    let text = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    Name::from_labels(text.split('.').map(str::as_bytes)).ok()
}

/// The address, if the name is the reverse name of a whole one.
fn reversed_address(name: &Name) -> Option<IpAddr> {
    Some(name.parse_arpa_name().ok()?.addr()).filter(|address| Name::from(*address) == *name)
}
