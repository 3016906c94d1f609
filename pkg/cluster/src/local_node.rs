//! The node on the server's own machine: its name, its credentials, and what the server publishes for it.

use std::convert::Infallible;
use std::net::IpAddr;

use coracle_agent::{Credentials, Machine, Node};
use coracle_api::{Api, Client, follow};
use coracle_bundle::Programs;
use coracle_config::{Layout, NodeName, NodeSettings, PodNetwork, ServerSettings};
use coracle_host::files::{self, Access};
use coracle_network::BridgeFilter;
use coracle_pki::{Authorities, CredentialFiles, KubeconfigIssuer, OffsetDateTime, Profile, Role};
use coracle_supervisor::Supervisor;
use coracle_workflow::{Cause, Report};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;
use tracing::warn;

use crate::Error;
use crate::parts::Tasks;
use crate::preflight::Checked;

pub struct LocalNode {
    pub name: NodeName,
    settings: NodeSettings,
    machine: Machine,
    credentials: Credentials,
}

impl LocalNode {
    /// Names the node and issues its credentials, if this server runs one.
    pub fn ensure(
        settings: &ServerSettings,
        checked: &Checked,
        authorities: &Authorities,
        now: OffsetDateTime,
    ) -> Result<Option<Self>, Cause> {
        let Some((node, machine)) = settings.node.clone().zip(checked.machine.clone()) else { return Ok(None) };
        let dir = settings.layout.agent();
        files::ensure_dir(&dir, 0o700)?;
        let name = ensure_name(&node, &settings.layout)?;
        let user = format!("system:node:{name}");

        let serving = CredentialFiles::new(&dir, "serving-kubelet");
        let names = checked.addresses.ips.iter().map(ToString::to_string).chain([name.to_string()]);
        authorities.get(Role::Kubelet).ensure_issued(&serving, &Profile::server(name.as_str(), names), now)?;
        let client_ca = dir.join(Role::Client.cert_file());
        files::ensure_file(&client_ca, authorities.get(Role::Client).pem().as_bytes(), Access::PUBLIC)?;
        let server = coracle_server::api_server_address(settings);
        let issuer = KubeconfigIssuer { authorities, server, certificates: &dir, kubeconfigs: &dir, now };
        let credentials = Credentials {
            kubelet: issuer.ensure("kubelet", &Profile::client(&user, Some("system:nodes")))?,
            kube_proxy: issuer.ensure("kube-proxy", &Profile::client("system:kube-proxy", None))?,
            dns: issuer.ensure("dns", &Profile::client(coracle_server::DNS_USER, None))?,
            serving,
            client_ca,
        };
        Ok(Some(Self { name, settings: node, machine, credentials }))
    }

    pub fn node<'a>(
        &'a self,
        settings: &'a ServerSettings,
        checked: &'a Checked,
        programs: &'a Programs,
        supervisor: &'a Supervisor,
    ) -> Node<'a> {
        let Self { name, settings: node, machine, credentials } = self;
        Node { name, settings, node, machine, addresses: &checked.addresses, credentials, programs, supervisor }
    }

    /// Starts what needs the API server, and returns once the node has registered and Services work.
    pub async fn start(
        node: &Node<'_>,
        filter: BridgeFilter,
        controller: &Client,
        tasks: &mut Tasks,
    ) -> Result<(), Cause> {
        let settings = node.settings;
        let serves_dns = settings.serves_dns && claim_dns_service(controller, &settings.network.dns).await?;
        if serves_dns {
            tasks.spawn_endless(
                "publishing cluster DNS",
                keep_dns_service(controller.clone(), settings.network.dns.clone()),
            );
        } else {
            coracle_dns::remove_service(controller).await?;
        }
        let dns_addresses = serves_dns.then(|| node.addresses.ips.clone());
        tasks.spawn_endless("publishing the node", keep_node(controller.clone(), node.name.clone(), dns_addresses));
        if settings.network.pod_network == PodNetwork::BuiltIn {
            tasks.spawn_endless("keeping the pod network", node.pod_network_keeper().await?);
        }
        node.start_dns().await?;
        node.start_kubelet().await?;

        // kube-proxy takes its addresses from the Node.
        let nodes = Api::<core::Node>::all(controller.clone());
        let registered =
            async || nodes.get(node.name.as_str()).await.map(drop).map_err(|error| Report(&error).to_string());
        let timed_out =
            |reason| Error::TimedOut { what: "the node did not register", reason, logs: settings.layout.logs() };
        coracle_supervisor::wait_until(registered).await.map_err(timed_out)?;
        Ok(node.start_proxy(filter).await?)
    }
}

fn ensure_name(node: &NodeSettings, layout: &Layout) -> Result<NodeName, Cause> {
    if !node.with_id {
        return Ok(node.name.clone());
    }
    let path = layout.agent().join("node-id");
    let id = match files::load(&path)? {
        Some(id) => String::from_utf8_lossy(&id).trim().to_owned(),
        None => coracle_pki::random_hex::<4>()?,
    };
    files::ensure_file(&path, id.as_bytes(), Access::PUBLIC)?;
    let name = format!("{}-{id}", node.name);
    Ok(NodeName::parse(&name).map_err(|rule| format!("`{name}` cannot name a node; set --node-name, and {rule}"))?)
}

/// Whether the `kube-dns` Service is ours. One that the user has installed in its place is respected.
async fn claim_dns_service(controller: &Client, addresses: &[IpAddr]) -> Result<bool, coracle_dns::Error> {
    match coracle_dns::ensure_service(controller, addresses).await {
        Err(error @ coracle_dns::Error::ForeignService) => {
            warn!("{error}");
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

async fn keep_dns_service(controller: Client, addresses: Vec<IpAddr>) -> Infallible {
    let services = Api::<core::Service>::namespaced(controller.clone(), "kube-system");
    let mend = |_| async { Ok(claim_dns_service(&controller, &addresses).await.map(drop)?) };
    follow(services, "kube-dns", |seen| seen.map(|service| service.spec.clone()), mend).await
}

/// Gives the Node its role, and its DNS endpoints if there are `dns_addresses`, each time that it registers.
async fn keep_node(controller: Client, name: NodeName, dns_addresses: Option<Vec<IpAddr>>) -> Infallible {
    let nodes = Api::<core::Node>::all(controller.clone());
    let publish = |uid: Option<String>| async {
        let Some(uid) = uid else { return Ok(()) };
        // The UID keeps this from creating a Node that has just been deleted.
        let metadata =
            json!({ "name": name.as_str(), "uid": uid, "labels": { "node-role.kubernetes.io/control-plane": "true" } });
        coracle_api::apply(&nodes, &json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata })).await?;
        if let Some(addresses) = &dns_addresses {
            let metadata = ObjectMeta { name: Some(name.to_string()), uid: Some(uid), ..ObjectMeta::default() };
            coracle_dns::ensure_node_endpoints(&controller, &core::Node { metadata, ..Default::default() }, addresses)
                .await?;
        }
        Ok(())
    };
    follow(nodes.clone(), name.as_str(), |node| node?.metadata.uid.clone(), publish).await
}
