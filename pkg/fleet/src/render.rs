//! The files that a host is to have.

use std::collections::BTreeMap;

use coracle_config::certificate_name;
use coracle_pki::sha256_hex;

use crate::file::{ClusterFile, Node};
use crate::model::Stack;
use crate::protocol::{ADDONS, CONFIG, Changes, JOINING, STEADY};

/// An agent takes these from the servers, and only when it starts.
#[rustfmt::skip]
const SHARED: [&str; 10] = [
    "cluster-cidr", "service-cidr", "cluster-dns", "cluster-domain", "flannel-backend", "disable", "disable-network-policy",
    "https-listen-port", "advertise-port", "certificate-lifetime",
];

/// Text by name.
pub type Files = BTreeMap<String, String>;
type Values = BTreeMap<&'static str, Vec<String>>;

/// JSON's strings are YAML's too, so no value can become a key.
fn render_values(values: &Values) -> String {
    let lines = values.iter().map(|(name, values)| format!("{name}: {}\n", serde_json::json!(values)));
    format!("# `coracle up` wrote this, and will undo any change.\n{}", String::from_iter(lines))
}

fn values(file: &ClusterFile, node: &Node, stack: Stack) -> Values {
    let is_external = file.settings.has_external_datastore();
    let takes_snapshots = stack.etcd || is_external;
    let mut all = Values::new();
    for passed in file.settings.passed.iter().chain(&node.settings.passed) {
        if stack.takes(passed) && (takes_snapshots || !passed.is_for_snapshots()) {
            let held = all.entry(passed.name()).or_default();
            held.retain(|_| passed.is_list());
            held.extend(passed.values.iter().cloned());
        }
    }
    all.insert("node-name", vec![node.name.clone()]);
    if let Some(ip) = node.ip() {
        all.entry("node-ip").or_insert(vec![ip.to_string()]);
    }
    if stack.is_server() {
        let names =
            [&node.contact.address, node.cluster_address()].into_iter().filter_map(|name| certificate_name(name).ok());
        all.entry("tls-san").or_default().extend(std::collections::BTreeSet::from_iter(names));
        let without_etcd = ["disable-etcd", "etcd-disable-snapshots"].into_iter().filter(|_| !takes_snapshots);
        let without_api = ["disable-apiserver", "disable-controller-manager", "disable-scheduler"]
            .into_iter()
            .filter(|_| !stack.control_plane);
        all.extend(without_etcd.chain(without_api).map(|name| (name, vec!["true".into()])));
    }
    all
}

/// Those whose change takes a restart.
pub fn lasting(file: &ClusterFile, node: &Node, stack: Stack) -> Files {
    let values = values(file, node, stack);
    let named = file.settings.files.iter().filter(|(setting, _)| values.contains_key(*setting));
    let shared = file.settings.passed.iter().filter(|passed| SHARED.contains(&passed.name()));
    let shared = serde_json::json!(Vec::from_iter(shared.map(|passed| (passed.name(), &passed.values))));
    let config = format!(
        "{}# The servers' settings: {:.16}\n",
        render_values(&values),
        sha256_hex(shared.to_string().as_bytes())
    );
    named.map(|(name, text)| (name.to_string(), text.clone())).chain([(CONFIG.into(), config)]).collect()
}

/// What the preflight checks need. It names no file, and no secret.
pub fn for_preflight(file: &ClusterFile, node: &Node) -> String {
    let needed = [
        "data-dir",
        "https-listen-port",
        "apiserver-port",
        "lb-server-port",
        "cluster-cidr",
        "service-cidr",
        "node-name",
    ];
    let mut values = values(file, node, node.stack);
    values.retain(|name, _| needed.contains(name));
    match node.stack.is_server() {
        true => values.insert("cluster-init", vec![(!file.settings.has_external_datastore()).to_string()]),
        false => values.insert("server", vec![url(file, node, node.cluster_address())]),
    };
    render_values(&values)
}

pub fn port(file: &ClusterFile, node: &Node) -> u16 {
    let given = [&node.settings, &file.settings].into_iter().find_map(|settings| settings.last("https-listen-port"));
    given.and_then(|port| port.parse().ok()).unwrap_or(6443)
}

pub fn url(file: &ClusterFile, node: &Node, address: &str) -> String {
    let host = if address.contains(':') { format!("[{address}]") } else { address.to_owned() };
    format!("https://{host}:{}", port(file, node))
}

pub fn steady(file: &ClusterFile, node: &Node, stack: Stack) -> String {
    let taints = node.marks.taints.iter().map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect));
    let mut values = Values::from([("node-taint", taints.collect())]);
    let servers = file.nodes.iter().filter(|other| other.stack.is_server() && other.name != node.name);
    match servers.min_by_key(|other| !other.stack.control_plane) {
        _ if stack.is_server() && file.settings.has_external_datastore() => None,
        Some(server) => values.insert("server", vec![url(file, server, server.cluster_address())]),
        None => values.insert("cluster-init", vec!["true".into()]),
    };
    render_values(&values)
}

