//! Enforces NetworkPolicy.
//!
//! The servers resolve selectors into a [`Page`] of addresses and ports for each node, which renders it into one nftables
//! table. The last CNI plugin is a gate: it holds each new pod until the table covers it.
//!
//! Invariant: no container of a pod starts before the policies that existed by then are in force.

mod enforcer;
mod gate;
mod model;
mod plan;
mod render;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;

use coracle_api::{Controller, Kind, Mirror, Pass, ResourceExt, Scope};
use coracle_feed::{Feed, Topic};
use coracle_workflow::Cause;
pub use enforcer::Enforcer;
pub use gate::{PLUGIN, run_plugin};
use ipnet::IpNet;
pub use plan::BuiltIn;
use serde::{Deserialize, Serialize};

use crate::model::{Labels, Pod, Policy};

const POLICY: Kind = Kind::new("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies");
const NAMESPACE: Kind = Kind::new("v1", "Namespace", "namespaces");
const PAGE: Topic<Page> = Topic::new("policy");

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Page {
    /// The lists of ranges that rules refer to. None overlaps within itself.
    sets: Vec<Vec<IpNet>>,
    /// By UID, the node's pods in every namespace that has a policy.
    pods: BTreeMap<String, Guarded>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Guarded {
    /// The [`basis`] of its namespace.
    basis: String,
    addresses: Vec<IpAddr>,
    /// `None` allows everything.
    ingress: Option<Vec<Rule>>,
    egress: Option<Vec<Rule>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Rule {
    /// An index into the sets. `None` is any.
    peers: Option<usize>,
    /// `None` is any.
    ports: Option<Ports>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

/// A protocol, and the first and the last port.
type Ports = (Protocol, u16, u16);

/// Stands for exactly these versions of a namespace's policies.
fn basis<'a>(policies: impl Iterator<Item = &'a Policy>) -> String {
    let mut versions = Vec::from_iter(policies.map(|policy| policy.version.as_str()));
    versions.sort_unstable();
    coracle_pki::sha256_hex(versions.join(" ").as_bytes())[..16].to_owned()
}

struct Planner {
    feed: Feed,
    built_in: Vec<BuiltIn>,
    policies: Mirror<Policy>,
    pods: Mirror<Pod>,
    namespaces: Mirror<Labels>,
}

impl Pass for Planner {
    async fn pass(&mut self, controller: &Controller) -> Result<(), Cause> {
        let policies = self.policies.read().await;
        let is_used = !policies.is_empty();
        let (pods, namespaces) = tokio::join!(self.pods.read_if(is_used), self.namespaces.read_if(is_used));
        let nodes = if is_used { controller.nodes().await } else { BTreeMap::new() };
        let world = plan::World {
            policies: &policies,
            pods: &pods,
            namespaces: &namespaces,
            nodes: &nodes,
            built_in: &self.built_in,
        };
        self.feed.publish(&PAGE, &Page::default(), &world.plan());
        Ok(())
    }
}

/// A server's part. Runs until it is dropped.
pub async fn publish(controller: Controller, feed: Feed, built_in: Vec<BuiltIn>) -> Infallible {
    let planner = Planner {
        feed,
        built_in,
        policies: controller.mirror(POLICY, Scope::All, Policy::of),
        pods: controller.mirror(Kind::POD, Scope::All, Pod::of),
        namespaces: controller.mirror(NAMESPACE, Scope::All, |namespace| Some(namespace.labels().clone())),
    };
    controller.run("the network policies", planner).await
}
