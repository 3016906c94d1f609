use super::*;

const ONE: &str = "nodes:\n- {address: 192.0.2.1, role: [etcd, controlplane, worker]}\n";

fn faults(text: &str) -> Vec<String> {
    let Faults(all) = ClusterFile::parse(Path::new("f"), text, false).err().expect("the file should be refused");
    all
}

#[track_caller]
fn assert_lines(found: &[String], expected: &[(usize, &str)]) {
    let holds = |(found, (line, words)): (&String, &(usize, &str))| {
        found.contains(&format!(", line {line}: ")) && found.contains(words)
    };
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(holds), "{found:#?}");
}

#[test]
fn every_fault_is_reported_with_its_line() {
    let text = "\
nodes:
  - address: 192.0.2.1
    role: [wroker]
    hostname_overide: a
  - address: 192.0.2.1
    role: [worker]
    port: ssh
    port: 22
services:
  kube-controller:
    cluster_cidr: 10.42.0.0/99
  kube-api:
    extra_args: {secure-port: 1}
    audit_log: {enabled: true}
coracle:
  tls-sans: a
  server: https://a
authentication: {strategy: webhook}
addons: |
  a: b
  c: [
addons_include: [nowhere.yaml]
";
    let mut found = faults(text);
    let addon = found.iter().position(|fault| fault.contains("`addons`")).expect("the add-on is broken");
    found.remove(addon);
    assert_lines(
        &found,
        &[
            (1, "no node has the role controlplane"),
            (1, "no node has the role etcd"),
            (3, "did you mean `worker`"),
            (4, "did you mean `hostname_override`"),
            (5, "same address as the one at line 2"),
            (8, "already set at line 7"),
            (11, "cluster-cidr"),
            (13, "Coracle must set this flag itself"),
            (14, "not supported"),
            (16, "did you mean `tls-san`"),
            (17, "sets this from `nodes`"),
            (18, "only x509"),
            (22, "nowhere.yaml"),
        ],
    );
}

#[test]
fn nothing_that_ssh_or_a_shell_would_act_on_is_taken() {
    for key in ["address", "user", "port", "hostname_override", "internal_address", "ssh_key_path", "ssh_cert_path"] {
        for text in ["-oProxyCommand=x", "a b", "a;b", "$(a)", "`a`", "a\\nb", "%h", "a'b"] {
            let address = if key == "address" { "" } else { "address: a, " };
            let file = format!("nodes:\n- {{{address}{key}: \"{text}\", role: [etcd, controlplane]}}");
            assert_lines(&faults(&file), &[(2, key)]);
        }
    }
}

#[test]
fn a_fault_quotes_no_secret() {
    for rest in [
        "private_registries:\n- password:hunter2",
        "private_registries:\n- {password hunter2}",
        "ssh_key: [hunter2]",
        "coracle: {token=hunter2: }",
    ] {
        let found = faults(&format!("{ONE}{rest}"));
        assert!(!found.concat().contains("hunter2"), "{found:?}");
    }
}

#[test]
fn what_rke_config_writes_is_read_and_each_ignored_key_is_named_once() {
    let node = |n| {
        format!(
            "- address: 192.0.2.{n}\n  port: \"22\"\n  internal_address: \"\"\n  role:\n  - controlplane\n  - etcd\n  user: u\n  \
             docker_socket: /var/run/docker.sock\n  ssh_key: \"\"\n  ssh_key_path: ~/.ssh/id_rsa\n  labels: {{}}\n  taints: []\n"
        )
    };
    let rest = "\
system_images: {etcd: a, alpine: b}
network: {plugin: canal, options: {}, node_selector: {}}
services:
  etcd: {image: \"\", snapshot: null, backup_config: null, external_urls: []}
  kube-api: {service_cluster_ip_range: 10.43.0.0/16, pod_security_policy: false, audit_log: null}
  kube-controller: {service_cluster_ip_range: 10.43.0.0/16}
bastion_host: {address: \"\", port: \"\", user: \"\"}
cloud_provider: {name: \"\"}
dns: null
";
    let file = ClusterFile::of(&format!("nodes:\n{}{rest}", String::from_iter((1..4).map(node))));
    assert_lines(
        &file.notices,
        &[(9, "`nodes.docker_socket` is ignored"), (38, "`system_images`"), (39, "stands in for canal")],
    );
    assert!(file.bastion.is_none() && file.nodes[2].name == "192.0.2.3" && file.nodes[0].contact.key.is_none());
}

#[test]
fn the_snapshot_schedule_is_read_in_both_forms() {
    let check = |etcd: &str| {
        let file = ClusterFile::of(&format!("{ONE}services: {{etcd: {etcd}}}"));
        ["etcd-snapshot-schedule-cron", "etcd-snapshot-retention", "etcd-disable-snapshots"]
            .map(|name| file.settings.last(name).unwrap_or("-").to_owned())
    };
    assert_eq!(check("{snapshot: true, creation: 6h, retention: 24h}"), ["@every 21600s", "4", "-"]);
    assert_eq!(check("{creation: 6h, backup_config: {interval_hours: 1, retention: 9}}"), ["@every 3600s", "9", "-"]);
    assert_eq!(check("{backup_config: {enabled: false}}"), ["-", "-", "true"]);
}

#[test]
fn an_external_etcd_needs_no_etcd_host_and_allows_none() {
    let external = "services: {etcd: {external_urls: ['https://a:2379', 'https://b:2379']}}";
    let file = ClusterFile::of(&format!("nodes: [{{address: a, role: [controlplane]}}]\n{external}"));
    assert_eq!(file.settings.last("datastore-endpoint"), Some("https://a:2379,https://b:2379"));
    assert_lines(&faults(&format!("{ONE}{external}")), &[(2, "the datastore is external")]);
}
