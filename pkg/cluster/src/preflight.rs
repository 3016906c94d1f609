//! The checks before anything is written.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use coracle_agent::Machine;
use coracle_api::{Api, Client};
use coracle_bundle::Bundle;
use coracle_config::{KUBELET_DIR, NodeName, RUN_DIR, ServerSettings};
use coracle_network::{ANCHOR, BRIDGE, NodeAddresses, OVERLAY};
use coracle_server::{Listener, TlsPolicy};
use coracle_workflow::{Cause, Report};
use k8s_openapi::api::core::v1::ServiceAccount;

use crate::Error;
use crate::data_dir::DataDir;
use crate::datastore::Choice;
use crate::local_node::LocalNode;

pub struct Checked {
    pub bundle: Bundle,
    pub datastore: Choice,
    pub tls: TlsPolicy,
    /// `None` without a node.
    pub machine: Option<Machine>,
    pub addresses: NodeAddresses,
    /// Where pods reach the listener. It is on loopback if nothing can.
    pub advertised: SocketAddr,
}

impl Checked {
    /// Where other servers reach this one's etcd. An invented address leads nowhere, and does not exist yet.
    pub fn etcd_address(&self) -> IpAddr {
        let real = self.addresses.ips.iter().find(|address| !self.addresses.invented.contains(address));
        real.copied().unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST))
    }

    /// The names and addresses by which this machine is known.
    pub fn names(&self, settings: &ServerSettings, local: Option<&LocalNode>) -> Vec<String> {
        let names = NodeName::parse(&settings.hostname).into_iter().chain(local.map(|local| local.name.clone()));
        let addresses = self.addresses.ips.iter().chain(settings.node.iter().flat_map(|node| &node.external_ips));
        names.map(|name| name.to_string()).chain(addresses.map(ToString::to_string)).collect()
    }
}

/// Writes nothing. It locks the data dir, and waits for the children of a killed server to be gone.
pub async fn check(settings: &ServerSettings, data_dir: &mut DataDir) -> Result<Checked, Cause> {
    let (layout, control_plane) = (&settings.layout, &settings.control_plane);
    settings.node.as_ref().map(|_| Machine::check_privileges()).transpose()?;
    settings.token.as_ref().map(|token| coracle_pki::ClusterToken::parse(token.expose())).transpose()?;
    settings.agent_token.as_ref().map(|token| coracle_pki::JoinToken::parse(token.expose())).transpose()?;
    let (bundle, tls) = (Bundle::own()?, TlsPolicy::plan(&control_plane.api_server)?);
    let datastore = Choice::plan(settings)?;
    bundle.check(&layout.bundles())?;
    data_dir.lock_if_present(layout)?;
    coracle_supervisor::stop_leftovers(&layout.processes()).await?;

    let machine = match &settings.node {
        Some(node) => {
            Machine::check_alone(layout)?;
            Some(Machine::inspect(node, layout).await?)
        }
        None => None,
    };
    coracle_server::check_ports(settings)?;
    if matches!(datastore, Choice::Managed) {
        for port in [coracle_etcd::CLIENT_PORT, coracle_etcd::PEER_PORT] {
            coracle_host::ports::check_free(
                (Ipv4Addr::UNSPECIFIED, port).into(),
                "etcd",
                "use that etcd with --datastore-endpoint",
            )?;
        }
    }
    let mut addresses = coracle_network::load_addresses(&settings.addresses, &settings.network).await?;
    if machine.is_some() {
        addresses.check_ranges_are_free(&settings.network)?;
        if settings.features.on_nodes().serves_dns {
            coracle_agent::check_dns_port(&addresses)?;
        }
    } else {
        // Only a node gives the machine an address.
        addresses.ips.retain(|address| !addresses.invented.contains(address));
    }
    let own = addresses.ips.first().copied().unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
    let advertised = control_plane.advertise_address.or(control_plane.bind_address).unwrap_or(own);
    Ok(Checked {
        bundle,
        datastore,
        tls,
        machine,
        addresses,
        advertised: SocketAddr::new(advertised, control_plane.advertise_port),
    })
}

/// Makes the checks of a start, and describes what the start would change on this machine.
pub async fn dry_run(settings: &ServerSettings) -> Result<String, Cause> {
    let checked = check(settings, &mut DataDir::default()).await?;
    Listener::bind(settings.control_plane.bind_address, settings.control_plane.port)?;
    let mut rows = vec![
        ("data", settings.layout.root().display().to_string()),
        ("kubeconfig", settings.kubeconfig.path.display().to_string()),
        ("API", format!("port {}, for callers with credentials", settings.control_plane.port)),
    ];
    if matches!(checked.datastore, Choice::Managed) && settings.etcd.runs_member {
        rows.push(("etcd", "ports 2379 and 2380, for the other servers".into()));
    }
    if let Some(machine) = &checked.machine {
        let ranges: Vec<String> = settings.network.ranges().map(|range| range.to_string()).collect();
        rows.extend([
            (
                "pods",
                format!("processes, cgroups and mounts; files in {KUBELET_DIR}, {RUN_DIR}, /var/lib/cni, /var/log"),
            ),
            ("ports", format!("10250 (kubelet) and {} (cluster DNS)", coracle_dns::PORT)),
            (
                "network",
                format!("the link {BRIDGE}, {OVERLAY} once there are other nodes, and {ANCHOR} if there is no default route, for {}", ranges.join(" and ")),
            ),
            (
                "firewall",
                format!(
                    "{} rules for Services and NAT; pods may be forwarded, and reach the API and DNS",
                    machine.firewall.name()
                ),
            ),
            (
                "kernel",
                "until reboot: IP forwarding, bridge filtering, memory overcommit, restart after a panic".into(),
            ),
        ]);
    }
    Ok(rows.into_iter().map(|(label, text)| format!("  {label:<12}{text}\n")).collect())
}

/// No pod is admitted before the controller manager has made its namespace's service account.
pub async fn wait_until_usable(settings: &ServerSettings, controller: &Client) -> Result<(), Error> {
    if settings.control_plane.controller_manager.as_ref().is_none_or(|user| user.get("controllers").is_some()) {
        return Ok(());
    }
    let accounts = Api::<ServiceAccount>::namespaced(controller.clone(), "default");
    let exists = async || accounts.get("default").await.map(drop).map_err(|error| Report(&error).to_string());
    let what = "the default service account did not appear";
    coracle_supervisor::wait_until(exists).await.map_err(|reason| Error::TimedOut {
        what,
        reason,
        logs: settings.layout.logs(),
    })
}
