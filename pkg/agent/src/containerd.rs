//! containerd's settings.

use std::path::{Path, PathBuf};

use coracle_config::{Layout, PodNetwork, RUN_DIR, Snapshotter};
use serde_json::json;

use crate::Node;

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
pub fn cni_settings_dir(layout: &Layout) -> PathBuf {
    layout.agent_settings().join("cni/net.d")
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
        PodNetwork::External => ([USER_PLUGINS, &bundled], USER_CNI_SETTINGS.to_owned()),
        _ => ([&bundled, USER_PLUGINS], text(cni_settings_dir(layout))),
    };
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
                "registry": { "config_path": text(own.join("certs.d")) },
            },
            "io.containerd.cri.v1.runtime": {
                "restrict_oom_score_adj": !node.machine.may_protect_processes,
                "device_ownership_from_security_context": node.node.nonroot_devices,
                "cni": { "bin_dirs": plugins, "conf_dir": cni_settings },
                "containerd": { "runtimes": { "runc": {
                    "runtime_type": "io.containerd.runc.v2",
                    "options": { "Root": text(runc_state_dir()), "SystemdCgroup": node.machine.has_systemd },
                }}},
            },
        },
    });
    let body = toml::to_string(&settings).expect("the settings hold no null");
    format!("# Written by Coracle at each start. Put changes in config.d/*.toml.\n{body}")
}
