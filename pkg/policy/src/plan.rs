//! Resolves selectors and named ports into addresses and numbers.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use coracle_api::{NodeView, Table};
use ipnet::IpNet;

use crate::model::{Allowance, Labels, Peer, Pod, Policy, Port};
use crate::{Guarded, Page, Ports, Protocol, Rule, basis};

const SYSTEM: &str = "kube-system";

/// A part of Coracle that runs on every node, and that policies know as the pod in `kube-system` that it replaces.
#[derive(Clone, Default)]
pub struct BuiltIn {
    pub labels: Vec<(&'static str, &'static str)>,
    /// Each port's name, its protocol, its number in that pod, and its number on the node.
    pub ports: Vec<(&'static str, Protocol, u16, u16)>,
    /// Those of its Service, by which an `ipBlock` can name it.
    pub addresses: Vec<IpAddr>,
    /// It calls pods, from the nodes' gateways.
    pub calls: bool,
}

pub struct World<'a> {
    pub policies: &'a Table<Policy>,
    pub pods: &'a Table<Pod>,
    pub namespaces: &'a Table<Labels>,
    pub nodes: &'a BTreeMap<String, NodeView>,
    pub built_in: &'a [BuiltIn],
}

/// The lists of ranges so far, each once.
#[derive(Default)]
struct Sets(HashMap<Vec<IpNet>, usize>);

impl Sets {
    fn add(&mut self, ranges: impl IntoIterator<Item = IpNet>) -> usize {
        let next = self.0.len();
        *self.0.entry(IpNet::aggregate(&Vec::from_iter(ranges))).or_insert(next)
    }
}

fn ranges(addresses: &[IpAddr]) -> impl Iterator<Item = IpNet> {
    addresses.iter().map(|&address| address.into())
}

/// A policy with its peers looked up, which is the same for each pod that it selects.
struct Resolved<'a> {
    policy: &'a Policy,
    ingress: Option<Vec<(Option<usize>, &'a [Port])>>,
    egress: Option<Vec<Rule>>,
}

