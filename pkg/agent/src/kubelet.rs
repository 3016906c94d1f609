//! The kubelet's settings.

use std::path::{Path, PathBuf};

use coracle_config::{Args, Layout, Overrides};
use coracle_host::cgroup::Version;
use coracle_host::files::{self, Access, At, FileError};
use serde_json::{Value, json};

use crate::Node;

pub const PORT: u16 = 10250;
pub const HEALTH_PORT: u16 = 10248;
/// Marks the drop-ins that are copies of the user's files.
const COPY_PREFIX: &str = "10-cli-";

/// Pods are evicted below a twentieth of the disk, but no large disk needs more than a GiB kept free.
fn disk_reserve(size: Option<u64>) -> String {
    size.map_or_else(|| "5%".to_owned(), |size| (size / 20).min(1 << 30).to_string())
}

pub fn render_settings(node: &Node<'_>, resolv_conf: &Path) -> String {
    let (network, credentials) = (node.network, node.credentials);
    let taint =
        |taint: &coracle_config::Taint| json!({ "key": taint.key, "value": taint.value, "effect": taint.effect });
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "port": PORT,
        "healthzPort": HEALTH_PORT,
        "tlsCertFile": credentials.serving.cert.to_string_lossy(),
        "tlsPrivateKeyFile": credentials.serving.key.to_string_lossy(),
        "authentication": { "anonymous": { "enabled": false }, "x509": { "clientCAFile": credentials.client_ca.to_string_lossy() } },
        "authorization": { "mode": "Webhook" },
        "containerRuntimeEndpoint": format!("unix://{}", node.node.runtime.socket().display()),
        "imageServiceEndpoint": node.node.runtime.image_service.as_ref().map(|socket| format!("unix://{}", socket.display())),
        "cgroupDriver": if node.machine.has_systemd { "systemd" } else { "cgroupfs" },
        "failCgroupV1": node.machine.cgroups.version != Version::V1,
        "failSwapOn": false,
        "oomScoreAdj": if node.machine.may_protect_processes { -999 } else { 0 },
        "protectKernelDefaults": node.node.protect_kernel_defaults,
        "clusterDNS": network.dns,
        "clusterDomain": network.domain,
        "resolvConf": resolv_conf.to_string_lossy(),
        "staticPodPath": static_pod_dir(node.layout).to_string_lossy(),
        // The default, under /usr/libexec, would be created on the host.
        "volumePluginDir": node.layout.agent().join("volume-plugins").to_string_lossy(),
        "registerWithTaints": node.node.taints.iter().map(taint).collect::<Value>(),
        "serializeImagePulls": false,
        "evictionHard": {
            "memory.available": "50Mi",
            "nodefs.available": disk_reserve(node.machine.disk_sizes[0]),
            "imagefs.available": disk_reserve(node.machine.disk_sizes[1]),
            "nodefs.inodesFree": "2%",
            "imagefs.inodesFree": "2%",
        },
    });
    format!("{settings:#}\n")
}

/// Where this machine reaches the kubelet.
pub fn local_address(user: &Overrides) -> (String, u16) {
    let address = user.get("address").filter(|address| !["0.0.0.0", "::"].contains(address)).unwrap_or("127.0.0.1");
    (address.to_owned(), user.get("port").and_then(|port| port.parse().ok()).unwrap_or(PORT))
}

pub fn static_pod_dir(layout: &Layout) -> PathBuf {
    layout.agent().join("pod-manifests")
}

pub fn plan_args(node: &Node<'_>, settings: &Path, drop_ins: &Path) -> Args {
    let mut args = Args::default();
    // Otherwise the kubelet would keep removing the external addresses.
    if !node.node.external_ips.is_empty() {
        args.set("cloud-provider", "external");
    }
    args.path("kubeconfig", &node.credentials.kubelet.path)
        .set("hostname-override", node.name)
        .join("node-ip", &node.addresses.ips)
        .join("node-labels", &node.node.labels)
        .set("v", node.log.verbosity)
        .apply(&node.node.kubelet)
        // The user's files are layered over ours. In place of ours they would lose the node its certificates.
        .path("config", settings)
        .path("config-dir", drop_ins);
    args
}

/// Copies what `--kubelet-arg config=` and `config-dir=` name into the drop-in folder, in place of earlier copies.
pub fn ensure_drop_ins(drop_ins: &Path, user: &Overrides) -> Result<(), FileError> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    files::ensure_dir(drop_ins, 0o700)?;
    for stale in files::list(drop_ins)?.iter().filter(|path| name(path).starts_with(COPY_PREFIX)) {
        files::ensure_absent(stale)?;
    }
    let mut sources = Vec::from_iter(user.get("config").map(|file| (PathBuf::from(file), "config.conf".to_owned())));
    if let Some(dir) = user.get("config-dir").map(Path::new) {
        std::fs::metadata(dir).at("read", dir)?;
        let chosen = files::list(dir)?.into_iter().filter(|path| path.extension().is_some_and(|end| end == "conf"));
        sources.extend(chosen.map(|path| (path.clone(), format!("dir-{}", name(&path)))));
    }
    for (source, copy) in sources {
        let contents = files::load(&source)?.ok_or(std::io::ErrorKind::NotFound).at("read", &source)?;
        files::ensure_file(&drop_ins.join(format!("{COPY_PREFIX}{copy}")), &contents, Access::PRIVATE)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_disk_reserve_follows_small_disks_and_is_capped_on_large_ones() {
        assert_eq!([Some(4_000_000_000), Some(1 << 40), None].map(disk_reserve), ["200000000", "1073741824", "5%"]);
    }
}
