//! What child processes run from, and in.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coracle_bundle::{Bundle, Programs};
use coracle_config::{Layout, NetworkSettings, ServerSettings};
use coracle_etcd::Tools;
use coracle_host::command;
use coracle_network::NodeAddresses;
use coracle_supervisor::{Options, Supervisor};
use coracle_workflow::{Cause, Report, step};
use futures::future::select_all;
use tracing::warn;

use crate::parts::Parts;
use crate::preflight::Checked;

type Variables = BTreeMap<OsString, OsString>;

pub struct Children {
    pub programs: Programs,
    pub supervisor: Arc<Supervisor>,
    bin: PathBuf,
}

/// A server's, made by whichever step needs them first.
pub async fn ensure(settings: &ServerSettings, checked: &Checked, parts: &mut Parts) -> Result<Arc<Children>, Cause> {
    if let Some(children) = &parts.children {
        return Ok(children.clone());
    }
    let unpack = async { Children::new(&settings.layout, &checked.bundle, &settings.network, &checked.addresses) };
    Ok(parts.adopt(step("unpacking the programs", unpack).await?))
}

/// Removes each other bundle once nothing runs from it. A failure only costs space.
pub async fn prune(shelf: PathBuf) -> Result<(), Cause> {
    let bundle = Bundle::own()?;
    loop {
        // containerd runs a shim's program once more after the shim has ended.
        tokio::time::sleep(Duration::from_secs(10)).await;
        let users = bundle
            .remove_unused(&shelf)
            .inspect_err(|error| warn!(error = %Report(error), "cannot remove old programs"));
        let users = users.unwrap_or_default();
        if users.is_empty() {
            return Ok(());
        }
        select_all(users.iter().map(|process| Box::pin(process.exited()))).await;
    }
}

impl Children {
    /// Unpacks the bundle, and makes a supervisor for its programs.
    pub fn new(
        layout: &Layout,
        bundle: &Bundle,
        network: &NetworkSettings,
        addresses: &NodeAddresses,
    ) -> Result<Self, Cause> {
        let programs = bundle.ensure_unpacked(&layout.bundles())?;
        let own = network.ranges().map(|range| range.to_string()).chain(addresses.ips.iter().map(ToString::to_string));
        let direct: Vec<String> = own.chain([".svc".to_owned(), format!(".{}", network.domain)]).collect();
        let mut environment = plan_environment(env::vars_os().collect(), &direct);
        environment
            .insert("PATH".into(), env::join_paths([programs.bin_dir()].into_iter().chain(command::search_path()))?);
        let supervisor = Supervisor::new(Options::new(layout.logs(), layout.processes(), environment))?;
        Ok(Self { bin: programs.bin_dir(), programs, supervisor: supervisor.into() })
    }

    pub fn tools(&self) -> Tools<'_> {
        Tools { bin: &self.bin, supervisor: &self.supervisor }
    }
}

/// Children get our environment without our settings, which may hold the token, and without the init system's socket.
/// If it names a proxy, the cluster's own addresses, `direct`, are exempted.
fn plan_environment(mut variables: Variables, direct: &[String]) -> Variables {
    variables.retain(|name, _| name != "NOTIFY_SOCKET" && !command::is_private_variable(name));
    let find = |name: &str| {
        let spellings = [name.to_owned(), name.to_lowercase()].map(OsString::from);
        spellings
            .iter()
            .filter_map(|name| variables.get(name))
            .find(|value| !value.is_empty())
            .map(|value| value.display().to_string())
    };
    if find("HTTPS_PROXY").or(find("HTTP_PROXY")).is_some() {
        let exempt: Vec<String> = find("NO_PROXY").into_iter().chain(direct.iter().cloned()).collect();
        variables.insert("NO_PROXY".into(), exempt.join(",").into());
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(given: &[(&str, &str)]) -> Vec<String> {
        let planned = plan_environment(
            given.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            &[".svc".into()],
        );
        planned.iter().map(|(name, value)| format!("{}={}", name.display(), value.display())).collect()
    }

    #[test]
    fn children_never_see_the_token() {
        assert_eq!(
            check(&[
                ("CORACLE_TOKEN", "a"),
                ("K3S_TOKEN", "b"),
                ("NOTIFY_SOCKET", "c"),
                ("PGPASSWORD", "d"),
                ("TZ", "UTC")
            ]),
            ["TZ=UTC"]
        );
    }

    #[test]
    fn the_cluster_is_exempt_from_a_proxy() {
        assert_eq!(
            check(&[("https_proxy", "p"), ("no_proxy", "lan")]),
            ["NO_PROXY=lan,.svc", "https_proxy=p", "no_proxy=lan"]
        );
    }
}
