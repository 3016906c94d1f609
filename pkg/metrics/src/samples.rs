//! What the kubelets have measured.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use coracle_api::{Client, Key, Nodes, items, text};
use coracle_workflow::Cause;
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout};
use tracing::debug;

/// A kubelet takes a sample about this often.
const WINDOW: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(10);
const NODES_AT_ONCE: usize = 16;

/// The fields of a node's NodeMetrics and of its pods' PodMetrics, as JSON.
#[derive(Default)]
pub struct Sample {
    pub node: Option<String>,
    pub pods: BTreeMap<Key, String>,
}

/// `None` until there have been two samples, of which the rate is the difference.
fn usage(stats: &Value) -> Option<Value> {
    let (cpu, memory) = (stats["cpu"]["usageNanoCores"].as_u64()?, stats["memory"]["workingSetBytes"].as_u64()?);
    Some(json!({ "cpu": format!("{cpu}n"), "memory": format!("{}Ki", memory >> 10) }))
}

impl Sample {
    fn of(summary: &Value) -> Self {
        let fields = |stats: &Value, name: &str, value: Value| {
            json!({ "timestamp": stats["cpu"]["time"], "window": format!("{}s", WINDOW.as_secs()), name: value })
                .to_string()
        };
        // A pod that lacks a container would seem idle to an autoscaler.
        let pod = |pod: &Value| {
            let container = |container: &Value| Some(json!({ "name": container["name"], "usage": usage(container)? }));
            let containers = items(&pod["containers"]).map(container).collect::<Option<Value>>()?;
            let key = (text(&pod["podRef"]["namespace"]).to_owned(), text(&pod["podRef"]["name"]).to_owned());
            Some((key, fields(items(&pod["containers"]).next()?, "containers", containers)))
        };
        let node = usage(&summary["node"]).map(|usage| fields(&summary["node"], "usage", usage));
        Self { node, pods: items(&summary["pods"]).filter_map(pod).collect() }
    }
}

/// Those who ask within one window share a request.
type Shared = (Instant, Arc<OnceCell<Arc<Sample>>>);

pub struct Source {
    pub client: Client,
    nodes: Nodes,
    recent: Mutex<BTreeMap<String, Shared>>,
}

impl Source {
    pub fn new(client: Client, nodes: Nodes) -> Self {
        Self { client, nodes, recent: Mutex::default() }
    }

    async fn fetch(&self, node: &str) -> Result<Sample, Cause> {
        let path = format!("/api/v1/nodes/{node}/proxy/stats/summary?only_cpu_and_memory=true");
        Ok(Sample::of(&serde_json::from_str(&timeout(DEADLINE, coracle_api::get_text(&self.client, &path)).await??)?))
    }

    async fn sample(&self, node: String) -> (String, Arc<Sample>) {
        let cell = {
            let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
            recent.retain(|_, (at, _)| at.elapsed() < WINDOW / 2);
            recent.entry(node.clone()).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
        };
        let fetch = || async {
            self.fetch(&node)
                .await
                .inspect_err(|error| debug!(node, %error, "a kubelet gave no metrics"))
                .unwrap_or_default()
                .into()
        };
        let sample = cell.get_or_init(fetch).await.clone();
        (node, sample)
    }

    /// A node that is not ready is left out, since it would only make the caller wait.
    pub async fn samples(&self, mut nodes: BTreeSet<String>) -> BTreeMap<String, Arc<Sample>> {
        nodes.retain(|name| {
            self.nodes.borrow().as_ref().and_then(|all| all.get(name)).is_some_and(|node| node.is_ready)
        });
        futures::stream::iter(nodes).map(|node| self.sample(node)).buffer_unordered(NODES_AT_ONCE).collect().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_left_out_until_each_container_has_a_rate() {
        let measured = json!({ "name": "a", "cpu": { "usageNanoCores": 5 }, "memory": { "workingSetBytes": 4096 } });
        let new = json!({ "name": "b", "cpu": {}, "memory": { "workingSetBytes": 4096 } });
        let pod = |name: &str, containers: &[&Value]| json!({ "podRef": { "name": name }, "containers": containers });
        let pods = [pod("whole", &[&measured]), pod("half", &[&measured, &new]), pod("empty", &[])];
        let sample = Sample::of(&json!({ "pods": pods }));
        assert_eq!(Vec::from_iter(sample.pods.keys().map(|key| &key.1)), ["whole"]);
        assert!(sample.node.is_none() && sample.pods.values().all(|it| it.contains(r#"{"cpu":"5n","memory":"4Ki"}"#)));
    }
}
