//! Publishes the nodes' servers as the Service `kube-system/kube-dns`.

use std::{collections::BTreeMap, fmt::Debug, net::IpAddr};

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::{
    api::{
        core::v1::{Node, Service, ServicePort, ServiceSpec},
        discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    },
    apimachinery::pkg::{
        apis::meta::v1::{ObjectMeta, OwnerReference},
        util::intstr::IntOrString,
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, PORT};

pub(crate) const NAMESPACE: &str = "kube-system";
pub(crate) const NAME: &str = "kube-dns";
pub(crate) const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";
const SERVICE_MANAGER_LABEL: &str = "app.kubernetes.io/managed-by";
const SLICE_MANAGER_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
/// Both the value of those labels and the field manager.
const MANAGER: &str = "coracle-dns";
const PORTS: [(&str, &str); 2] = [("dns", "UDP"), ("dns-tcp", "TCP")];
const MAX_OBJECT_NAME: usize = 253;

/// Applies the Service, and recreates it if a cluster IP has to change. The first address is the primary one.
///
/// A `kube-dns` that belongs to another DNS server is left alone and reported as [`Error::ForeignService`].
/// Cancellation can leave the Service deleted; the next call creates it.
pub async fn ensure_service(client: &Client, service_ips: &[IpAddr]) -> Result<(), Error> {
    let wanted = render_service(service_ips)?;
    let api = Api::<Service>::namespaced(client.clone(), NAMESPACE);
    if let Some(existing) = api.get_opt(NAME).await.map_err(failed::<Service>("read", NAME))? {
        match plan_update(&existing, service_ips) {
            Update::InPlace => {}
            Update::Recreate => delete(&api, &existing).await?,
            Update::Foreign => return Err(Error::ForeignService),
        }
    }
    apply(&api, &wanted).await
}

/// Applies the node's EndpointSlice for each IP family in `addresses`, and deletes that of a family it has lost.
///
/// The slices are owned by the Node, so they are collected with it. Safe to cancel and to repeat.
pub async fn ensure_node_endpoints(client: &Client, node: &Node, addresses: &[IpAddr]) -> Result<(), Error> {
    let api = Api::<EndpointSlice>::namespaced(client.clone(), NAMESPACE);
    for slice in render_slices(node, addresses)? {
        if slice.endpoints.iter().flatten().next().is_some() {
            apply(&api, &slice).await?;
        } else {
            delete(&api, &slice).await?;
        }
    }
    Ok(())
}

/// Deletes our Service and our slices, but nothing that another DNS server made or took over. Safe to cancel and to
/// repeat.
pub async fn remove_service(client: &Client) -> Result<(), Error> {
    let services = Api::<Service>::namespaced(client.clone(), NAMESPACE);
    if let Some(service) = services.get_opt(NAME).await.map_err(failed::<Service>("read", NAME))?.filter(is_ours) {
        delete(&services, &service).await?;
    }
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), NAMESPACE);
    let ours = ListParams::default().labels(&format!("{SERVICE_NAME_LABEL}={NAME},{SLICE_MANAGER_LABEL}={MANAGER}"));
    for slice in slices.list(&ours).await.map_err(failed::<EndpointSlice>("list", "kube-dns-*"))? {
        delete(&slices, &slice).await?;
    }
    Ok(())
}

#[derive(Debug, PartialEq)]
enum Update {
    InPlace,
    Recreate,
    Foreign,
}

fn plan_update(existing: &Service, service_ips: &[IpAddr]) -> Update {
    let current = existing.spec.iter().flat_map(|spec| spec.cluster_ips.iter().flatten());
    if !is_ours(existing) {
        Update::Foreign
    } else if current.zip(service_ips).all(|(current, wanted)| current.parse() == Ok(*wanted)) {
        // The API lets a second family come and go, but no address change.
        Update::InPlace
    } else {
        Update::Recreate
    }
}

/// Applying CoreDNS's manifest over our Service keeps our label but adds a selector.
fn is_ours(service: &Service) -> bool {
    let selects = service.spec.iter().flat_map(|spec| &spec.selector).any(|selector| !selector.is_empty());
    !selects && service.labels().get(SERVICE_MANAGER_LABEL).is_some_and(|manager| manager == MANAGER)
}

