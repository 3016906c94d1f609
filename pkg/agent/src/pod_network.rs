//! Keeps the pod network true to the cluster's nodes, and tells them of this one.

use std::convert::Infallible;
use std::time::Duration;

use coracle_api::{Api, Client, NodeView};
use coracle_config::{Layout, PodNetwork};
use coracle_host::files::{self, Access};
use coracle_network::{Card, Mesh, Peer, WireGuardKey};
use coracle_workflow::{Cause, Report};
use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::warn;

use crate::{Error, Node, containerd, features};

/// Marks a node that gives its own addresses, and so waits for no cloud controller.
pub const OWN_ADDRESSES: &str = "coracle.io/own-addresses";
/// Routes vanish when a link goes down, so with peers they are looked at now and then.
const RECHECK: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);

fn peer(view: &NodeView) -> Option<Peer> {
    Some(Peer {
        ranges: view.pod_ranges.clone(),
        card: serde_json::from_str(view.annotations.get(Card::ANNOTATION)?).ok()?,
    })
}

impl Node<'_> {
    /// Settings from before the gate was switched would start pods without it, or fail them all.
    pub(crate) fn drop_stale_cni_settings(&self) -> Result<(), Error> {
        let path = containerd::cni_settings_file(self);
        let has_gate = files::load(&path)?.map(|text| String::from_utf8_lossy(&text).contains(coracle_policy::PLUGIN));
        if has_gate.is_some_and(|has_gate| has_gate != self.has_gate()) || !self.network.pod_network.is_built_in() {
            files::ensure_absent(&path)?;
        }
        Ok(())
    }

    fn ensure_key(&self) -> Result<Option<WireGuardKey>, Error> {
        let is_needed = self.network.pod_network == PodNetwork::WireGuard;
        Ok(is_needed.then(|| WireGuardKey::ensure(&self.layout.agent().join("wireguard.key"))).transpose()?)
    }

    /// Publishes what only this machine knows, each time that its Node registers. The task runs until it is dropped.
    pub async fn announcer(&self) -> Result<impl Future<Output = Infallible> + use<>, Error> {
        let (client, name) = (coracle_api::connect(&self.credentials.kubelet.login).await?, self.name.to_string());
        let external = &self.node.external_ips;
        let outside = |own: &std::net::IpAddr| {
            external
                .iter()
                .find(|other| other.is_ipv4() == own.is_ipv4())
                .filter(|_| self.node.overlay_uses_external_ips)
        };
        let card = Card {
            addresses: self.addresses.overlay.iter().map(|own| *outside(own).unwrap_or(own)).collect(),
            public_key: self.ensure_key()?.map(|key| key.public),
        };
        let annotations = json!({
            Card::ANNOTATION: self.network.pod_network.is_built_in().then(|| json!(card).to_string()),
            OWN_ADDRESSES: (!external.is_empty()).then_some("true"),
        });
        let typed = |kind: &str, all: &[std::net::IpAddr]| {
            all.iter().map(|address| json!({ "type": kind, "address": address })).collect()
        };
        let addresses = [
            typed("InternalIP", &self.addresses.ips),
            typed("ExternalIP", external),
            vec![json!({ "type": "Hostname", "address": name })],
        ];
        let status = (!external.is_empty()).then(|| json!({ "status": { "addresses": addresses.concat() } }));
        Ok(async move {
            let announce = |uid: Option<String>| announce(&client, &name, uid, &annotations, status.as_ref());
            coracle_api::follow(
                Api::<core::Node>::all(client.clone()),
                &name,
                |node| node?.metadata.uid.clone(),
                announce,
            )
            .await
        })
    }

    /// Keeps the CNI settings true to this node's ranges, and the routes to the others'. The task runs until it is dropped.
    pub async fn pod_network_keeper(&self) -> Result<impl Future<Output = Infallible> + use<>, Error> {
        // A kubelet may read only its own Node.
        let (mut nodes, mirror) =
            coracle_api::mirror_nodes(coracle_api::connect(&self.credentials.kube_proxy.login).await?);
        let (kind, local) = (self.network.pod_network, self.addresses.overlay[0]);
        let mtu = coracle_network::pod_mtu(kind, self.addresses.mtu, local.is_ipv4());
        let mesh = Mesh { kind, ranges: self.network.pods.clone(), local, mtu, key: self.ensure_key()? };
        let path = containerd::cni_settings_file(self);
        let gate =
            self.has_gate().then(|| json!({ "type": coracle_policy::PLUGIN, "socket": features::gate_socket() }));
        let (name, firewall) = (self.name.to_string(), self.machine.firewall.clone());
        let keep = async move {
            let (mut pause, mut told) = (Duration::MAX, String::new());
            loop {
                let _ = timeout(pause, nodes.changed()).await;
                let mut all = nodes.borrow_and_update().clone().unwrap_or_default();
                // Without a Node there is nothing to go by, and pods that still run need what there is.
                let Some(own) = all.remove(&name).map(|own| own.pod_ranges).filter(|own| !own.is_empty()) else {
                    continue;
                };
                let mut others = Vec::from_iter(all.values());
                others.sort_by_key(|view| view.created);
                let peers: Vec<Peer> = others.into_iter().filter_map(peer).collect();
                let settings =
                    coracle_network::render_cni_settings(&own, mtu, &Layout::pod_addresses(), &firewall, gate.clone());
                let linked = mesh.ensure(&own, &peers).await;
                let written = files::ensure_file(&path, settings.as_bytes(), Access::PUBLIC).map_err(Into::into);
                let error = written.and(linked).err().map(|error| Report(&error).to_string());
                pause = if error.is_some() {
                    RETRY
                } else if peers.is_empty() {
                    Duration::MAX
                } else {
                    RECHECK
                };
                if let Some(error) = error.as_ref().filter(|error| **error != told) {
                    warn!(error, "the pod network is incomplete");
                }
                told = error.unwrap_or_default();
            }
        };
        Ok(async {
            tokio::select! { never = mirror => never, never = keep => never }
        })
    }
}

async fn announce(
    client: &Client,
    name: &str,
    uid: Option<String>,
    annotations: &Value,
    status: Option<&Value>,
) -> Result<(), Cause> {
    if uid.is_some() {
        if let Some(status) = status {
            coracle_api::patch_node_status(client, name, status).await?;
        }
        coracle_api::patch_node(client, name, &|_| json!({ "metadata": { "annotations": annotations } })).await?;
    }
    Ok(())
}
