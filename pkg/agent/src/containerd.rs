//! containerd's settings.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use coracle_config::{Layout, PodNetwork, RUN_DIR, Snapshotter};
use coracle_host::files;
use serde_json::{Map, json};

use crate::{Error, Node, features, registries, runtimes};

/// The name that scripts/build gives the bundled image. No registry can be asked for it.
const PAUSE_IMAGE: &str = "localhost/coracle-pause:bundled";
const USER_PLUGINS: &str = "/opt/cni/bin";
const USER_CNI_SETTINGS: &str = "/etc/cni/net.d";

pub fn state_dir() -> PathBuf {
    Path::new(RUN_DIR).join("containerd")
}

/// Apart from the default, where Docker's containers are.
pub fn runc_state_dir() -> PathBuf {
    Path::new(RUN_DIR).join("runc")
}

/// Apart from the default, where settings that other software left could sort before ours.
fn cni_settings_dir(layout: &Layout) -> PathBuf {
    layout.agent_settings().join("cni/net.d")
}

/// Another runtime looks only in the usual place.
pub fn cni_settings_file(node: &Node<'_>) -> PathBuf {
    let dir =
        if node.node.runtime.external.is_some() { USER_CNI_SETTINGS.into() } else { cni_settings_dir(node.layout) };
    dir.join("10-coracle.conflist")
}

/// Links our plugins to where another runtime looks for them. Those that the user has installed stay.
pub fn share_plugins(node: &Node<'_>) -> Result<(), Error> {
    let own = [node.programs.cni_dir(), features::own_plugin_dir()];
    for plugin in files::list(&own[0])?.into_iter().chain([own[1].join(coracle_policy::PLUGIN)]) {
        let link = Path::new(USER_PLUGINS).join(plugin.file_name().unwrap_or_default());
        if !link.exists() || link.read_link().is_ok_and(|target| target.starts_with(node.layout.bundles())) {
            files::ensure_link(&link, &plugin)?;
        }
    }
    Ok(())
}

/// Undoes [`share_plugins`], and removes the settings that go with it.
pub fn unshare_plugins(layout: &Layout) -> Result<(), Error> {
    let is_ours = |target: PathBuf| target.starts_with(layout.bundles()) || target.starts_with(RUN_DIR);
    let links = files::list(USER_PLUGINS.as_ref())?.into_iter().filter(|link| link.read_link().is_ok_and(is_ours));
    Ok(links
        .chain([Path::new(USER_CNI_SETTINGS).join("10-coracle.conflist")])
        .try_for_each(|path| files::ensure_absent(&path))?)
}

/// `CONTAINERD_HTTP_PROXY` and its like are for image pulls alone, as in k3s.
pub fn plan_variables(all: impl Iterator<Item = (OsString, OsString)>) -> Vec<(OsString, OsString)> {
    let own = all.filter_map(|(name, value)| Some((name.to_str()?.strip_prefix("CONTAINERD_")?.to_uppercase(), value)));
    own.filter(|(name, _)| name.ends_with("_PROXY")).map(|(name, value)| (name.into(), value)).collect()
}

/// containerd would start with a default that it does not have, and leave the kubelet waiting.
pub fn check_default_runtime(node: &Node<'_>) -> Result<(), Error> {
    let Some(name) = &node.node.runtime.default_runtime else { return Ok(()) };
    let found = Vec::from_iter(runtimes::detect().into_iter().map(|(name, _)| name).chain(["runc"]));
    let drop_ins = files::list(&node.layout.agent_settings().join("containerd/config.d"))?;
    let is_defined = drop_ins.iter().any(|file| std::fs::read_to_string(file).is_ok_and(|text| text.contains(name)));
    (is_defined || found.contains(&name.as_str()))
        .then_some(())
        .ok_or(Error::UnknownRuntime { name: name.clone(), found: found.join(", ") })
}

pub fn snapshotter_name(snapshotter: Snapshotter) -> &'static str {
    match snapshotter {
        Snapshotter::Overlay => "overlayfs",
        Snapshotter::Native => "native",
    }
}

pub fn render_settings(node: &Node<'_>, snapshotter: Snapshotter) -> String {
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    let (layout, own) = (node.layout, node.layout.agent_settings().join("containerd"));
    let (bundled, socket) = (text(node.programs.cni_dir()), text(Layout::containerd_socket()));
    let (plugins, cni_settings) = match node.network.pod_network {
        PodNetwork::External => (vec![USER_PLUGINS.into(), bundled], USER_CNI_SETTINGS.to_owned()),
        _ => (vec![bundled, text(features::own_plugin_dir()), USER_PLUGINS.into()], text(cni_settings_dir(layout))),
    };
    let runc = json!({
        "runtime_type": "io.containerd.runc.v2",
        "options": { "Root": text(runc_state_dir()), "SystemdCgroup": node.machine.has_systemd },
    });
    let others = runtimes::detect()
        .into_iter()
        .map(|(name, program)| (name.to_owned(), runtimes::render(name, &program, &runc)));
    let (runtimes, wanted) = (Map::from_iter(others.chain([("runc".to_owned(), runc.clone())])), &node.node.runtime);
    let settings = json!({
        "version": 4,
        "root": text(layout.containerd()),
        "state": text(state_dir()),
        "imports": [text(own.join("config.d/*.toml"))],
        // The first would create /opt/containerd. The second polls for containers that only ctr can create.
        "disabled_plugins": ["io.containerd.internal.v1.opt", "io.containerd.monitor.container.v1.restart"],
        "plugins": {
            "io.containerd.server.v1.grpc": { "address": socket },
            "io.containerd.server.v1.ttrpc": { "address": format!("{socket}.ttrpc") },
            "io.containerd.shim.v1.manager": { "socket_dir": text(state_dir().join("s")) },
            "io.containerd.nri.v1.nri": { "socket_path": text(state_dir().join("nri.sock")) },
            "io.containerd.cri.v1.images": {
                "snapshotter": snapshotter_name(snapshotter),
                "pinned_images": { "sandbox": node.node.pause_image.as_deref().unwrap_or(PAUSE_IMAGE) },
                "registry": { "config_path": text(own.join("certs.d")), "configs": registries::render_logins(&wanted.registries) },
            },
            "io.containerd.cri.v1.runtime": {
                "restrict_oom_score_adj": !node.machine.may_protect_processes,
                "device_ownership_from_security_context": node.node.nonroot_devices,
                "cni": { "bin_dirs": plugins, "conf_dir": cni_settings },
                "containerd": { "default_runtime_name": wanted.default_runtime.as_deref().unwrap_or("runc"), "runtimes": runtimes },
            },
        },
    });
    let body = toml::to_string(&settings).expect("the settings hold no null");
    format!("# Written by Coracle at each start. Put changes in config.d/*.toml.\n{body}")
}
