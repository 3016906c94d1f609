//! Decides which Service gets which addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use coracle_api::{Key, NodeView, Notice, Subject, Table};

use crate::ANSWER;

const ENABLE_LABEL: &str = "svccontroller.k3s.cattle.io/enablelb";
pub const POOL_LABEL: &str = "svccontroller.k3s.cattle.io/lbpool";
const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// A number and a protocol.
pub type Port = (u16, String);

#[derive(Clone, Default, PartialEq)]
pub struct Balancer {
    pub subject: Subject,
    pub created: i64,
    pub ports: BTreeSet<Port>,
    /// Those of its ports that the nodes have found free. An edit can add others.
    pub held: BTreeSet<Port>,
    pub is_local: bool,
    pub families: Vec<String>,
    pub pool: Option<String>,
    pub published: Vec<IpAddr>,
}

impl Balancer {
    /// A node behind NAT gets its packets at the internal address, so the external one alone would not do.
    fn addresses_on(&self, node: &NodeView) -> Vec<IpAddr> {
        let fits = |ip: &IpAddr| self.families.iter().any(|family| (family == "IPv4") == ip.is_ipv4());
        node.external_ips.iter().chain(&node.internal_ips).copied().filter(fits).collect()
    }
}

/// A Service's addresses, and the ports that it holds at them.
pub type Grant = (Vec<IpAddr>, BTreeSet<Port>);

/// `hosts` are the nodes with a ready endpoint of each Service, and `asked` is the digest of all Services' ports.
pub fn plan(
    balancers: &Table<Balancer>,
    nodes: &BTreeMap<String, NodeView>,
    hosts: &BTreeMap<Key, BTreeSet<String>>,
    asked: &str,
) -> (BTreeMap<Key, Grant>, Vec<Notice>) {
    let is_enabled = |node: &NodeView| node.labels.get(ENABLE_LABEL).is_some_and(|value| value == "true");
    let is_opt_in = nodes.values().any(is_enabled);
    let is_usable =
        |node: &NodeView| node.is_ready && (is_enabled(node) || !is_opt_in) && !node.labels.contains_key(EXCLUDE_LABEL);
    let usable = nodes.iter().filter(|(_, node)| is_usable(node));
    let usable: Vec<_> = usable.map(|(name, node)| (name, node, ANSWER.read(node).unwrap_or_default())).collect();

    // Whoever has a port keeps it.
    let mut order = Vec::from_iter(balancers);
    order.sort_by_key(|(_, balancer)| (balancer.held.is_empty(), balancer.held != balancer.ports, balancer.created));
    let (mut holders, mut planned, mut notices) =
        (BTreeMap::<(&String, &Port), &Key>::new(), BTreeMap::new(), Vec::new());
    for (key, balancer) in order {
        let (mut addresses, mut clash, mut is_checked) = (Vec::new(), None, true);
        let is_in_pool =
            |node: &NodeView| balancer.pool.is_none() || node.labels.get(POOL_LABEL) == balancer.pool.as_ref();
        for (name, node, answer) in usable.iter().filter(|(_, node, _)| is_in_pool(node)) {
            let holder = |port| match holders.get(&(*name, port)) {
                Some((namespace, service)) => Some((port, format!("the Service {namespace}/{service}"))),
                None => answer.busy.contains(port).then(|| (port, "a program of the node's own".to_owned())),
            };
            if let Some(((number, protocol), holder)) = balancer.ports.iter().find_map(holder) {
                let remedy = match number {
                    80 | 443 => "choose another port, or if it is the built-in ingress, add --disable traefik",
                    _ => "choose another port",
                };
                clash.get_or_insert(format!("port {number}/{protocol} on {name} belongs to {holder}; {remedy}"));
                continue;
            }
            holders.extend(balancer.ports.iter().map(|port| ((*name, port), key)));
            let own = balancer.addresses_on(node);
            let is_cleared = answer.checked == asked || own.iter().any(|ip| balancer.published.contains(ip));
            if is_cleared && (!balancer.is_local || hosts.get(key).is_some_and(|hosts| hosts.contains(*name))) {
                addresses.extend(own);
                is_checked &= answer.checked == asked;
            }
        }
        let mut seen = BTreeSet::new();
        addresses.retain(|address| seen.insert(*address));
        notices.extend(clash.map(|clash| balancer.subject.warning("PortInUse", clash)));
        let held = if is_checked { &balancer.ports } else { &balancer.held };
        let held = held.iter().filter(|_| !addresses.is_empty()).cloned().collect();
        planned.insert(key.clone(), (addresses, held));
    }
    (planned, notices)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(number: u8, checked: &str, busy: &[u16]) -> (String, NodeView) {
        let busy = Vec::from_iter(busy.iter().map(|port| (port, "TCP")));
        let answer = serde_json::json!({ "checked": checked, "busy": busy }).to_string();
        let (internal_ips, annotations) =
            (vec![[192, 0, 2, number].into()], [("coracle.io/ports".into(), answer)].into());
        (format!("n{number}"), NodeView { is_ready: true, internal_ips, annotations, ..Default::default() })
    }

    fn service(created: i64, port: u16) -> Balancer {
        Balancer { created, ports: [(port, "TCP".into())].into(), families: vec!["IPv4".into()], ..Default::default() }
    }

    /// The last byte of each Service's addresses, and the number of Events. Only `n2` has endpoints.
    fn check<const N: usize>(services: &[Balancer], nodes: [(String, NodeView); N]) -> String {
        let services: Table<_> =
            (0..).zip(services).map(|(n, it)| (("ns".into(), format!("s{n}")), it.clone())).collect();
        let hosts = services.keys().map(|key| (key.clone(), ["n2".to_owned()].into())).collect();
        let (planned, notices) = plan(&services, &nodes.into(), &hosts, "now");
        format!("{:?} {}", Vec::from_iter(planned.values().map(|grant| &grant.0)), notices.len())
            .replace("192.0.2.", "")
    }

    #[test]
    fn a_node_is_used_once_it_has_found_the_ports_free() {
        let nodes = [node(1, "now", &[22]), node(2, "now", &[]), node(3, "before", &[])];
        assert_eq!(check(&[service(0, 22)], nodes), "[[2]] 1");
    }

    #[test]
    fn a_service_keeps_its_addresses_while_a_newcomers_ports_are_checked() {
        let old = Balancer { published: vec![[192, 0, 2, 1].into()], ..service(0, 80) };
        assert_eq!(check(&[old, service(1, 81)], [node(1, "before", &[])]), "[[1], []] 0");
    }

    #[test]
    fn a_port_goes_to_its_holder_and_otherwise_to_the_oldest() {
        assert_eq!(check(&[service(2, 80), service(1, 80)], [node(1, "now", &[])]), "[[], [1]] 1");
        let edited = Balancer { published: vec![[192, 0, 2, 1].into()], ..service(1, 80) };
        let holder = Balancer { created: 2, held: edited.ports.clone(), ..edited.clone() };
        assert_eq!(check(&[holder, edited, service(0, 80)], [node(1, "now", &[])]), "[[1], [], []] 2");
    }

    #[test]
    fn pools_and_local_traffic_narrow_the_nodes() {
        let mut nodes = [node(1, "now", &[]), node(2, "now", &[])];
        nodes[0].1.labels.insert(POOL_LABEL.into(), "front".into());
        let pooled = Balancer { pool: Some("front".into()), ..service(0, 80) };
        assert_eq!(check(&[pooled, Balancer { is_local: true, ..service(0, 81) }], nodes), "[[1], [2]] 0");
    }
}
