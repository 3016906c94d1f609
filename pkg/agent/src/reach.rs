//! What a server may reach through this node's tunnel: its kubelet, and its pods.

use std::net::IpAddr;
use std::sync::Arc;

use coracle_api::Api;
use coracle_tunnel::{Dial, dial_directly};
use k8s_openapi::api::core::v1::Pod;

use crate::{Error, Node, kubelet};

/// A pod on the host's network has the host's address, so only the ports that it declares count as its own.
fn belongs_to(pod: &Pod, address: IpAddr, port: u16) -> bool {
    let (Some(spec), Some(status)) = (&pod.spec, &pod.status) else { return false };
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut ports = containers.flat_map(|container| container.ports.iter().flatten());
    !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
        && status.pod_ips.iter().flatten().any(|held| held.ip.parse() == Ok(address))
        && (spec.host_network != Some(true) || ports.any(|declared| declared.container_port == i32::from(port)))
}

impl Node<'_> {
    pub async fn tunnel_dial(&self) -> Result<Dial, Error> {
        let pods = Api::<Pod>::all(coracle_api::connect(&self.credentials.kubelet.login).await?);
        let (name, kubelet) = (self.name.to_string(), kubelet::local_address(&self.node.kubelet));
        Ok(Arc::new(move |host, port| {
            let (pods, name, kubelet) = (pods.clone(), name.clone(), kubelet.clone());
            Box::pin(async move {
                if (&host, port) == (&name, kubelet.1) {
                    return dial_directly(&kubelet.0, port).await;
                }
                let refusal = format!("{host}, port {port}, is neither its kubelet nor one of its pods");
                let Ok(address) = host.parse() else { return Err(refusal) };
                let own = coracle_api::list_with(&pods, &format!("spec.nodeName={name}"))
                    .await
                    .map_err(|error| error.to_string())?;
                if own.iter().any(|pod| belongs_to(pod, address, port)) {
                    dial_directly(&host, port).await
                } else {
                    Err(refusal)
                }
            })
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_is_reached_only_at_the_ports_of_its_running_pods() {
        let check = |on_host: bool, phase: &str, address: &str, port| {
            let pod = serde_json::json!({
                "spec": { "hostNetwork": on_host, "containers": [{ "name": "a", "ports": [{ "containerPort": 443 }] }] },
                "status": { "phase": phase, "podIPs": [{ "ip": "192.0.2.5" }] },
            });
            belongs_to(&serde_json::from_value(pod).unwrap(), address.parse().unwrap(), port)
        };
        assert!(check(false, "Running", "192.0.2.5", 22) && check(true, "Running", "192.0.2.5", 443));
        assert!(!check(true, "Running", "192.0.2.5", 22) && !check(false, "Running", "192.0.2.6", 443));
        assert!(!check(false, "Failed", "192.0.2.5", 443));
    }
}
