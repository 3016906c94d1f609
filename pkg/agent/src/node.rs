//! Starts the node's programs.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_api::Probe;
use coracle_bundle::Programs;
use coracle_config::{Args, Layout, LogSettings, NetworkSettings, NodeFeatures, NodeName, NodeSettings, Snapshotter};
use coracle_host::files::{self, Access};
use coracle_host::kernel;
use coracle_host::watch::Arrivals;
use coracle_network::{BridgeFilter, HostPorts, NodeAddresses};
use coracle_pki::{CredentialFiles, Kubeconfig};
use coracle_supervisor::{Program, Supervisor};
use tokio::net::UnixStream;
use tracing::{info, warn};

use crate::{Error, Images, Machine, claim, containerd, dns, kubelet, proxy, registries};

/// How long a runtime that the user runs may take to start.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(120);

/// The node's identities, and the CA by which the kubelet knows its callers.
#[derive(Clone)]
pub struct Credentials {
    pub kubelet: Kubeconfig,
    pub kube_proxy: Kubeconfig,
    pub dns: Kubeconfig,
    pub serving: CredentialFiles,
    pub client_ca: PathBuf,
}

/// After a failure or a cancellation, whatever was started is still the supervisor's to stop.
pub struct Node<'a> {
    pub name: &'a NodeName,
    pub layout: &'a Layout,
    pub log: &'a LogSettings,
    pub network: &'a NetworkSettings,
    /// What the servers have decided for all nodes.
    pub shared: NodeFeatures,
    /// The listener's, on a server.
    pub api_port: u16,
    pub node: &'a NodeSettings,
    pub machine: &'a Machine,
    pub addresses: &'a NodeAddresses,
    pub credentials: &'a Credentials,
    pub programs: &'a Programs,
    pub supervisor: &'a Arc<Supervisor>,
}

