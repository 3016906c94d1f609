//! What matters about policies and pods.

use std::collections::BTreeMap;
use std::net::IpAddr;

use coracle_api::{Object, ResourceExt, items, text, typed};
use ipnet::IpNet;
use serde_json::Value;

use crate::{Ports, Protocol};

pub type Labels = BTreeMap<String, String>;

/// Each requirement is a key, an operator and values.
#[derive(Clone, Default, PartialEq)]
pub struct Selector(Vec<(String, String, Vec<String>)>);

impl Selector {
    fn of(selector: &Value) -> Self {
        let equal =
            typed::<Labels>(&selector["matchLabels"]).into_iter().map(|(key, value)| (key, "In".into(), vec![value]));
        let requirement = |it: &Value| (text(&it["key"]).into(), text(&it["operator"]).into(), typed(&it["values"]));
        Self(equal.chain(items(&selector["matchExpressions"]).map(requirement)).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, operator, values)| match (operator.as_str(), labels.get(key)) {
            ("In", Some(value)) => values.contains(value),
            ("NotIn", Some(value)) => !values.contains(value),
            ("NotIn" | "DoesNotExist", None) | ("Exists", Some(_)) => true,
            _ => false,
        })
    }
}

#[derive(Clone, PartialEq)]
pub enum Peer {
    /// Without `namespaces`, those in the policy's own.
    Pods {
        namespaces: Option<Selector>,
        pods: Selector,
    },
    Ranges(Vec<IpNet>),
}

fn subtract(range: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    if holes.iter().any(|hole| hole.contains(&range)) {
        return Vec::new();
    }
    match range.subnets(range.prefix_len() + 1) {
        Ok(halves) if holes.iter().any(|hole| range.contains(hole)) => {
            halves.flat_map(|half| subtract(half, holes)).collect()
        }
        _ => vec![range],
    }
}

impl Peer {
    fn of(peer: &Value) -> Self {
        let Some(block) = peer.get("ipBlock") else {
            let namespaces = peer.get("namespaceSelector").map(Selector::of);
            return Self::Pods { namespaces, pods: Selector::of(&peer["podSelector"]) };
        };
        let parse = |range: &Value| text(range).parse().ok().map(|range: IpNet| range.trunc());
        // An exception that cannot be read must not widen the block.
        let both = parse(&block["cidr"]).zip(items(&block["except"]).map(parse).collect::<Option<Vec<_>>>());
        Self::Ranges(both.map(|(range, holes)| subtract(range, &holes)).unwrap_or_default())
    }
}

#[derive(Clone, PartialEq)]
pub enum Port {
    Numbered(Ports),
    Named(Protocol, String),
}

fn protocol(port: &Value) -> Protocol {
    match text(&port["protocol"]) {
        "UDP" => Protocol::Udp,
        "SCTP" => Protocol::Sctp,
        _ => Protocol::Tcp,
    }
}

impl Port {
    fn of(port: &Value) -> Self {
        let (first, last): (u16, u16) = (typed(&port["port"]), typed(&port["endPort"]));
        match &port["port"] {
            Value::String(name) => Self::Named(protocol(port), name.clone()),
            Value::Null => Self::Numbered((protocol(port), 0, u16::MAX)),
            _ => Self::Numbered((protocol(port), first, last.max(first))),
        }
    }
}

/// An empty list allows all.
#[derive(Clone, PartialEq)]
pub struct Allowance {
    pub peers: Vec<Peer>,
    pub ports: Vec<Port>,
}

#[derive(Clone, PartialEq)]
pub struct Policy {
    pub version: String,
    pub pods: Selector,
    /// `None` if it does not isolate in that direction.
    pub ingress: Option<Vec<Allowance>>,
    pub egress: Option<Vec<Allowance>>,
}

impl Policy {
    pub fn of(policy: &Object) -> Option<Self> {
        let spec = &policy.data["spec"];
        let direction = |kind: &str, peers: &str| {
            let allowance = |rule: &Value| Allowance {
                peers: items(&rule[peers]).map(Peer::of).collect(),
                ports: items(&rule["ports"]).map(Port::of).collect(),
            };
            items(&spec["policyTypes"])
                .any(|it| it == kind)
                .then(|| items(&spec[kind.to_lowercase()]).map(allowance).collect())
        };
        Some(Self {
            version: format!("{}/{}", policy.uid().unwrap_or_default(), policy.metadata.generation.unwrap_or_default()),
            pods: Selector::of(&spec["podSelector"]),
            ingress: direction("Ingress", "from"),
            egress: direction("Egress", "to"),
        })
    }
}

/// One that is on the pod network, or is about to be.
#[derive(Clone, PartialEq)]
pub struct Pod {
    /// As its kubelet knows it.
    pub uid: String,
    pub node: String,
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
    ports: Vec<(String, Protocol, u16)>,
}

impl Pod {
    pub fn of(pod: &Object) -> Option<Self> {
        let (spec, status) = (&pod.data["spec"], &pod.data["status"]);
        if spec["hostNetwork"] == true || ["Succeeded", "Failed"].contains(&text(&status["phase"])) {
            return None;
        }
        let ports = items(&spec["containers"]).chain(items(&spec["initContainers"])).flat_map(|it| items(&it["ports"]));
        let named =
            |port: &Value| Some((port["name"].as_str()?.to_owned(), protocol(port), typed(&port["containerPort"])));
        Some(Self {
            // Only a node can create a pod with this annotation.
            uid: pod
                .annotations()
                .get("kubernetes.io/config.mirror")
                .filter(|it| is_static(it))
                .cloned()
                .or(pod.uid())?,
            node: spec["nodeName"].as_str()?.to_owned(),
            labels: pod.labels().clone(),
            addresses: items(&status["podIPs"]).filter_map(|entry| text(&entry["ip"]).parse().ok()).collect(),
            ports: ports.filter_map(named).collect(),
        })
    }

    pub fn resolve(&self, port: &Port) -> Vec<Ports> {
        match port {
            Port::Numbered(ports) => vec![*ports],
            Port::Named(protocol, name) => {
                let found = self.ports.iter().filter(|port| (&port.0, &port.1) == (name, protocol));
                found.map(|&(_, protocol, number)| (protocol, number, number)).collect()
            }
        }
    }
}

/// The UID of a pod from a file is a hash, and that of any other a UUID.
pub fn is_static(uid: &str) -> bool {
    !uid.contains('-')
}
