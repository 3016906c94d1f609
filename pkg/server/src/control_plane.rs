//! Starts the control plane's components, each once the one before it is ready.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use coracle_api::Probe;
use coracle_bundle::Programs;
use coracle_config::{Args, Overrides, ServerSettings};
use coracle_host::{files, ports};
use coracle_pki::Kubeconfig;
use coracle_supervisor::{Handle, Held, Program, Supervisor, wait_until};
use tracing::warn;

use crate::components::{self, CONTROLLER_MANAGER_PORT, SCHEDULER_PORT};
use crate::{ApiState, Error, Front, Identities, objects};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LeaderElection {
    On,
    /// For a datastore that only one server can use. It saves a write every second, and a crash on a slow disk.
    Off,
}

/// What the control plane needs to know of the datastore.
#[derive(Clone, Debug)]
pub struct Storage {
    /// One address, or several with commas between them.
    pub url: String,
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub election: LeaderElection,
    /// kube-apiserver lacks the right to compact it.
    pub is_compacted_for_it: bool,
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Where components on this machine reach kube-apiserver.
pub fn api_server_address(settings: &ServerSettings) -> SocketAddr {
    loopback(settings.control_plane.api_server_port)
}

fn secure_port(user: &Overrides, default: u16) -> u16 {
    user.get("secure-port").and_then(|port| port.parse().ok()).unwrap_or(default)
}

/// Fails if a component's port is taken.
pub fn check_ports(settings: &ServerSettings) -> Result<(), Error> {
    ports::check_free(api_server_address(settings), "kube-apiserver", "choose another with --apiserver-port")?;
    if let Some(user) = &settings.control_plane.controller_manager {
        let otherwise = "choose another with --kube-controller-manager-arg secure-port=PORT";
        ports::check_free(loopback(secure_port(user, CONTROLLER_MANAGER_PORT)), "kube-controller-manager", otherwise)?;
    }
    if let Some(user) = &settings.control_plane.scheduler {
        let otherwise = "choose another with --kube-scheduler-arg secure-port=PORT";
        ports::check_free(loopback(secure_port(user, SCHEDULER_PORT)), "kube-scheduler", otherwise)?;
    }
    Ok(())
}

/// After a failure or a cancellation, whatever was started is still the supervisor's to stop.
pub struct ControlPlane<'a> {
    pub settings: &'a ServerSettings,
    pub identities: &'a Identities,
    pub storage: &'a Storage,
    pub programs: &'a Programs,
    pub supervisor: &'a Supervisor,
}

impl ControlPlane<'_> {
    /// Starts kube-apiserver, and grants Coracle's own identities their roles.
    pub async fn start_api_server(&self, advertised: IpAddr) -> Result<Handle, Error> {
        let file = self.settings.control_plane.api_server.get("authentication-config");
        let authentication = file.map(|path| files::load(path.as_ref())).transpose()?.flatten().unwrap_or_default();
        let args = components::plan_api_server(
            self.settings,
            self.storage,
            advertised,
            &String::from_utf8_lossy(&authentication),
        );
        let api_server = self.start("kube-apiserver", &args, &self.identities.admin, "readyz").await?;
        objects::ensure_roles(coracle_api::connect(&self.identities.admin.login).await?).await?;
        Ok(api_server)
    }

    /// The task keeps callers away from kube-apiserver while it restarts, until it is dropped.
    ///
    /// Waiting controllers open hundreds of connections at once. On a slow machine their handshakes keep kube-apiserver
    /// from finishing its start within its own limit of a minute, so it would exit again, and again.
    pub async fn restart_guard(
        &self,
        mut api_server: Handle,
        mut controllers: Vec<Handle>,
        front: Arc<Front>,
    ) -> Result<impl Future<Output = Infallible> + use<>, Error> {
        // A leader that was held could wake up and act after its lease has ended. It exits by itself, and comes back quiet.
        if self.storage.election == LeaderElection::On {
            controllers.clear();
        }
        let url = format!("https://{}/readyz", api_server_address(self.settings));
        let probe = Probe::new(&self.identities.controller.login, Some(url)).await?;
        Ok(async move {
            loop {
                api_server.interrupted().await;
                front.set_api(ApiState::Starting);
                let _held: Vec<Held> = controllers.iter().map(Handle::hold).collect();
                if let Err(reason) = wait_until(|| probe.check()).await {
                    warn!(reason, "kube-apiserver is still not ready; callers are let through in any case");
                }
                api_server.settle();
                front.set_api(ApiState::Ready);
            }
        })
    }

    pub async fn start_controllers(&self) -> Result<Vec<Handle>, Error> {
        let mut started = Vec::new();
        let (settings, election) = (self.settings, self.storage.election);
        if let Some(user) = &settings.control_plane.controller_manager {
            let identity = &self.identities.controller_manager;
            let args = components::plan_controller_manager(settings, user, &identity.path, election);
            started.push(self.start("kube-controller-manager", &args, identity, "healthz").await?);
        }
        if let Some(user) = &settings.control_plane.scheduler {
            let identity = &self.identities.scheduler;
            let args = components::plan_scheduler(settings, user, &identity.path, election);
            started.push(self.start("kube-scheduler", &args, identity, "readyz").await?);
        }
        Ok(started)
    }

    async fn start(&self, name: &'static str, args: &Args, identity: &Kubeconfig, path: &str) -> Result<Handle, Error> {
        let program = Program::ours(name, self.programs.path(name), args.render());
        // A component that the user has moved off loopback, or silenced, cannot be asked.
        let on_loopback = matches!(args.get("bind-address"), Some("127.0.0.1" | "0.0.0.0" | "::"));
        let port = args.get("secure-port").and_then(|port| port.parse().ok()).filter(|&port| on_loopback && port != 0);
        let probe = Probe::new(&identity.login, port.map(|port| format!("https://{}/{path}", loopback(port)))).await?;
        Ok(self.supervisor.start(program, || probe.check()).await?)
    }
}
