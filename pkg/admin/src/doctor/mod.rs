//! `coracle doctor`: looks for what keeps a node from working. It changes nothing, and needs nothing to be running.

mod machine;
mod network;

use coracle_config::{AgentSettings, Environment, Given, Layout, NetworkSettings, ServerSettings};
use coracle_service::{Instance, Role};
use coracle_workflow::Report;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Skipped,
    Warning,
    Failure,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub detail: String,
    /// Every warning and failure has one.
    pub fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, verdict: Verdict::Ok, detail: detail.into(), fix: None }
    }

    fn skipped(check: &'static str, reason: &str) -> Self {
        Self { verdict: Verdict::Skipped, ..Self::ok(check, reason) }
    }

    fn warning(check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, verdict: Verdict::Warning, detail: detail.into(), fix: Some(fix.into()) }
    }

    fn failure(check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failure, ..Self::warning(check, detail, fix) }
    }

    /// Coracle's errors give their remedy after a semicolon.
    fn of_error(check: &'static str, error: &dyn std::error::Error) -> Self {
        let text = Report(error).to_string();
        let (detail, fix) = text.split_once("; ").unwrap_or((&text, "correct that, and run this again"));
        Self::failure(check, detail, fix)
    }
}

/// What the checks need of the settings, whichever role they are for.
#[derive(Default)]
struct Wanted {
    ports: Vec<(u16, &'static str)>,
    network: Option<NetworkSettings>,
}

fn load_settings(role: Role, given: &Given, environment: &Environment) -> Result<Wanted, coracle_config::Error> {
    let node = [(10250, "the kubelet"), (10248, "the kubelet"), (10256, "kube-proxy")];
    if role == Role::Agent {
        let settings = AgentSettings::load(given, environment)?;
        return Ok(Wanted {
            ports: [(settings.balancer_port, "the balancer")].into_iter().chain(node).collect(),
            network: None,
        });
    }
    let settings = ServerSettings::load(given, environment)?;
    let mut ports =
        vec![(settings.control_plane.port, "the API"), (settings.control_plane.api_server_port, "kube-apiserver")];
    ports.extend([(10257, "kube-controller-manager"), (10259, "kube-scheduler")]);
    ports.extend(node.into_iter().filter(|_| settings.node.is_some()));
    let has_etcd = settings.etcd.creates_cluster || settings.etcd.join.is_some() || settings.layout.etcd().exists();
    ports.extend(
        [(coracle_etcd::CLIENT_PORT, "etcd"), (coracle_etcd::PEER_PORT, "etcd")].into_iter().filter(|_| has_etcd),
    );
    Ok(Wanted { ports, network: Some(settings.network) })
}

/// `role` is the installed service's, if there is one.
pub async fn examine(role: Option<Role>, given: &Given, environment: &Environment) -> Vec<Finding> {
    let layout = Layout::load(given, environment).unwrap_or_else(|_| Layout::new(environment.user.data_dir()));
    let running = Instance::find(&layout).await.map(|found| found.role);
    let was_agent = layout.agent().join("cluster.json").exists();
    let role = role.or(running).unwrap_or(if was_agent { Role::Agent } else { Role::Server });
    let (settings, wanted) = match load_settings(role, given, environment) {
        Ok(wanted) => (Finding::ok("settings", format!("they suit the role {}", role.name())), wanted),
        // An agent that was started by hand had its server as a flag.
        Err(coracle_config::Error::Setting { origin: coracle_config::Origin::Flag("server"), .. }) if was_agent => {
            (Finding::ok("settings", "the files can be read"), Wanted::default())
        }
        Err(error) => (Finding::of_error("settings", &error), Wanted::default()),
    };
    let mut all = vec![settings, machine::kernel(), machine::modules(), machine::cgroups(), machine::clock()];
    all.extend([machine::disk_space(&layout), tokio::task::block_in_place(|| machine::disk_latency(&layout))]);
    all.extend(network::ports(&wanted.ports, running.is_some()));
    all.extend(network::firewalls(wanted.network.as_ref()).await);
    all.extend(network::peers(&layout).await);
    all
}
