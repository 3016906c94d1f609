//! How kube-apiserver reaches kubelets and pods: it asks a proxy of ours, which picks the node's tunnel.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use coracle_api::{Api, Client, NodeView, Nodes};
use coracle_config::{Layout, ServerSettings};
use coracle_host::files::{self, Access, At};
use coracle_tunnel::{Dial, Hub, Stream, dial_directly};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;
use tokio::net::UnixListener;

use crate::Error;

/// What fits in `sun_path`.
const MAX_SOCKET_PATH: usize = 107;

/// The settings file for kube-apiserver, unless the user has one, and so does without the tunnels.
pub(crate) fn settings_file(settings: &ServerSettings) -> Option<std::path::PathBuf> {
    let is_ours = settings.control_plane.api_server.get("egress-selector-config-file").is_none();
    let fits = settings.layout.egress_socket().as_os_str().len() <= MAX_SOCKET_PATH;
    (is_ours && fits).then(|| settings.layout.server().join("egress.json"))
}

pub fn has_egress(settings: &ServerSettings) -> bool {
    settings_file(settings).is_some()
}

pub struct Egress {
    /// An address that no machine has, and who answers for it.
    pub built_in: (IpAddr, Dial),
    pub hub: Arc<Hub>,
    pub nodes: Nodes,
    pub controller: Client,
    /// The node on this machine, and how to reach what is on it.
    pub local: Option<(String, Dial)>,
    /// Another CNI plugin may give out addresses as it likes.
    pub pods_are_in_node_ranges: bool,
}

#[derive(Debug, PartialEq)]
enum Owner {
    /// It is this node's own address.
    Node(String),
    /// It lies in this node's pod range.
    PodOf(String),
    Unknown,
    /// Nodes say for themselves what their addresses are, so none of these may get what is meant for another.
    Disputed,
}

fn find_owner(nodes: &BTreeMap<String, NodeView>, address: IpAddr) -> Owner {
    let mut holders = nodes.iter().filter(|(_, view)| view.internal_ips.contains(&address));
    let by_range = nodes.iter().find(|(_, view)| view.pod_ranges.iter().any(|range| range.contains(&address)));
    match (by_range, holders.next(), holders.next()) {
        (Some((name, _)), ..) => Owner::PodOf(name.clone()),
        (None, Some((name, _)), None) => Owner::Node(name.clone()),
        (None, Some(_), Some(_)) => Owner::Disputed,
        (None, None, _) => Owner::Unknown,
    }
}

impl Egress {
    /// The task serves kube-apiserver until it is dropped.
    pub fn bind(self, settings: &ServerSettings) -> Result<impl Future<Output = Infallible> + use<>, Error> {
        let listener = settings_file(settings).map(|file| listen(&settings.layout, &file)).transpose()?;
        let egress = Arc::new(self);
        let dial: Dial = Arc::new(move |host, port| {
            let egress = egress.clone();
            Box::pin(async move { egress.dial(&host, port).await })
        });
        Ok(async move {
            match listener {
                Some(listener) => coracle_tunnel::serve_proxy(listener, dial).await,
                None => std::future::pending().await,
            }
        })
    }

    async fn through(&self, node: &str, host: &str, port: u16) -> Option<Result<Stream, String>> {
        match &self.local {
            Some((name, dial)) if name == node && host == node => Some(dial(host.to_owned(), port).await),
            Some((name, _)) if name == node => Some(dial_directly(host, port).await),
            _ => self.hub.dial(node, host, port).await,
        }
    }

    async fn dial(&self, host: &str, port: u16) -> Result<Stream, String> {
        // A node's own name stands for its kubelet.
        let Ok(address) = host.parse() else {
            return if let Some(outcome) = self.through(host, host, port).await {
                outcome
            } else {
                dial_directly(host, port).await
            };
        };
        if address == self.built_in.0 {
            return self.built_in.1(host.to_owned(), port).await;
        }
        let owner = self.nodes.borrow().as_ref().map_or(Owner::Unknown, |nodes| find_owner(nodes, address));
        let tunnelled = match owner {
            Owner::PodOf(node) if self.pods_are_in_node_ranges => self.through(&node, host, port).await,
            Owner::Node(node) => match self.through(&node, &node, port).await {
                // It may be for a pod on the host's network.
                Some(Err(_)) => self.through(&node, host, port).await,
                outcome => outcome,
            },
            Owner::Unknown | Owner::PodOf(_) if let Some(node) = self.node_with_pod_at(address).await => {
                self.through(&node, host, port).await
            }
            Owner::Unknown | Owner::PodOf(_) | Owner::Disputed => None,
        };
        match tunnelled {
            Some(Ok(stream)) => Ok(stream),
            // The tunnel may be down, or this may be another program on that machine.
            failure => dial_directly(host, port).await.map_err(|error| failure.and_then(Result::err).unwrap_or(error)),
        }
    }

    /// Another CNI plugin's addresses are known only from the pods' status.
    async fn node_with_pod_at(&self, address: IpAddr) -> Option<String> {
        let pods = coracle_api::list_with(
            &Api::<Pod>::all(self.controller.clone()),
            &format!("status.podIP={address},status.phase=Running"),
        )
        .await;
        pods.ok()?.pop()?.spec?.node_name
    }
}

/// The socket's folder is the server's alone.
fn listen(layout: &Layout, file: &std::path::Path) -> Result<UnixListener, Error> {
    let socket = layout.egress_socket();
    let settings = json!({
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{
            "name": "cluster",
            "connection": { "proxyProtocol": "HTTPConnect", "transport": { "uds": { "udsName": socket.to_string_lossy() } } },
        }],
    });
    files::ensure_file(file, settings.to_string().as_bytes(), Access::PRIVATE)?;
    files::ensure_absent(&socket)?;
    Ok(UnixListener::bind(&socket).at("listen on", &socket)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_gains_nothing_by_claiming_anothers_address() {
        let view = |ips: &[&str], range: &str| NodeView {
            internal_ips: ips.iter().map(|ip| ip.parse().unwrap()).collect(),
            pod_ranges: vec![range.parse().unwrap()],
            ..NodeView::default()
        };
        let nodes = [
            ("a".into(), view(&["192.0.2.1"], "10.42.0.0/24")),
            ("b".into(), view(&["192.0.2.1", "192.0.2.2", "10.42.0.5"], "10.42.1.0/24")),
        ]
        .into();
        let owners =
            ["192.0.2.1", "192.0.2.2", "10.42.0.5", "192.0.2.3"].map(|ip| find_owner(&nodes, ip.parse().unwrap()));
        assert_eq!(owners, [Owner::Disputed, Owner::Node("b".into()), Owner::PodOf("a".into()), Owner::Unknown]);
    }
}
