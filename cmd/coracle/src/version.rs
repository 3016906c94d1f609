//! `coracle --version`

use coracle_bundle::{Release, pin};

const COMPONENTS: [(&str, &str); 6] = [
    ("containerd", "github.com/containerd/containerd/v2"),
    ("runc", "github.com/opencontainers/runc"),
    ("CNI plugins", "github.com/containernetworking/plugins"),
    ("crictl", "sigs.k8s.io/cri-tools"),
    ("etcd", "go.etcd.io/etcd/server/v3"),
    ("Helm", "helm.sh/helm/v4"),
];

/// What follows the program's name. As with k3s, the version is the third word of the first line.
pub fn render() -> String {
    let components = COMPONENTS.map(|(name, module)| format!("{name} {}", pin(module).unwrap_or("unknown")));
    format!("version {}\n{}", Release::own(), components.join(", "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_component_has_a_pin() {
        assert!(!super::render().contains("unknown"), "{}", super::render());
    }
}