impl Node<'_> {
    /// Makes the changes to the machine that `kill_all` undoes.
    pub async fn prepare(&self) -> Result<BridgeFilter, Error> {
        claim::ensure(self.layout, self.programs)?;
        if !self.machine.has_systemd {
            self.machine.cgroups.ensure_delegated()?;
            // systemd does this at boot.
            if let Err(error) = coracle_host::mounts::share_all() {
                warn!(cause = %error.source, "cannot share the mounts, so Bidirectional volumes may not work");
            }
        }
        for address in &self.addresses.invented {
            info!(%address, "this machine has no network, so the node takes an address of its own");
        }
        let (network, firewall) = (self.network, &self.machine.firewall);
        let ports = HostPorts { api: self.api_port, dns: coracle_dns::PORT };
        let filter = coracle_network::ensure_routing(network, self.addresses, firewall, ports).await?;
        if let Some(range) = coracle_network::untrusted_by_firewalld(&network.pods).await {
            let remedy =
                format!("firewall-cmd --permanent --zone=trusted --add-source={range} && firewall-cmd --reload");
            warn!(remedy, "firewalld will keep pods from DNS, the API and each other");
        }
        if filter == BridgeFilter::Unavailable {
            warn!("the kernel lacks br_netfilter, so pods will not see their clients' addresses through Services");
        }
        Ok(filter)
    }

    /// Starts containerd and imports the images. It needs no API server. Returns what [`Images::follow`] needs,
    /// unless the runtime is the user's.
    pub async fn start_runtime(&self) -> Result<Option<(Images, Arrivals)>, Error> {
        let (layout, wanted) = (self.layout, &self.node.runtime);
        self.drop_stale_cni_settings()?;
        if let Some(socket) = &wanted.external {
            if self.network.pod_network.is_built_in() {
                containerd::share_plugins(self)?;
            }
            let explain =
                |error| format!("{}: {error}; start it, or correct --container-runtime-endpoint", socket.display());
            let probe = || async { UnixStream::connect(socket).await.map(drop).map_err(explain) };
            coracle_workflow::wait_for("the container runtime", RUNTIME_PATIENCE, probe).await?;
            return Ok(None);
        }
        containerd::check_default_runtime(self)?;
        files::ensure_dir(&layout.containerd(), 0o700)?;
        files::ensure_dir(&layout.images(), 0o755)?;
        kernel::request_modules(&["overlay"]).await;
        let snapshotter = self.node.snapshotter.unwrap_or_else(|| {
            if kernel::supports_overlay_at(&layout.containerd()) {
                return Snapshotter::Overlay;
            }
            warn!("overlayfs does not work in the data dir, so each container gets a full copy of its image");
            Snapshotter::Native
        });
        let settings = layout.agent_settings().join("containerd/config.toml");
        // It holds the registries' passwords.
        files::ensure_file(&settings, containerd::render_settings(self, snapshotter).as_bytes(), Access::PRIVATE)?;
        registries::ensure_hosts(&settings.with_file_name("certs.d"), &wanted.registries, wanted.uses_only_mirrors)?;
        let mut program = Program::ours(
            "containerd",
            self.programs.path("containerd"),
            Args::default().path("config", settings).render(),
        );
        program.variables = containerd::plan_variables(std::env::vars_os());
        let probe = async || {
            UnixStream::connect(Layout::containerd_socket()).await.map(drop).map_err(|error| error.to_string())
        };
        self.supervisor.start(program, probe).await?;

        // Watch before the first pass: an archive that arrives between the two would otherwise be missed.
        let arrivals = Arrivals::watch(&layout.images())?;
        let snapshotter = containerd::snapshotter_name(snapshotter);
        let images = Images { ctr: self.programs.path("ctr"), dir: layout.images(), snapshotter };
        images.ensure_imported(Some(&self.programs.pause_archive())).await?;
        Ok(Some((images, arrivals)))
    }

    pub async fn start_kubelet(&self) -> Result<(), Error> {
        let layout = self.layout;
        let (settings, drop_ins) =
            (layout.agent_settings().join("kubelet.yaml"), layout.agent_settings().join("kubelet.conf.d"));
        files::ensure_dir(&kubelet::static_pod_dir(layout), 0o700)?;
        files::ensure_file(
            &settings,
            kubelet::render_settings(self, &self.ensure_resolv_conf()?).as_bytes(),
            Access::PUBLIC,
        )?;
        kubelet::ensure_drop_ins(&drop_ins, &self.node.kubelet)?;
        let args = kubelet::plan_args(self, &settings, &drop_ins);
        let port = args.get("healthz-port").map_or(Some(kubelet::HEALTH_PORT), |port| port.parse().ok());
        let health = port.filter(|&port| port != 0).map(|port| (Ipv4Addr::LOCALHOST, port).into());
        self.start("kubelet", &args, health).await
    }

    pub async fn start_proxy(&self, filter: BridgeFilter) -> Result<(), Error> {
        // It ends with the boot, as the rules do. Without it, such rules are those of a replacement.
        let mark = coracle_config::Layout::private_run_dir().join("kube-proxy-ran");
        let Some(user) = self.node.kube_proxy.as_ref().filter(|_| self.shared.runs_kube_proxy) else {
            if mark.exists() {
                coracle_network::remove_proxy_rules().await?;
            }
            return Ok(files::ensure_absent(&mark)?);
        };
        files::ensure_dir(&coracle_config::Layout::private_run_dir(), 0o700)?;
        files::ensure_file(&mark, b"", Access::PRIVATE)?;
        self.start("kube-proxy", &proxy::plan_args(self, user, filter), proxy::health_address(user)).await
    }

    pub async fn start_dns(&self) -> Result<(), Error> {
        dns::ensure(self).await
    }

    async fn start(&self, name: &'static str, args: &Args, health: Option<SocketAddr>) -> Result<(), Error> {
        let probe =
            Probe::new(&self.credentials.kubelet.login, health.map(|address| format!("http://{address}/healthz")))
                .await?;
        self.supervisor.start(Program::ours(name, self.programs.path(name), args.render()), || probe.check()).await?;
        Ok(())
    }

    /// The name servers for pods that bypass cluster DNS. They cannot reach one on the host's loopback.
    fn ensure_resolv_conf(&self) -> Result<PathBuf, Error> {
        let hosts = || coracle_dns::pod_resolv_conf(|path| std::fs::read_to_string(path).ok());
        if let Some(path) = self.node.resolv_conf.clone().or_else(hosts) {
            return Ok(path);
        }
        // Cluster DNS runs on the host, and so can reach whatever the host can.
        let servers: String =
            self.network.dns.iter().filter(|_| self.shared.serves_dns).map(|ip| format!("nameserver {ip}\n")).collect();
        let path = self.layout.agent_settings().join("resolv.conf");
        files::ensure_file(&path, servers.as_bytes(), Access::PUBLIC)?;
        Ok(path)
    }
}
