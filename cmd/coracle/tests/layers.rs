//! Dependencies point down the layers of docs/architecture.md.

use std::fs;
use std::path::Path;

const LAYERS: [&[&str]; 7] = [
    &["host", "config", "workflow"],
    &["api", "bundle", "pki", "store", "endpoint", "etcd", "backup", "supervisor", "tunnel", "join", "feed"],
    &["dns", "network", "service", "addons", "ingress", "metrics", "policy", "servicelb", "volumes"],
    &["agent", "server"],
    &["cluster"],
    &["admin"],
    &["fleet"],
];

#[test]
fn no_crate_depends_on_a_higher_layer() {
    let layer = |name: &str| {
        LAYERS.iter().position(|layer| layer.contains(&name)).unwrap_or_else(|| panic!("{name} has no layer"))
    };
    let mut edges = 0;
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../pkg")).unwrap() {
        let entry = entry.unwrap();
        let (name, manifest) =
            (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path().join("Cargo.toml")).unwrap());
        for used in manifest.lines().filter_map(|line| line.strip_prefix("coracle-")?.split(['.', ' ']).next()) {
            assert!(layer(used) <= layer(&name), "{name} must not depend on {used}");
            edges += 1;
        }
    }
    assert!(edges > 0, "no dependency was recognised");
}
