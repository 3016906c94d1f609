//! The settings by which containerd attaches pods to the bridge.

use std::path::Path;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{BRIDGE, Firewall};

/// `ranges` are this node's share of the pod ranges. `leases` is where the addresses in use are recorded. `last` is one
/// more plugin.
pub fn render_cni_settings(
    ranges: &[IpNet],
    mtu: u32,
    leases: &Path,
    firewall: &Firewall,
    last: Option<Value>,
) -> String {
    let mut settings = json!({
        "cniVersion": "1.0.0",
        "name": "coracle",
        "plugins": [
            {
                "type": "bridge",
                "bridge": BRIDGE,
                "isDefaultGateway": true,
                // A node that registers anew may get another range.
                "forceAddress": true,
                // A pod may reach itself through its own Service.
                "hairpinMode": true,
                "mtu": mtu,
                "ipam": {
                    "type": "host-local",
                    "dataDir": leases.to_string_lossy(),
                    "ranges": ranges.iter().map(|range| json!([{ "subnet": range }])).collect::<Vec<_>>(),
                },
            },
            { "type": "portmap", "backend": firewall.name(), "capabilities": { "portMappings": true } },
        ],
    });
    settings["plugins"].as_array_mut().expect("it is a list").extend(last);
    format!("{settings:#}\n")
}