impl World<'_> {
    /// Whether a rule in a policy of the namespace `home` covers a pod.
    fn covers(&self, rule: &Allowance, home: &str, (namespace, labels, addresses): (&str, &Labels, &[IpAddr])) -> bool {
        let is_peer = |peer: &Peer| match peer {
            Peer::Pods { namespaces: None, pods } => namespace == home && pods.matches(labels),
            Peer::Pods { namespaces: Some(namespaces), pods } => {
                let own = || self.namespaces.get(&(String::new(), namespace.to_owned()));
                pods.matches(labels) && own().is_some_and(|labels| namespaces.matches(labels))
            }
            Peer::Ranges(ranges) => addresses.iter().any(|address| ranges.iter().any(|range| range.contains(address))),
        };
        rule.peers.is_empty() || rule.peers.iter().any(is_peer)
    }

    fn built_in_among(&self, rule: &Allowance, home: &str) -> Vec<&BuiltIn> {
        let labels =
            |part: &BuiltIn| part.labels.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
        self.built_in.iter().filter(|part| self.covers(rule, home, (SYSTEM, &labels(part), &part.addresses))).collect()
    }

    /// `None` is any. A block that has one of a pod's addresses does not bring in its other.
    fn peers(
        &self,
        rule: &Allowance,
        home: &str,
        more: impl Iterator<Item = IpAddr>,
        sets: &mut Sets,
    ) -> Option<usize> {
        let pods =
            self.pods.iter().filter(|((namespace, _), pod)| self.covers(rule, home, (namespace, &pod.labels, &[])));
        let blocks = rule.peers.iter().flat_map(|peer| if let Peer::Ranges(ranges) = peer { &ranges[..] } else { &[] });
        let all = pods.flat_map(|(_, pod)| ranges(&pod.addresses)).chain(blocks.copied()).chain(more.map(IpNet::from));
        (!rule.peers.is_empty()).then(|| sets.add(all))
    }

    fn plan_egress(&self, rule: &Allowance, home: &str, sets: &mut Sets) -> Vec<Rule> {
        let (peers, mut rules) = (self.peers(rule, home, std::iter::empty(), sets), Vec::new());
        rules.extend(rule.ports.is_empty().then_some(Rule { peers, ports: None }));
        // A name stands for another number in each pod.
        let mut holders = BTreeMap::<Ports, Vec<IpNet>>::new();
        for port in &rule.ports {
            if let Port::Numbered(ports) = port {
                rules.push(Rule { peers, ports: Some(*ports) });
                continue;
            }
            for ((namespace, _), pod) in self.pods {
                let is_covered = |address: &&IpAddr| self.covers(rule, home, (namespace, &pod.labels, &[**address]));
                for ports in pod.resolve(port) {
                    holders
                        .entry(ports)
                        .or_default()
                        .extend(pod.addresses.iter().filter(is_covered).map(|&it| IpNet::from(it)));
                }
            }
        }
        for &(name, protocol, known, real) in self.built_in_among(rule, home).into_iter().flat_map(|part| &part.ports) {
            let names_it = |port: &Port| match port {
                Port::Numbered((asked, first, last)) => *asked == protocol && (first..=last).contains(&&known),
                Port::Named(asked, asked_name) => (*asked, asked_name.as_str()) == (protocol, name),
            };
            if rule.ports.is_empty() || rule.ports.iter().any(names_it) {
                let nodes = self.nodes.values().flat_map(|node| ranges(&node.internal_ips));
                holders.entry((protocol, real, real)).or_default().extend(nodes);
            }
        }
        holders.retain(|_, ranges| !ranges.is_empty());
        rules.extend(
            holders.into_iter().map(|(ports, ranges)| Rule { peers: Some(sets.add(ranges)), ports: Some(ports) }),
        );
        rules
    }

    fn resolve<'p>(&self, home: &str, policy: &'p Policy, sets: &mut Sets) -> Resolved<'p> {
        let mut inward = |rule: &'p Allowance| {
            let calls = self.built_in_among(rule, home).iter().any(|part| part.calls);
            (
                self.peers(rule, home, self.nodes.values().filter(|_| calls).flat_map(NodeView::gateways), sets),
                &rule.ports[..],
            )
        };
        let ingress = policy.ingress.as_ref().map(|rules| rules.iter().map(&mut inward).collect());
        let egress = policy
            .egress
            .as_ref()
            .map(|rules| rules.iter().flat_map(|rule| self.plan_egress(rule, home, sets)).collect());
        Resolved { policy, ingress, egress }
    }

    /// By node.
    pub fn plan(&self) -> BTreeMap<String, Page> {
        let (mut sets, mut by_namespace) = (Sets::default(), BTreeMap::<&str, Vec<Resolved<'_>>>::new());
        for ((namespace, _), policy) in self.policies {
            by_namespace.entry(namespace).or_default().push(self.resolve(namespace, policy, &mut sets));
        }
        let mut pages = BTreeMap::<String, Page>::new();
        for (home, policies) in by_namespace {
            let basis = basis(policies.iter().map(|resolved| resolved.policy));
            let pods =
                self.pods.range((home.to_owned(), String::new())..).take_while(|((namespace, _), _)| namespace == home);
            for (_, pod) in pods {
                pages.entry(pod.node.clone()).or_default().pods.insert(pod.uid.clone(), guard(pod, &policies, &basis));
            }
        }
        let sets: BTreeMap<usize, Vec<IpNet>> = sets.0.into_iter().map(|(ranges, index)| (index, ranges)).collect();
        pages.values_mut().for_each(|page| take_sets(page, &sets));
        pages
    }
}

