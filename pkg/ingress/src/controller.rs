//! A server's part: keeps the table and the Ingresses' status true.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;

use coracle_api::{
    Client, Controller, Key, Kind, Mirror, NodeView, Notice, Object, Pass, ResourceExt, Scope, annotation,
};
use coracle_feed::Feed;
use coracle_workflow::Cause;
use serde_json::json;

use crate::plan::{Backends, Ingress, Service, Slice};
use crate::table::{Certificate, Table};
use crate::{HTTP_PORT, HTTPS_PORT, STATE, TABLE};

const INGRESS: Kind = Kind::new("networking.k8s.io/v1", "Ingress", "ingresses");
const CLASS: Kind = Kind::new("networking.k8s.io/v1", "IngressClass", "ingressclasses");
const CLASS_NAME: &str = "coracle";
const CONTROLLER: &str = "coracle.io/ingress";
const DEFAULT_MARK: &str = "ingressclass.kubernetes.io/is-default-class";
/// k3s's class. It is served, but not created, so that Traefik's own chart can create it.
const K3S_CLASS: &str = "traefik";

#[derive(Clone, PartialEq)]
struct Class {
    is_ours: bool,
    is_default: bool,
}

fn class(class: &Object) -> Option<Class> {
    let is_ours = class.data["spec"]["controller"] == CONTROLLER || class.name_any() == K3S_CLASS;
    Some(Class { is_ours, is_default: annotation(class, DEFAULT_MARK) == "true" })
}

fn is_served(name: &str, classes: &coracle_api::Table<Class>) -> bool {
    match classes.get(&(String::new(), name.to_owned())) {
        Some(class) => class.is_ours,
        None if name.is_empty() => classes.values().all(|class| class.is_ours || !class.is_default),
        None => [CLASS_NAME, K3S_CLASS].contains(&name),
    }
}

/// The addresses at which a load balancer has one of our ports.
fn taken_addresses(service: &Object) -> Option<Vec<IpAddr>> {
    let held = coracle_api::held_ports(service);
    let clashes = [HTTP_PORT, HTTPS_PORT].into_iter().any(|port| held.contains(&(port, "TCP".into())));
    clashes.then(|| coracle_api::published_addresses(service))
}

struct Publisher {
    feed: Feed,
    has_gateways: bool,
    ingresses: Mirror<Ingress>,
    classes: Mirror<Class>,
    services: Mirror<Service>,
    slices: Mirror<Slice>,
    balancers: Mirror<Vec<IpAddr>>,
    /// Only their versions. Those that Ingresses name are read one by one.
    secrets: Mirror<String>,
    /// With its version. `None` is a Secret that holds no usable certificate.
    fetched: BTreeMap<Key, (String, Option<Certificate>)>,
}

impl Publisher {
    async fn certificates(
        &mut self,
        client: &Client,
        served: &[(&Key, &Ingress)],
        notices: &mut Vec<Notice>,
    ) -> Result<Vec<Certificate>, Cause> {
        let mut named = Vec::new();
        for ((namespace, _), ingress) in served {
            named
                .extend(ingress.secrets().map(|(name, hosts)| ((namespace.clone(), name.to_owned()), hosts, *ingress)));
        }
        let (versions, keys) =
            (self.secrets.read_if(!named.is_empty()).await, BTreeSet::from_iter(named.iter().map(|it| it.0.clone())));
        self.fetched.retain(|key, (version, _)| keys.contains(key) && versions.get(key) == Some(version));
        let mut certificates = Vec::new();
        for (key, hosts, ingress) in named {
            if let Some(version) = versions.get(&key).filter(|_| !self.fetched.contains_key(&key)) {
                let secret = Kind::SECRET.api(client, &key.0).get_opt(&key.1).await?;
                let mut data = secret.as_ref().map(coracle_api::secret_data).unwrap_or_default();
                let [chain, key_text] = ["tls.crt", "tls.key"]
                    .map(|name| String::from_utf8(data.remove(name).unwrap_or_default()).unwrap_or_default());
                let found =
                    Some(Certificate { hosts: Vec::new(), chain, key: key_text }).filter(|it| it.parse().is_some());
                self.fetched.insert(key.clone(), (version.clone(), found));
            }
            let problem = match self.fetched.get(&key) {
                Some((_, Some(found))) => {
                    certificates.push(Certificate { hosts, ..found.clone() });
                    continue;
                }
                Some((_, None)) => "has no certificate in tls.crt with its key in tls.key; replace it",
                None => "is missing; create it, or wait for its issuer",
            };
            notices.push(ingress.subject.warning("NoCertificate", format!("the Secret {} {problem}", key.1)));
        }
        Ok(certificates)
    }
}

/// The addresses to publish, and why other nodes do not serve.
fn plan_status(serving: &BTreeMap<String, NodeView>) -> (Vec<IpAddr>, Option<String>) {
    let (mut addresses, mut trouble) = (BTreeSet::new(), None);
    for (name, node) in serving.iter().filter(|(_, node)| node.is_ready) {
        match STATE.read(node) {
            Some(Ok(())) => {
                addresses.extend(if node.external_ips.is_empty() { &node.internal_ips } else { &node.external_ips })
            }
            Some(Err(problem)) => _ = trouble.get_or_insert(format!("{name} does not serve: {problem}")),
            None => {}
        }
    }
    (addresses.into_iter().copied().collect(), trouble)
}

