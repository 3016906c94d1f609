//! The few facts about Services and EndpointSlices that DNS needs, indexed by Service and by address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use hickory_proto::rr::Name;
use k8s_openapi::api::{core::v1, discovery::v1::EndpointSlice};
use kube::{Resource, ResourceExt};

use crate::service::SERVICE_NAME_LABEL;

/// Each table is `None` until its first list is complete.
#[derive(Default)]
pub struct Cluster {
    pub services: Option<Table<Service>>,
    pub slices: Option<Table<Slice>>,
}

/// The compact form of an API object.
pub trait Entry: Sized {
    type Object: Resource;

    /// The name of the Service that the object describes, and the entry. `None` if it yields no records.
    fn compact(object: &Self::Object) -> Option<(&str, Self)>;
    fn addresses(&self) -> impl Iterator<Item = IpAddr>;
}

/// `namespace/service/object`. No part can hold a slash, so a prefix selects a namespace or a Service.
type Key = Arc<str>;

pub struct Table<E> {
    entries: BTreeMap<Key, E>,
    /// By `namespace/object`, because a slice can be relabelled to another Service.
    keys: BTreeMap<Box<str>, Key>,
    by_address: BTreeSet<(IpAddr, Key)>,
}

impl<E> Default for Table<E> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), keys: BTreeMap::new(), by_address: BTreeSet::new() }
    }
}

impl<E: Entry> Table<E> {
    pub fn insert(&mut self, object: &E::Object) {
        self.remove(object);
        let Some((service, entry)) = E::compact(object) else { return };
        let (namespace, name) = (object.namespace().unwrap_or_default(), object.name_any());
        let key = Key::from(format!("{namespace}/{service}/{name}"));
        self.by_address.extend(entry.addresses().map(|address| (address, key.clone())));
        self.keys.insert(format!("{namespace}/{name}").into(), key.clone());
        self.entries.insert(key, entry);
    }

    pub fn remove(&mut self, object: &E::Object) {
        let identity = format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any());
        let Some(key) = self.keys.remove(identity.as_str()) else { return };
        for address in self.entries.remove(&key).iter().flat_map(E::addresses) {
            self.by_address.remove(&(address, key.clone()));
        }
    }

    pub fn has_namespace(&self, namespace: &str) -> bool {
        self.under(format!("{namespace}/")).next().is_some()
    }

    pub fn of_service(&self, namespace: &str, service: &str) -> impl Iterator<Item = &E> + use<'_, E> {
        self.under(format!("{namespace}/{service}/"))
    }

    /// The namespace, the Service's name and the entry, for each entry that holds the address.
    pub fn with_address(&self, address: IpAddr) -> impl Iterator<Item = (&str, &str, &E)> {
        let holders = self.by_address.range((address, Key::default())..).take_while(move |held| held.0 == address);
        holders.filter_map(|(_, key)| {
            let mut parts = key.split('/');
            Some((parts.next()?, parts.next()?, self.entries.get(key)?))
        })
    }

    fn under(&self, prefix: String) -> impl Iterator<Item = &E> {
        let from = self.entries.range(Key::from(prefix.as_str())..);
        from.take_while(move |(key, _)| key.starts_with(&prefix)).map(|(_, entry)| entry)
    }
}

pub enum Service {
    ClusterIp { addresses: Box<[IpAddr]>, ports: Box<[Port]> },
    Headless,
    ExternalName(Box<Name>),
}

pub struct Slice {
    /// Only the ready ones.
    pub endpoints: Box<[Endpoint]>,
    pub ports: Box<[Port]>,
}

pub struct Endpoint {
    pub address: IpAddr,
    pub hostname: Option<Box<str>>,
}

pub struct Port {
    /// Empty for an unnamed port.
    pub name: Box<str>,
    pub protocol: &'static str,
    pub number: u16,
}

impl Entry for Service {
    type Object = v1::Service;

    fn compact(object: &v1::Service) -> Option<(&str, Self)> {
        let (name, spec) = (object.metadata.name.as_deref()?, object.spec.as_ref()?);
        if spec.type_.as_deref() == Some("ExternalName") {
            let target = super::parse_name(spec.external_name.as_deref()?)?;
            return Some((name, Self::ExternalName(Box::new(target))));
        }
        if spec.cluster_ip.as_deref() == Some("None") {
            return Some((name, Self::Headless));
        }
        let addresses = spec.cluster_ips.as_deref().unwrap_or(spec.cluster_ip.as_slice());
        let addresses = addresses.iter().filter_map(|address| address.parse().ok()).collect();
        let ports = spec.ports.iter().flatten();
        let ports = ports.filter_map(|port| Port::new(port.name.as_deref(), port.protocol.as_deref(), port.port));
        Some((name, Self::ClusterIp { addresses, ports: ports.collect() }))
    }

    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        match self {
            Self::ClusterIp { addresses, .. } => addresses.iter().copied(),
            Self::Headless | Self::ExternalName(_) => [].iter().copied(),
        }
    }
}

impl Entry for Slice {
    type Object = EndpointSlice;

    fn compact(object: &EndpointSlice) -> Option<(&str, Self)> {
        let service = object.labels().get(SERVICE_NAME_LABEL)?;
        if object.address_type == "FQDN" {
            return None;
        }
        // Unknown readiness counts as ready. For `publishNotReadyAddresses` the controller marks every endpoint ready.
        let endpoints = object
            .endpoints
            .iter()
            .flatten()
            .filter(|endpoint| endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false))
            .flat_map(|endpoint| {
                let addresses = endpoint.addresses.iter().filter_map(|address| address.parse().ok());
                addresses.map(|address| Endpoint { address, hostname: endpoint.hostname.as_deref().map(Box::from) })
            });
        let ports = object.ports.iter().flatten();
        let ports = ports.filter_map(|port| Port::new(port.name.as_deref(), port.protocol.as_deref(), port.port?));
        Some((service, Self { endpoints: endpoints.collect(), ports: ports.collect() }))
    }

    fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.endpoints.iter().map(|endpoint| endpoint.address)
    }
}

impl Endpoint {
    /// The endpoint's label under its Service: the hostname, or else the address with dashes.
    pub fn label(&self) -> String {
        if let Some(hostname) = &self.hostname {
            return hostname.to_string();
        }
        let label = self.address.to_string().replace(['.', ':'], "-");
        // A host name cannot end in a dash, as `fd00::` would.
        if label.ends_with('-') { label + "0" } else { label }
    }
}

impl Port {
    fn new(name: Option<&str>, protocol: Option<&str>, number: i32) -> Option<Self> {
        let protocol =
            ["tcp", "udp", "sctp"].into_iter().find(|p| p.eq_ignore_ascii_case(protocol.unwrap_or("tcp")))?;
        Some(Self { name: name.unwrap_or_default().into(), protocol, number: number.try_into().ok()? })
    }
}