fn guard(pod: &Pod, policies: &[Resolved<'_>], basis: &str) -> Guarded {
    let mut guarded =
        Guarded { basis: basis.to_owned(), addresses: pod.addresses.clone(), ingress: None, egress: None };
    for resolved in policies.iter().filter(|resolved| resolved.policy.pods.matches(&pod.labels)) {
        if let Some(allowed) = &resolved.ingress {
            let rules = guarded.ingress.get_or_insert_default();
            for &(peers, ports) in allowed {
                rules.extend(ports.is_empty().then_some(Rule { peers, ports: None }));
                rules.extend(
                    ports.iter().flat_map(|port| pod.resolve(port)).map(|ports| Rule { peers, ports: Some(ports) }),
                );
            }
        }
        if let Some(rules) = &resolved.egress {
            guarded.egress.get_or_insert_default().extend_from_slice(rules);
        }
    }
    guarded
}

/// Gives a page only the sets that it uses, so that it does not change with the others.
fn take_sets(page: &mut Page, all: &BTreeMap<usize, Vec<IpNet>>) {
    let mut renumbered = BTreeMap::new();
    let rules = page.pods.values_mut().flat_map(|pod| pod.ingress.iter_mut().chain(&mut pod.egress).flatten());
    for index in rules.filter_map(|rule| rule.peers.as_mut()) {
        *index = *renumbered.entry(*index).or_insert_with(|| {
            page.sets.push(all[index].clone());
            page.sets.len() - 1
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(namespace: &str, name: &str, last: u8, port: u16) -> (coracle_api::Key, Pod) {
        let pod = json!({
            "metadata": { "uid": name, "labels": { "app": name } },
            "spec": { "nodeName": "n", "containers": [{ "ports": [{ "name": "web", "containerPort": port }] }] },
            "status": { "podIPs": [{ "ip": format!("10.42.0.{last}") }] },
        });
        ((namespace.into(), name.into()), Pod::of(&serde_json::from_value(pod).unwrap()).unwrap())
    }

    /// The rules that one rule of a policy gives the pod `a`.
    fn check(direction: &str, rule: Value) -> Vec<String> {
        let spec = json!({ "podSelector": { "matchLabels": { "app": "a" } }, "policyTypes": [direction], direction.to_lowercase(): [rule] });
        let policy = Policy::of(&serde_json::from_value(json!({ "metadata": {}, "spec": spec })).unwrap()).unwrap();
        let namespace = |name: &str| ((String::new(), name.to_owned()), [("name".to_owned(), name.to_owned())].into());
        let (internal_ips, pod_ranges) = (vec![[192, 0, 2, 1].into()], vec!["10.42.0.0/24".parse().unwrap()]);
        let dns = BuiltIn {
            labels: vec![("k8s-app", "kube-dns")],
            ports: vec![("dns", Protocol::Udp, 53, 10053)],
            ..Default::default()
        };
        let world = World {
            policies: &[(("x".into(), "p".into()), policy)].into(),
            pods: &[pod("x", "a", 10, 80), pod("x", "b", 20, 81), pod("y", "c", 30, 82)].into(),
            namespaces: &["x", "y", SYSTEM].map(namespace).into(),
            nodes: &[("n".to_owned(), NodeView { internal_ips, pod_ranges, ..Default::default() })].into(),
            built_in: &[dns, BuiltIn { calls: true, ..Default::default() }],
        };
        let page = &world.plan()["n"];
        assert!(page.pods["b"].ingress.is_none() && page.pods["b"].egress.is_none() && !page.pods.contains_key("c"));
        let show = |rule: &Rule| format!("{:?} {:?}", rule.peers.map(|index| &page.sets[index]), rule.ports);
        let rules = page.pods["a"].ingress.iter().chain(&page.pods["a"].egress).flatten();
        rules.map(|rule| show(rule).replace("Some", "").replace("/32", "").replace(['(', ')'], "")).collect()
    }

    #[test]
    fn a_named_port_is_that_of_whichever_pod_is_called() {
        let (others, ports) = (
            json!([{ "namespaceSelector": {}, "podSelector": { "matchExpressions": [{ "key": "app", "operator": "In", "values": ["b", "c"] }] } }]),
            json!([{ "port": "web" }]),
        );
        assert_eq!(
            check("Ingress", json!({ "from": others, "ports": ports })),
            ["[10.42.0.20, 10.42.0.30] Tcp, 80, 80"]
        );
        assert_eq!(
            check("Egress", json!({ "to": others, "ports": ports })),
            ["[10.42.0.20] Tcp, 81, 81", "[10.42.0.30] Tcp, 82, 82"]
        );
    }

    #[test]
    fn a_selector_that_matches_nothing_allows_nothing() {
        assert_eq!(
            check("Ingress", json!({ "from": [{ "podSelector": { "matchLabels": { "app": "c" } } }] })),
            ["[] None"]
        );
        assert!(check("Ingress", json!({ "ports": [{ "port": "other" }] })).is_empty());
        assert_eq!(check("Ingress", json!({})), ["None None"]);
    }

    #[test]
    fn exceptions_are_cut_out_of_a_block() {
        let block = json!([{ "ipBlock": { "cidr": "10.0.0.0/8", "except": ["10.64.0.0/10"] } }]);
        let ports = json!([{ "protocol": "UDP", "port": 5, "endPort": 9 }]);
        assert_eq!(check("Egress", json!({ "to": block, "ports": ports })), ["[10.0.0.0/10, 10.128.0.0/9] Udp, 5, 9"]);
    }

    #[test]
    fn dns_and_the_ingress_count_as_pods_in_kube_system() {
        let system = json!([{ "namespaceSelector": { "matchLabels": { "name": SYSTEM } } }]);
        assert_eq!(check("Ingress", json!({ "from": system })), ["[10.42.0.1] None"]);
        let rules = check("Egress", json!({ "to": system, "ports": [{ "protocol": "UDP", "port": 53 }] }));
        assert_eq!(rules, ["[] Udp, 53, 53", "[192.0.2.1] Udp, 10053, 10053"]);
    }
}
