//! Takes the node off the machine. Data stays: the next start brings the same workloads back.

use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_config::{KUBELET_DIR, Layout, RUN_DIR};
use coracle_host::process::Process;
use coracle_host::{cgroup, command, files, kernel, mounts, privileges};
use coracle_workflow::Report;
use futures::future::try_join_all;
use serde_json::Value;
use tracing::{info, warn};

use crate::claim::{self, Claim, Neighbour, resolved};
use crate::{Error, containerd, machine};

/// Enough for the server to stop each of its children in turn.
const SERVER_GRACE: Duration = Duration::from_secs(90);
pub const POD_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub enum Killed {
    Node,
    /// No node of ours has started since the machine did, so whatever runs here is not ours to touch.
    Nothing,
}

/// Stops the server and the pods, and removes their mounts, links and firewall rules.
/// If it fails or is cancelled, calling it again finishes the job.
pub async fn kill_all(pod_grace: Duration) -> Result<Killed, Error> {
    if !privileges::is_root() {
        return Err(Error::KillNeedsRoot);
    }
    let Some(claim) = claim::load()? else { return Ok(Killed::Nothing) };
    let layout = Layout::new(claim.data_dir.clone());
    if let Some(server) = claim.server.as_ref().filter(|server| server.is_alive()) {
        info!("stopping the server");
        server.stop(SERVER_GRACE).await?;
    }
    coracle_supervisor::stop_leftovers(&layout.processes()).await?;
    coracle_supervisor::stop_leftovers(&Layout::lasting_processes()).await?;

    info!("stopping the pods");
    let namespaces = load_network_namespaces()?;
    stop_pods(&claim, pod_grace).await?;

    info!("removing mounts, links and firewall rules");
    for namespace in namespaces {
        mounts::ensure_unmounted(&namespace)?;
        files::ensure_absent(&namespace)?;
    }
    unmount_below(&[resolved(RUN_DIR), resolved(layout.containerd()).join("tmpmounts")])?;
    coracle_network::remove_own().await?;
    containerd::unshare_plugins(&layout)?;
    match machine::find_node() {
        Some((program, pid)) => {
            warn!(
                program,
                pid, "another node runs here, so the kubelet's mounts and kube-proxy's rules are left to it"
            );
            claim::release(&claim, Neighbour::Node)?;
        }
        None => {
            remove_what_any_node_has(&claim).await?;
            claim::release(&claim, Neighbour::None)?;
        }
    }
    files::ensure_absent(Path::new(RUN_DIR))?;
    Ok(Killed::Node)
}

/// Every distribution uses the same names for these.
async fn remove_what_any_node_has(claim: &Claim) -> Result<(), Error> {
    let kubelet = resolved(KUBELET_DIR);
    unmount_below(&[kubelet.join("pods"), kubelet.join("plugins")])?;
    if !claim.kubelet_dir_was_mounted {
        mounts::ensure_unmounted(&kubelet)?;
    }
    coracle_network::remove_kubernetes_rules().await?;
    if let Some(systemctl) = command::find("systemctl").filter(|_| kernel::runs_systemd()) {
        // It fails if no kubelet got as far as making the slice.
        let _ = command::run(&systemctl, &["stop", "kubepods.slice"], "").await;
    }
    cgroup::remove_empty("kubepods");
    Ok(())
}

/// The sandboxes' network namespaces. They lie among those of other software, so they are taken from the sandboxes.
fn load_network_namespaces() -> Result<Vec<PathBuf>, Error> {
    let mut found = Vec::new();
    for task in files::list(&containerd::state_dir().join("io.containerd.runtime.v2.task/k8s.io"))? {
        let spec: Value =
            serde_json::from_slice(&files::load(&task.join("config.json"))?.unwrap_or_default()).unwrap_or_default();
        let namespaces = spec["linux"]["namespaces"].as_array().into_iter().flatten();
        let paths = namespaces.filter_map(|namespace| namespace["path"].as_str());
        found.extend(paths.filter(|path| path.contains("/netns/cni-")).map(PathBuf::from));
    }
    Ok(found)
}

async fn stop_pods(claim: &Claim, grace: Duration) -> Result<(), Error> {
    let socket = Layout::containerd_socket();
    let is_shim = |process: &Process| {
        let words = process.command_line();
        words.first().is_some_and(|program| program.contains("containerd-shim"))
            && words.windows(2).any(|pair| pair[0] == "-address" && Path::new(&pair[1]) == socket)
    };
    let (shims, mut containers): (Vec<Process>, Vec<Process>) = Process::all().into_iter().partition(is_shim);
    containers.retain(|process| shims.iter().any(|shim| process.parent_pid() == Some(shim.pid)));
    try_join_all(containers.iter().map(|process| process.stop(grace))).await?;

    // runc also finds what a container left behind, and containers whose shim is gone.
    for root in files::list(&containerd::runc_state_dir())? {
        for container in files::list(&root)? {
            let id = container.file_name().unwrap_or_default();
            let args = ["--root".as_ref(), root.as_os_str(), "delete".as_ref(), "--force".as_ref(), id];
            if let Err(error) = command::run(&claim.runc, &args, "").await {
                warn!(container = %id.display(), error = %Report(&error), "cannot delete a container");
            }
        }
    }
    try_join_all(shims.iter().map(|shim| shim.stop(Duration::ZERO))).await?;
    Ok(())
}

fn unmount_below(roots: &[PathBuf]) -> Result<(), Error> {
    for point in mounts::below(&mounts::load()?, roots) {
        mounts::ensure_unmounted(&point)?;
    }
    // Folders are deleted next, and that must never reach into a volume.
    mounts::below(&mounts::load()?, roots).pop().map_or(Ok(()), |point| Err(Error::StillMounted(point)))
}
