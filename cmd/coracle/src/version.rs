//! The versions of Coracle and of what it bundles, read from the same pins that the bundle is built from.

const PINS: [&str; 2] = [include_str!("../../kube/go.mod"), include_str!("../../kube/runc/go.mod")];

const COMPONENTS: [(&str, &str); 5] = [
    ("containerd", "github.com/containerd/containerd/v2"),
    ("runc", "github.com/opencontainers/runc"),
    ("CNI plugins", "github.com/containernetworking/plugins"),
    ("crictl", "sigs.k8s.io/cri-tools"),
    ("etcd", "go.etcd.io/etcd/server/v3"),
];

fn pin(module: &str) -> &'static str {
    let words: Vec<&str> = PINS.iter().flat_map(|file| file.split_whitespace()).collect();
    words.windows(2).find(|pair| pair[0] == module && pair[1].starts_with('v')).map_or("unknown", |pair| pair[1])
}

pub fn summary() -> String {
    format!("v{} (Kubernetes {})", env!("CARGO_PKG_VERSION"), pin("k8s.io/kubernetes"))
}

/// What follows the program's name. As with k3s, the version is the third word of the first line.
pub fn render() -> String {
    format!("version {}\n{}", summary(), COMPONENTS.map(|(name, module)| format!("{name} {}", pin(module))).join(", "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_component_has_a_pin() {
        assert!(!super::render().contains("unknown"), "{}", super::render());
    }
}
