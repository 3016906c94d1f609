//! The cluster's nodes, reduced to the few fields that seldom change.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use coracle_workflow::{Cause, Report};
use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{debug, warn};

use crate::{Pauses, RECONCILE_DEADLINE};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub uid: String,
    /// In Unix seconds.
    pub created: i64,
    pub internal_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub labels: BTreeMap<String, String>,
    pub is_ready: bool,
    /// Those under `coracle.io/`. The node itself can write them.
    pub annotations: BTreeMap<String, String>,
    pub taint_keys: Vec<String>,
    pub finalizers: Vec<String>,
    pub is_deleted: bool,
}

impl NodeView {
    /// The node's own addresses among its pods, on the built-in pod network.
    pub fn gateways(&self) -> impl Iterator<Item = IpAddr> {
        self.pod_ranges.iter().filter_map(|range| range.hosts().find(|address| *address != range.network()))
    }
}

/// By name. `None` until the first list is complete.
pub type Nodes = watch::Receiver<Option<BTreeMap<String, NodeView>>>;

fn view(node: Node) -> (String, NodeView) {
    let (metadata, spec) = (node.metadata, node.spec.unwrap_or_default());
    let status = node.status.unwrap_or_default();
    let addresses = |kind: &str| {
        let of_kind = status.addresses.iter().flatten().filter(|address| address.type_ == kind);
        of_kind.filter_map(|address| address.address.parse().ok()).collect()
    };
    let view = NodeView {
        uid: metadata.uid.unwrap_or_default(),
        created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
        internal_ips: addresses("InternalIP"),
        external_ips: addresses("ExternalIP"),
        labels: metadata.labels.unwrap_or_default(),
        is_ready: status.conditions.iter().flatten().any(|found| found.type_ == "Ready" && found.status == "True"),
        pod_ranges: spec.pod_cidrs.iter().flatten().filter_map(|range| range.parse().ok()).collect(),
        annotations: metadata
            .annotations
            .into_iter()
            .flatten()
            .filter(|(key, _)| key.starts_with("coracle.io/"))
            .collect(),
        taint_keys: spec.taints.into_iter().flatten().map(|taint| taint.key).collect(),
        finalizers: metadata.finalizers.unwrap_or_default(),
        is_deleted: metadata.deletion_timestamp.is_some(),
    };
    (metadata.name.unwrap_or_default(), view)
}

/// The task keeps the result true, until it is dropped.
pub fn mirror_nodes(client: Client) -> (Nodes, futures::future::BoxFuture<'static, Infallible>) {
    let (publish, nodes) = watch::channel(None);
    let task = async move {
        let events = watcher(Api::<Node>::all(client), watcher::Config::default()).backoff(Pauses(Duration::ZERO));
        let (mut events, mut listed) = (std::pin::pin!(events), BTreeMap::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(node)) => listed.extend([view(node)]),
                Ok(watcher::Event::InitDone) => _ = publish.send_replace(Some(std::mem::take(&mut listed))),
                Ok(watcher::Event::Apply(node)) => {
                    let (name, view) = view(node);
                    publish
                        .send_if_modified(|all| all.get_or_insert_default().insert(name, view.clone()) != Some(view));
                }
                Ok(watcher::Event::Delete(node)) => {
                    publish.send_modify(|all| _ = all.get_or_insert_default().remove(&view(node).0))
                }
                Err(error) => debug!(%error, "cannot watch the nodes"),
            }
        }
        std::future::pending().await
    };
    (nodes, Box::pin(task))
}

/// Calls `reconcile` for each node that is new or has changed, one at a time, and again after a failure.
pub async fn reconcile_nodes<F>(mut nodes: Nodes, reconcile: impl Fn(String, NodeView) -> F) -> Infallible
where
    F: Future<Output = Result<(), Cause>>,
{
    let (mut done, mut pauses, mut failed_passes) = (BTreeMap::new(), Pauses(Duration::ZERO), 0_u32);
    loop {
        let all = nodes.borrow_and_update().clone().unwrap_or_default();
        done.retain(|name, view| all.get(name) == Some(view));
        for (name, view) in &all {
            if done.contains_key(name) {
                continue;
            }
            match timeout(RECONCILE_DEADLINE, reconcile(name.clone(), view.clone()))
                .await
                .map_err(Cause::from)
                .flatten()
            {
                Ok(()) => _ = done.insert(name.clone(), view.clone()),
                Err(error) if failed_passes >= 4 && failed_passes.is_power_of_two() => {
                    warn!(node = name, error = %Report(&*error), "cannot bring a node up to date; retrying");
                }
                Err(_) => {}
            }
        }
        let change = async {
            if nodes.changed().await.is_err() {
                std::future::pending().await
            }
        };
        if done.len() == all.len() {
            (pauses, failed_passes) = (Pauses(Duration::ZERO), 0);
            change.await;
        } else {
            failed_passes = failed_passes.saturating_add(1);
            let _ = timeout(pauses.next().unwrap_or_default(), change).await;
        }
    }
}

/// Sends the merge patch that `plan` makes of the node as it is now, unless it changes meanwhile or is gone.
pub async fn patch_node(client: &Client, name: &str, plan: &(dyn Fn(Node) -> Value + Sync)) -> kube::Result<()> {
    let api = Api::<Node>::all(client.clone());
    let Some(node) = api.get_opt(name).await? else { return Ok(()) };
    let (version, mut patch) = (node.metadata.resource_version.clone(), plan(node));
    patch["metadata"]["resourceVersion"] = version.into();
    crate::merge(&api, name, &patch).await.map(drop)
}

pub async fn patch_node_status(client: &Client, name: &str, patch: &Value) -> kube::Result<()> {
    Api::<Node>::all(client.clone()).patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
}
