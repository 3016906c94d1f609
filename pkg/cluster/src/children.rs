//! What child processes run from, and in.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;

use coracle_bundle::Programs;
use coracle_config::ServerSettings;
use coracle_host::command;
use coracle_supervisor::{Options, Supervisor};
use coracle_workflow::Cause;

use crate::preflight::Checked;

type Variables = BTreeMap<OsString, OsString>;

/// Unpacks the bundle, and puts a supervisor for its programs into `slot`.
pub async fn prepare<'a>(
    settings: &ServerSettings,
    checked: &Checked,
    slot: &'a mut Option<Supervisor>,
) -> Result<(Programs, &'a Supervisor), Cause> {
    let layout = &settings.layout;
    let programs = checked.bundle.ensure_unpacked(&layout.bundles())?;
    checked.bundle.remove_unused(&layout.bundles())?;

    let ranges = settings.network.ranges().map(|range| range.to_string());
    let addresses = checked.addresses.ips.iter().map(ToString::to_string);
    let direct: Vec<String> =
        ranges.chain(addresses).chain([".svc".to_owned(), format!(".{}", settings.network.domain)]).collect();
    let mut environment = plan_environment(env::vars_os().collect(), &direct);
    environment.insert("PATH".into(), env::join_paths([programs.bin_dir()].into_iter().chain(command::search_path()))?);
    let supervisor = Supervisor::new(Options::new(layout.logs(), layout.processes(), environment))?;
    Ok((programs, slot.insert(supervisor)))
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