fn render_service(service_ips: &[IpAddr]) -> Result<Service, Error> {
    let policy = match service_ips {
        [_] => "SingleStack",
        [first, second] if family(first) != family(second) => "RequireDualStack",
        _ => return Err(Error::ServiceIps { given: service_ips.to_vec() }),
    };
    let ports = PORTS.map(|(name, protocol)| ServicePort {
        name: Some(name.into()),
        protocol: Some(protocol.into()),
        port: 53,
        target_port: Some(IntOrString::Int(PORT.into())),
        ..ServicePort::default()
    });
    let labels = [
        ("k8s-app", NAME),
        ("kubernetes.io/cluster-service", "true"),
        ("kubernetes.io/name", "KubeDNS"),
        (SERVICE_MANAGER_LABEL, MANAGER),
    ];
    Ok(Service {
        metadata: metadata(NAME.into(), &labels),
        spec: Some(ServiceSpec {
            type_: Some("ClusterIP".into()),
            cluster_ip: service_ips.first().map(IpAddr::to_string),
            cluster_ips: Some(service_ips.iter().map(IpAddr::to_string).collect()),
            ip_families: Some(service_ips.iter().map(|address| family(address).into()).collect()),
            ip_family_policy: Some(policy.into()),
            internal_traffic_policy: Some("Local".into()),
            ports: Some(ports.into()),
            ..ServiceSpec::default()
        }),
        status: None,
    })
}

/// A slice for each family, without endpoints if the node has no address in it.
fn render_slices(node: &Node, addresses: &[IpAddr]) -> Result<[EndpointSlice; 2], Error> {
    let (Some(name), Some(uid)) = (&node.metadata.name, &node.metadata.uid) else {
        return Err(Error::UnregisteredNode);
    };
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Node".into(),
        name: name.clone(),
        uid: uid.clone(),
        ..OwnerReference::default()
    };
    let endpoint = |address: &IpAddr| Endpoint {
        addresses: vec![address.to_string()],
        conditions: Some(EndpointConditions { ready: Some(true), serving: Some(true), terminating: Some(false) }),
        node_name: Some(name.clone()),
        ..Endpoint::default()
    };
    let ports = PORTS.map(|(name, protocol)| EndpointPort {
        name: Some(name.into()),
        protocol: Some(protocol.into()),
        port: Some(PORT.into()),
        app_protocol: None,
    });
    let labels = [("k8s-app", NAME), (SERVICE_NAME_LABEL, NAME), (SLICE_MANAGER_LABEL, MANAGER)];
    Ok(["IPv4", "IPv6"].map(|kind| EndpointSlice {
        metadata: ObjectMeta {
            owner_references: Some(vec![owner.clone()]),
            ..metadata(slice_name(name, kind), &labels)
        },
        address_type: kind.into(),
        endpoints: Some(addresses.iter().filter(|address| family(address) == kind).map(endpoint).collect()),
        ports: Some(ports.to_vec()),
    }))
}

fn slice_name(node: &str, family: &str) -> String {
    let prefix = format!("{NAME}-{}-", family.to_ascii_lowercase());
    if prefix.len() + node.len() <= MAX_OBJECT_NAME {
        prefix + node
    } else {
        prefix + &hex::encode(digest(&SHA256, node.as_bytes()))
    }
}

fn metadata(name: String, labels: &[(&str, &str)]) -> ObjectMeta {
    let labels: BTreeMap<_, _> = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    ObjectMeta { name: Some(name), namespace: Some(NAMESPACE.into()), labels: Some(labels), ..ObjectMeta::default() }
}

fn family(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

async fn apply<K>(api: &Api<K>, object: &K) -> Result<(), Error>
where
    K: Resource + k8s_openapi::Resource + Clone + Debug + Serialize + DeserializeOwned,
{
    let name = object.name_any();
    let outcome = api.patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object)).await;
    outcome.map(drop).map_err(failed::<K>("apply", &name))
}

/// An object that was read is deleted only in that version, since another writer may have taken it over meanwhile.
async fn delete<K>(api: &Api<K>, object: &K) -> Result<(), Error>
where
    K: Resource + k8s_openapi::Resource + Clone + Debug + DeserializeOwned,
{
    let name = object.name_any();
    let unchanged = Preconditions { uid: object.uid(), resource_version: object.resource_version() };
    match api.delete(&name, &DeleteParams::default().preconditions(unchanged)).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        outcome => outcome.map(drop).map_err(failed::<K>("delete", &name)),
    }
}

fn failed<K: k8s_openapi::Resource>(action: &'static str, name: &str) -> impl FnOnce(kube::Error) -> Error {
    move |source| Error::Api { action, kind: K::KIND, name: name.into(), source: Box::new(source) }
}

#[cfg(test)]
mod tests;
