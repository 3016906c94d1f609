//! The part of a node's start that needs the API, on a server or an agent.

use std::time::Duration;

use coracle_agent::Node;
use coracle_api::Api;
use coracle_feed::{Feed, Inbox};
use coracle_join::Tunnels;
use coracle_join::protocol::{FEED, FeedRequest};
use coracle_network::BridgeFilter;
use coracle_tunnel::Dial;
use coracle_workflow::{Cause, Report, wait_for};
use k8s_openapi::api::core::v1 as core;

use crate::node_name;
use crate::parts::Tasks;

pub fn tunnels(node: &Node<'_>, dial: Dial) -> Result<Tunnels, Cause> {
    Ok(Tunnels { dial, node_password: node_name::ensure_claim(node.node, node.layout)?.password })
}

/// A node without an API server of its own has a balancer in its place, which leads to the servers' listeners.
async fn read_feed(node: &Node<'_>, own: Option<Feed>, tasks: &mut Tasks) -> Result<Inbox, Cause> {
    let (inbox, claim) = (Inbox::default(), node_name::ensure_claim(node.node, node.layout)?);
    let client = coracle_api::connect(&node.credentials.kubelet.login).await?;
    let ask = move |knows| {
        let (own, client, claim) = (own.clone(), client.clone(), claim.clone());
        async move {
            match own {
                Some(feed) => Ok(feed.news(&claim.name, &knows).await),
                None => coracle_api::post_json(&client, FEED, serde_json::to_vec(&FeedRequest { claim, knows })?).await,
            }
        }
    };
    tasks.spawn_endless("reading the feed", inbox.clone().fill(ask));
    Ok(inbox)
}

/// Returns once the node has registered and Services work. Its kubelet and static pods run before that.
pub async fn start(
    node: &Node<'_>,
    filter: BridgeFilter,
    feed: Option<Feed>,
    patience: Duration,
    tasks: &mut Tasks,
) -> Result<(), Cause> {
    for (name, task) in node.feature_tasks(&read_feed(node, feed, tasks).await?, filter).await? {
        tasks.spawn_endless(name, task);
    }
    tasks.spawn_endless("announcing the node", node.announcer().await?);
    if node.network.pod_network.is_built_in() {
        tasks.spawn_endless("keeping the pod network", node.pod_network_keeper().await?);
    }
    node.start_dns().await?;
    node.start_kubelet().await?;

    // kube-proxy takes its addresses from the Node.
    let nodes = Api::<core::Node>::all(coracle_api::connect(&node.credentials.kubelet.login).await?);
    let explain =
        |error: &dyn std::error::Error| format!("{}; see the logs in {}", Report(error), node.layout.logs().display());
    wait_for("the node to register", patience, || async {
        nodes.get(node.name.as_str()).await.map(drop).map_err(|error| explain(&error))
    })
    .await?;
    Ok(node.start_proxy(filter).await?)
}
