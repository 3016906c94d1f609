//! The node on the server's own machine: its name, its credentials and its labels.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use coracle_agent::{Credentials, Machine, Node};
use coracle_api::{Api, Client, follow};
use coracle_config::{NodeName, NodeSettings, ServerSettings};
use coracle_host::files::{self, Access};
use coracle_pki::{Authorities, CredentialFiles, KubeconfigIssuer, OffsetDateTime, Role};
use coracle_server::Standing;
use coracle_workflow::{Cause, wait_for};
use k8s_openapi::api::core::v1 as core;
use serde_json::json;

use crate::children::Children;
use crate::node_name;
use crate::nodes::MEMBER_FINALIZER;
use crate::preflight::Checked;

pub const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct LocalNode {
    pub name: NodeName,
    settings: NodeSettings,
    machine: Machine,
    addresses: Vec<IpAddr>,
    credentials: Credentials,
}

fn issue(
    settings: &ServerSettings,
    (name, addresses): (&NodeName, &[IpAddr]),
    authorities: &Authorities,
    now: OffsetDateTime,
) -> Result<Credentials, Cause> {
    let (dir, profiles) = (settings.layout.agent(), coracle_server::node_identities(name.as_str(), addresses));
    let serving = CredentialFiles::new(&dir, "serving-kubelet");
    authorities.get(Role::Kubelet).ensure_issued(&serving, &profiles.serving, now)?;
    let client_ca = dir.join(Role::Client.cert_file());
    files::ensure_file(&client_ca, authorities.get(Role::Client).pem().as_bytes(), Access::PUBLIC)?;
    let server = coracle_server::api_server_address(settings);
    let issuer = KubeconfigIssuer { authorities, server, certificates: &dir, kubeconfigs: &dir, now };
    Ok(Credentials {
        kubelet: issuer.ensure("kubelet", &profiles.kubelet)?,
        kube_proxy: issuer.ensure("kube-proxy", &profiles.kube_proxy)?,
        dns: issuer.ensure("dns", &profiles.dns)?,
        serving,
        client_ca,
    })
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
        files::ensure_dir(&settings.layout.agent(), 0o700)?;
        let (name, addresses) =
            (node_name::ensure(&node, &settings.layout)?, [&checked.addresses.ips[..], &node.external_ips].concat());
        let credentials = issue(settings, (&name, &addresses), authorities, now)?;
        Ok(Some(Self { name, settings: node, machine, addresses, credentials }))
    }

    pub fn renew(
        &self,
        settings: &ServerSettings,
        authorities: &Authorities,
        now: OffsetDateTime,
    ) -> Result<(), Cause> {
        coracle_agent::share_dns_certificate(&issue(settings, (&self.name, &self.addresses), authorities, now)?)?;
        Ok(())
    }

    pub fn node<'a>(&'a self, settings: &'a ServerSettings, checked: &'a Checked, children: &'a Children) -> Node<'a> {
        Node {
            name: &self.name,
            layout: &settings.layout,
            log: &settings.log,
            network: &settings.network,
            shared: settings.features.on_nodes(),
            api_port: settings.control_plane.port,
            node: &self.settings,
            machine: &self.machine,
            addresses: &checked.addresses,
            credentials: &self.credentials,
            programs: &children.programs,
            supervisor: &children.supervisor,
        }
    }
}

/// Keeps any other machine from the node's name, and this one from another's.
pub async fn claim_name(node: &Node<'_>, controller: &Client) -> Result<(), Cause> {
    let claim = node_name::ensure_claim(node.node, node.layout)?;
    let standing = if node.layout.reset_mark().exists() { Standing::Heir } else { Standing::Known };
    let attempt = || async {
        match coracle_server::claim_name(controller, &claim, standing).await {
            Err(denial) if denial.is_passing() => Err(denial.to_string()),
            outcome => Ok(outcome),
        }
    };
    Ok(wait_for("the node's name", PATIENCE, attempt).await??)
}

/// Gives the Node its roles each time that it registers. That of an etcd member can go only along with the member.
pub async fn keep_roles(controller: Client, name: NodeName, has_api: bool, is_member: bool) -> Infallible {
    let nodes = Api::<core::Node>::all(controller);
    let roles = [("control-plane", has_api), ("etcd", is_member)].into_iter().filter(|(_, holds)| *holds);
    let labels: serde_json::Map<_, _> =
        roles.map(|(role, _)| (format!("node-role.kubernetes.io/{role}"), json!("true"))).collect();
    let publish = |uid: Option<String>| async {
        let Some(uid) = uid else { return Ok(()) };
        // The UID keeps this from creating a Node that has just been deleted.
        let finalizers = Vec::from_iter(is_member.then_some(MEMBER_FINALIZER));
        let metadata = json!({ "name": name.as_str(), "uid": uid, "labels": labels, "finalizers": finalizers });
        Ok(coracle_api::apply(&nodes, &json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata })).await?)
    };
    let living = |node: Option<&core::Node>| {
        node.filter(|node| node.metadata.deletion_timestamp.is_none())?.metadata.uid.clone()
    };
    follow(nodes.clone(), name.as_str(), living, publish).await
}
