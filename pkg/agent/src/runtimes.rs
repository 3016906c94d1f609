//! Finds the container runtimes that the machine has besides runc.

use std::path::{Path, PathBuf};

use coracle_feed::Slot;
use coracle_host::command;
use serde_json::{Value, json};

/// The names of a node's other runtimes.
pub const RUNTIMES: Slot<Vec<String>> = Slot::new("coracle.io/runtimes");
/// Where NVIDIA's operator and kwasm install theirs.
const MORE_DIRS: [&str; 2] = ["/usr/local/nvidia/toolkit", "/opt/kwasm/bin"];

/// Each one's name, and its program. One that is no shim takes runc's place.
const KNOWN: [(&str, &str); 14] = [
    ("crun", "crun"),
    ("youki", "youki"),
    ("nvidia", "nvidia-container-runtime"),
    ("nvidia-cdi", "nvidia-container-runtime.cdi"),
    ("nvidia-experimental", "nvidia-container-runtime-experimental"),
    ("runsc", "containerd-shim-runsc-v1"),
    ("kata", "containerd-shim-kata-v2"),
    ("lunatic", "containerd-shim-lunatic-v1"),
    ("slight", "containerd-shim-slight-v1"),
    ("spin", "containerd-shim-spin-v2"),
    ("wasmedge", "containerd-shim-wasmedge-v1"),
    ("wasmer", "containerd-shim-wasmer-v1"),
    ("wasmtime", "containerd-shim-wasmtime-v1"),
    ("wws", "containerd-shim-wws-v1"),
];

pub fn is_known_runtime(name: &str) -> bool {
    KNOWN.iter().any(|(known, _)| *known == name)
}

pub fn detect() -> Vec<(&'static str, PathBuf)> {
    let elsewhere = |program| MORE_DIRS.iter().map(|dir| Path::new(dir).join(program)).find(|path| path.is_file());
    KNOWN
        .into_iter()
        .filter_map(|(name, program)| Some((name, elsewhere(program).or_else(|| command::find(program))?)))
        .collect()
}

/// containerd's settings for one, given those of `runc`.
pub fn render(name: &str, program: &Path, runc: &Value) -> Value {
    let (path, mut settings) = (program.to_string_lossy(), runc.clone());
    match path.rsplit_once("/containerd-shim-").and_then(|(_, rest)| rest.rsplit_once('-')) {
        Some((_, version)) => {
            settings = json!({ "runtime_type": format!("io.containerd.{name}.{version}"), "runtime_path": path })
        }
        None => settings["options"]["BinaryName"] = path.into(),
    }
    settings
}