impl Pass for Publisher {
    async fn pass(&mut self, controller: &Controller) -> Result<(), Cause> {
        let ingresses = self.ingresses.read().await;
        let classes = self.classes.read_if(!ingresses.is_empty()).await;
        let (mut served, foreign): (Vec<_>, Vec<_>) =
            ingresses.iter().partition(|(_, it)| is_served(&it.class, &classes));
        served.sort_by_key(|(_, ingress)| ingress.created);
        let (is_used, mut notices) = (!served.is_empty(), Vec::new());
        // A pass looks at every slice, so one for each change of any would cost the square of their number.
        let named = served
            .iter()
            .flat_map(|((namespace, _), ingress)| ingress.services().map(|name| (namespace.clone(), name.to_owned())));
        let named = std::sync::Arc::new(BTreeSet::<Key>::from_iter(named));
        let also = named.clone();
        self.services.heed_only(move |key, _| named.contains(key));
        self.slices.heed_only(move |(namespace, _), slice| also.contains(&(namespace.clone(), slice.service.clone())));
        let (services, slices, taken) =
            tokio::join!(self.services.read_if(is_used), self.slices.read_if(is_used), self.balancers.read_if(is_used));
        let mut nodes = if is_used { controller.nodes().await } else { BTreeMap::new() };
        let pods = nodes.values().flat_map(|node| node.pod_ranges.clone()).collect();
        nodes.retain(|_, node| !taken.values().flatten().any(|address| node.internal_ips.contains(address)));

        let (backends, has_gateways) = (Backends::new(&services, &slices), self.has_gateways);
        let table = Table {
            nodes: nodes
                .iter()
                .map(|(name, node)| (name.clone(), node.gateways().filter(|_| has_gateways).collect()))
                .collect(),
            sites: served.iter().map(|(key, ingress)| ingress.plan(key, &backends, &mut notices)).collect(),
            certificates: self.certificates(&controller.client, &served, &mut notices).await?,
            pods,
        };
        self.feed.publish(&TABLE, &table, &BTreeMap::new());

        let (addresses, trouble) = plan_status(&nodes);
        let all_taken = "a LoadBalancer Service has port 80 or 443 on every node; move it, or name its IngressClass";
        let trouble = trouble.or((nodes.is_empty() && !taken.is_empty()).then(|| all_taken.to_owned()));
        let wanted =
            served.iter().map(|served| (served, &addresses[..])).chain(foreign.iter().map(|other| (other, &[][..])));
        for ((key, ingress), addresses) in Vec::from_iter(wanted) {
            if ingress.published != addresses {
                INGRESS.publish_addresses(&controller.client, key, addresses, &Default::default()).await?;
            }
        }
        for (_, ingress) in &served {
            notices.extend(trouble.iter().map(|trouble| ingress.subject.warning("PortInUse", trouble)));
        }
        controller.events.tell(notices).await;
        Ok(())
    }
}

/// `has_gateways` says that the pod network is ours. Runs until it is dropped.
pub async fn publish(controller: Controller, feed: Feed, has_gateways: bool) -> Infallible {
    let spec = json!({ "spec": { "controller": CONTROLLER } });
    let create = || async { Ok(CLASS.create_class(&controller.client, CLASS_NAME, DEFAULT_MARK, spec.clone()).await?) };
    coracle_api::persist("the IngressClass", create).await;
    let publisher = Publisher {
        feed,
        has_gateways,
        ingresses: controller.mirror(INGRESS, Scope::All, Ingress::of),
        classes: controller.mirror(CLASS, Scope::All, class),
        services: controller.mirror(Kind::SERVICE, Scope::All, Service::of),
        slices: controller.mirror(Kind::ENDPOINT_SLICE, Scope::All, Slice::of),
        balancers: controller.mirror(Kind::SERVICE, Scope::Fields("spec.type=LoadBalancer"), taken_addresses),
        secrets: controller.mirror(Kind::SECRET, Scope::Metadata, ResourceExt::resource_version),
        fetched: BTreeMap::new(),
    };
    controller.run("the Ingresses", publisher).await
}

/// Stops the proxies and takes back the class and the addresses, for a server on which this part is off.
pub async fn withdraw(client: &Client, feed: &Feed) -> Result<(), Cause> {
    feed.publish(&TABLE, &Table::default(), &BTreeMap::new());
    INGRESS.withdraw_addresses(client, "").await?;
    Ok(CLASS.withdraw(client, "", CLASS_NAME).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ingress_without_a_class_is_left_to_another_default() {
        let served = |is_default| {
            let classes = [((String::new(), "nginx".to_owned()), Class { is_ours: false, is_default })].into();
            ["", "coracle", "traefik", "nginx", "unknown"].map(|name| is_served(name, &classes))
        };
        assert_eq!(served(false), [true, true, true, false, false]);
        assert_eq!(served(true), [false, true, true, false, false]);
    }
}
