//! What the servers do for every node, and for the DNS Service that leads to them. Any number may do it at once.

use std::convert::Infallible;
use std::net::IpAddr;

use coracle_api::{Api, Client, NodeView, Nodes, follow, patch_node};
use coracle_config::ServerSettings;
use coracle_etcd::Target;
use coracle_workflow::Cause;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;
use tracing::warn;

use crate::parts::Tasks;

pub const MEMBER_FINALIZER: &str = "coracle.io/etcd-member";
/// Says why a Node that was deleted is still there.
const REFUSAL: &str = "coracle.io/removal-refused";
const CLOUD_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";

struct Keeper {
    controller: Client,
    serves_dns: bool,
    etcd: Option<Target>,
}

/// `etcd` is the servers' own, if they run one.
pub async fn start(
    settings: &ServerSettings,
    controller: &Client,
    nodes: Nodes,
    etcd: Option<Target>,
    tasks: &mut Tasks,
) -> Result<(), Cause> {
    let serves_dns =
        settings.features.on_nodes().serves_dns && claim_dns_service(controller, &settings.network.dns).await?;
    if serves_dns {
        tasks.spawn_endless(
            "publishing cluster DNS",
            keep_dns_service(controller.clone(), settings.network.dns.clone()),
        );
    } else {
        coracle_dns::remove_service(controller).await?;
    }
    let keeper = Keeper { controller: controller.clone(), serves_dns, etcd };
    tasks.spawn_endless("keeping the nodes", async move {
        coracle_api::reconcile_nodes(nodes, |name, view| keeper.reconcile(name, view)).await
    });
    Ok(())
}

impl Keeper {
    async fn reconcile(&self, name: String, view: NodeView) -> Result<(), Cause> {
        if view.is_deleted {
            return self.release(&name, &view).await;
        }
        if self.serves_dns {
            let metadata =
                ObjectMeta { name: Some(name.clone()), uid: Some(view.uid.clone()), ..ObjectMeta::default() };
            let node = core::Node { metadata, ..Default::default() };
            coracle_dns::ensure_node_endpoints(&self.controller, &node, &view.internal_ips).await?;
        }
        if view.annotations.contains_key(coracle_agent::OWN_ADDRESSES)
            && view.taint_keys.iter().any(|key| key == CLOUD_TAINT)
        {
            let others = |node: core::Node| {
                Vec::from_iter(
                    node.spec
                        .and_then(|spec| spec.taints)
                        .into_iter()
                        .flatten()
                        .filter(|taint| taint.key != CLOUD_TAINT),
                )
            };
            patch_node(&self.controller, &name, &|node| json!({ "spec": { "taints": others(node) } })).await?;
        }
        coracle_server::tie_name_to_node(&self.controller, &name, &view.uid).await
    }

    async fn release(&self, name: &str, view: &NodeView) -> Result<(), Cause> {
        if !view.finalizers.iter().any(|finalizer| finalizer == MEMBER_FINALIZER) {
            return Ok(());
        }
        if let Some(etcd) = &self.etcd
            && let Err(error) = coracle_etcd::remove_node(etcd, name).await
        {
            if matches!(error, coracle_etcd::Error::WouldLoseQuorum { .. }) && !view.annotations.contains_key(REFUSAL) {
                warn!(node = name, "a deleted Node stays for now: {error}");
                let reason = error.to_string();
                patch_node(&self.controller, name, &|_| json!({ "metadata": { "annotations": { REFUSAL: reason } } }))
                    .await?;
            }
            return Err(error.into());
        }
        let others = |node: core::Node| {
            Vec::from_iter(node.metadata.finalizers.into_iter().flatten().filter(|name| name != MEMBER_FINALIZER))
        };
        Ok(patch_node(&self.controller, name, &|node| json!({ "metadata": { "finalizers": others(node) } })).await?)
    }
}

/// Whether the `kube-dns` Service is ours. One that the user has installed in its place is respected.
async fn claim_dns_service(controller: &Client, addresses: &[IpAddr]) -> Result<bool, Cause> {
    // Servers that start together race to create it, and the loser finds its address taken.
    let attempt = || async {
        match coracle_dns::ensure_service(controller, addresses).await {
            Err(error @ coracle_dns::Error::ForeignService) => {
                warn!("{error}");
                Ok(false)
            }
            outcome => outcome.map(|()| true).map_err(|error| coracle_workflow::Report(&error).to_string()),
        }
    };
    Ok(coracle_workflow::wait_for("the DNS Service", std::time::Duration::from_secs(20), attempt).await?)
}

async fn keep_dns_service(controller: Client, addresses: Vec<IpAddr>) -> Infallible {
    let services = Api::<core::Service>::namespaced(controller.clone(), "kube-system");
    let mend = |_| async { claim_dns_service(&controller, &addresses).await.map(drop) };
    follow(services, "kube-dns", |seen| seen.map(|service| service.spec.clone()), mend).await
}