pub fn founding(file: &ClusterFile) -> String {
    let starts_etcd = !file.settings.has_external_datastore();
    render_values(&Values::from([("server", Vec::new()), ("cluster-init", vec![starts_etcd.to_string()])]))
}

pub fn joining(file: &ClusterFile, stack: Stack, sponsor: &Node, token: String) -> String {
    let meets_in_datastore = stack.is_server() && file.settings.has_external_datastore();
    let server = Vec::from_iter((!meets_in_datastore).then(|| url(file, sponsor, sponsor.cluster_address())));
    render_values(&Values::from([("server", server), ("token", vec![token])]))
}

/// Those that take no restart, as they are once the host has joined. `addons` are by their names.
pub fn at_rest(file: &ClusterFile, node: &Node, stack: Stack, addons: &Files) -> Files {
    let addons = addons
        .iter()
        .filter(|_| stack.control_plane)
        .map(|(name, text)| (format!("{ADDONS}{name}.yaml"), text.clone()));
    addons.chain([(STEADY.into(), steady(file, node, stack))]).collect()
}

pub fn is_lasting(name: &str) -> bool {
    name != STEADY && name != JOINING && !name.starts_with(ADDONS)
}

pub fn digest(files: &Files) -> String {
    sha256_hex(serde_json::json!(files).to_string().as_bytes())
}

/// `found` are digests. Of those, only the ones in `scope` may be removed.
pub fn plan_changes(found: &Files, wanted: Files, scope: impl Fn(&str) -> bool) -> Changes {
    let stale = Vec::from_iter(
        found.keys().filter(|name| scope(name) && !wanted.contains_key(*name)).map(|name| (name.clone(), None)),
    );
    let changed = wanted.into_iter().filter(|(name, text)| found.get(name) != Some(&sha256_hex(text.as_bytes())));
    changed.map(|(name, text)| (name, Some(text))).chain(stale).collect()
}

#[cfg(test)]
mod tests {
    use coracle_config::{AgentSettings, Environment, Given, ServerSettings};

    use super::*;

    const NODES: &str = "nodes:\n- {address: 192.0.2.1, role: [etcd]}\n- {address: b, role: [controlplane]}\n- {address: c, role: [worker]}\n";

    #[test]
    fn each_host_gets_only_the_credentials_of_its_roles() {
        let file = ClusterFile::of(&format!(
            "{NODES}services: {{etcd: {{backup_config: {{s3backupconfig: {{bucket_name: b, access_key: k, secret_key: FOR-S3}}}}}}}}\n\
             coracle: {{token: FOR-SERVERS}}\nprivate_registries: [{{url: r, user: u, password: FOR-PULLS}}]"
        ));
        let secrets = |node: &Node| {
            let text = String::from_iter(lasting(&file, node, node.stack).into_values());
            ["FOR-S3", "FOR-SERVERS", "FOR-PULLS"].map(|secret| text.contains(secret))
        };
        assert_eq!(
            Vec::from_iter(file.nodes.iter().map(secrets)),
            [[true, true, true], [false, true, true], [false, false, true]]
        );
    }

    #[test]
    fn a_worker_restarts_for_the_settings_that_it_takes_from_the_servers() {
        let of = |rest: &str| {
            let file = ClusterFile::of(&format!("{NODES}coracle: {{{rest}}}"));
            lasting(&file, &file.nodes[2], Stack::default())
        };
        assert!(of("") == of("tls-san: a") && of("") != of("flannel-backend: host-gw"));
    }

    #[test]
    fn each_role_can_load_what_it_is_given_and_text_stays_text() {
        let awkward = "a: 'b' \"c\" #d\ntoken: $e";
        let args = format!("{{extra_args: {{x: {}}}}}", serde_json::json!(awkward));
        let file = ClusterFile::of(&format!("{NODES}services: {{etcd: {args}, scheduler: {args}, kubelet: {args}}}"));
        for node in &file.nodes {
            let folder = tempfile::tempdir().unwrap();
            for (name, text) in
                lasting(&file, node, node.stack).into_iter().chain(at_rest(&file, node, node.stack, &Files::new()))
            {
                coracle_host::files::ensure_file(
                    &folder.path().join(name),
                    text.as_bytes(),
                    coracle_host::files::Access::PRIVATE,
                )
                .unwrap();
            }
            let (given, environment) =
                (Given::of_file(&folder.path().join(CONFIG)), Environment::load().without_variables());
            let loaded = match node.stack.is_server() {
                true => ServerSettings::load(&given, &environment).unwrap().node.unwrap(),
                false => AgentSettings::load(&given, &environment).unwrap().node,
            };
            assert_eq!(loaded.kubelet.get("x"), Some(awkward));
        }
    }
}
