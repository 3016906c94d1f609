//! Gives each Service of type LoadBalancer the addresses of the nodes. kube-proxy then carries the traffic.
//!
//! Invariant: a Service gets a node's address only after that node has said that the ports are free. kube-proxy would
//! otherwise take them from whatever listens there, sshd and the API included.

mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use coracle_api::{
    Client, Controller, Key, Kind, Mirror, Object, Pass, ResourceExt, Scope, Subject, items, text, typed,
};
use coracle_feed::{Feed, Inbox, Reporter, Slot, Topic};
use coracle_workflow::Cause;
use serde::{Deserialize, Serialize};

use crate::plan::{Balancer, Port};

/// Selects the Services of this type.
pub const BALANCERS: &str = "spec.type=LoadBalancer";
const ASKED: Topic<BTreeSet<Port>> = Topic::new("ports");
const ANSWER: Slot<Answer> = Slot::new("coracle.io/ports");
/// The kernel does not announce a new listener.
const RECHECK: Duration = Duration::from_secs(15);

#[derive(Default, Serialize, Deserialize)]
struct Answer {
    /// The digest of the ports that were checked.
    checked: String,
    busy: BTreeSet<Port>,
}

fn digest(ports: &BTreeSet<Port>) -> String {
    coracle_pki::sha256_hex(serde_json::json!(ports).to_string().as_bytes())[..16].to_owned()
}

fn balancer(service: &Object) -> Option<Balancer> {
    let spec = &service.data["spec"];
    spec["loadBalancerClass"].is_null().then(|| Balancer {
        subject: Subject::of(service),
        created: coracle_api::created(service),
        ports: coracle_api::ports(&spec["ports"]),
        held: coracle_api::held_ports(service),
        is_local: spec["externalTrafficPolicy"] == "Local",
        families: typed(&spec["ipFamilies"]),
        pool: service.labels().get(plan::POOL_LABEL).cloned(),
        published: coracle_api::published_addresses(service),
    })
}

/// A slice's Service, and the nodes that have a ready endpoint in it.
fn hosts(slice: &Object) -> Option<(String, BTreeSet<String>)> {
    let ready = items(&slice.data["endpoints"]).filter(|endpoint| endpoint["conditions"]["ready"] != false);
    let service = slice.labels().get("kubernetes.io/service-name")?.clone();
    Some((service, ready.map(|endpoint| text(&endpoint["nodeName"]).to_owned()).collect()))
}

struct Assigner {
    feed: Feed,
    balancers: Mirror<Balancer>,
    slices: Mirror<(String, BTreeSet<String>)>,
}

impl Pass for Assigner {
    async fn pass(&mut self, controller: &Controller) -> Result<(), Cause> {
        let balancers = self.balancers.read().await;
        let asked = balancers.values().flat_map(|balancer| balancer.ports.iter().cloned()).collect();
        self.feed.publish(&ASKED, &asked, &BTreeMap::new());
        let slices = self.slices.read_if(balancers.values().any(|balancer| balancer.is_local)).await;
        let mut hosts = BTreeMap::<Key, BTreeSet<String>>::new();
        for ((namespace, _), (service, nodes)) in slices.iter() {
            hosts.entry((namespace.clone(), service.clone())).or_default().extend(nodes.iter().cloned());
        }
        let (grants, notices) = plan::plan(&balancers, &controller.nodes().await, &hosts, &digest(&asked));
        for (key, (addresses, ports)) in &grants {
            if (addresses, ports) != (&balancers[key].published, &balancers[key].held) {
                Kind::SERVICE.publish_addresses(&controller.client, key, addresses, ports).await?;
            }
        }
        controller.events.tell(notices).await;
        Ok(())
    }
}

/// A server's part. Runs until it is dropped.
pub async fn assign(controller: Controller, feed: Feed) -> Infallible {
    let balancers = controller.mirror(Kind::SERVICE, Scope::Fields(BALANCERS), balancer);
    let slices = controller.mirror(Kind::ENDPOINT_SLICE, Scope::All, hosts);
    controller.run("the load balancers", Assigner { feed, balancers, slices }).await
}

/// Takes back every address, for a server on which this part is off.
pub async fn withdraw(client: &Client, feed: &Feed) -> Result<(), Cause> {
    feed.publish(&ASKED, &BTreeSet::new(), &BTreeMap::new());
    Ok(Kind::SERVICE.withdraw_addresses(client, BALANCERS).await?)
}

/// A node's part: says which of the Services' ports are its own. Runs until it is dropped.
pub async fn check_ports(inbox: Inbox, mut reporter: Reporter) -> Infallible {
    let mut questions = inbox.subscribe(&ASKED);
    let mut asked = questions.next().await;
    loop {
        let open = |protocol: &'static str| {
            let numbers = coracle_host::ports::load_open(&protocol.to_lowercase());
            numbers.into_iter().map(move |number| (number, protocol.to_owned()))
        };
        let answer = (!asked.is_empty()).then(|| Answer {
            checked: digest(&asked),
            busy: open("TCP").chain(open("UDP")).filter(|port| asked.contains(port)).collect(),
        });
        reporter.report(&ANSWER, answer).await;
        questions.update_within(if asked.is_empty() { Duration::MAX } else { RECHECK }, &mut asked).await;
    }
}
