//! RKE's keys for the cluster's components, as Coracle's settings.

use serde_json::{Map, json};

use super::Settings;
use super::reader::Section;

const NO_CONTAINER: &str = "the components run in no container";
const BY_FLAG: &str = "put its file on the servers, and name that in `extra_args`";

pub fn read(top: &mut Section<'_>, settings: &mut Settings) {
    let mut services = top.section("services");
    let mut service = |key, setting, settings: &mut Settings| {
        let mut section = services.section(key);
        read_arguments(&mut section, setting, settings);
        section
    };
    read_etcd(service("etcd", "etcd-arg", settings), settings);
    read_api_server(service("kube-api", "kube-apiserver-arg", settings), settings);
    read_controllers(service("kube-controller", "kube-controller-manager-arg", settings), settings);
    read_kubelet(service("kubelet", "kubelet-arg", settings), settings);
    service("scheduler", "kube-scheduler-arg", settings);
    service("kubeproxy", "kube-proxy-arg", settings);
    read_access(top, settings);
    read_network(top.section("network"), settings);
    read_providers(top, settings);
    read_registries(top, settings);
}

fn read_arguments(section: &mut Section<'_>, setting: &'static str, settings: &mut Settings) {
    for flag in [section.entries("extra_args"), section.entries("extra_args_array")].concat() {
        for item in flag.items() {
            item.text()
                .into_iter()
                .for_each(|value| settings.add(setting, format!("{}={value}", flag.key), item.line()));
        }
    }
    section.ignore(&["image", "extra_binds", "extra_env"], NO_CONTAINER);
    section.ignore(
        &["win_extra_args", "win_extra_args_array", "win_extra_binds", "win_extra_env"],
        "Coracle runs on Linux",
    );
}

fn read_etcd(mut etcd: Section<'_>, settings: &mut Settings) {
    let urls = etcd.items("external_urls");
    let texts = Vec::from_iter(urls.iter().filter_map(|url| url.text()));
    urls.first().into_iter().for_each(|first| settings.add("datastore-endpoint", texts.join(","), first.line()));
    for (key, setting) in
        [("ca_cert", "datastore-cafile"), ("cert", "datastore-certfile"), ("key", "datastore-keyfile")]
    {
        let Some(item) = etcd.take(key) else { continue };
        let pem = |text: &str| match (urls.is_empty(), text.contains("-----BEGIN ")) {
            (true, _) => Err("this is for an external etcd; add `external_urls`, or remove it"),
            (_, false) => Err("this takes the PEM text itself; paste it in, after a `|`"),
            _ => Ok(text.to_owned()),
        };
        item.parse(pem).into_iter().for_each(|text| settings.add_file(setting, text, item.line()));
    }
    if let Some(path) = etcd.take("path") {
        path.text()
            .into_iter()
            .for_each(|text| settings.add("kube-apiserver-arg", format!("etcd-prefix={text}"), path.line()));
    }
    etcd.ignore(&["uid", "gid"], NO_CONTAINER);
    read_snapshots(etcd, settings);
}

/// `backup_config` takes precedence over the three older keys.
fn read_snapshots(mut etcd: Section<'_>, settings: &mut Settings) {
    let span = |text: &str| coracle_config::duration(text).map(|span| span.as_secs());
    let number = |text: &str| text.parse::<u32>().map(u64::from).map_err(|_| "write a whole number");
    let (was_on, every, kept_for) =
        (etcd.switch("snapshot"), etcd.parse("creation", span), etcd.parse("retention", span));
    let mut backup = etcd.section("backup_config");
    let hours = backup.parse("interval_hours", number).filter(|&hours| hours > 0);
    let every = hours.map(|hours| hours * 3600).or(every).filter(|&seconds| seconds > 0);
    let count = backup.parse("retention", number).filter(|&count| count > 0);
    let count = count.or(kept_for.map(|seconds| (seconds / every.unwrap_or(12 * 3600)).max(1)));
    if backup.switch("enabled").or(was_on) == Some(false) {
        settings.add("etcd-disable-snapshots", true, backup.line);
    }
    every
        .into_iter()
        .for_each(|seconds| settings.add("etcd-snapshot-schedule-cron", format!("@every {seconds}s"), backup.line));
    count.into_iter().for_each(|count| settings.add("etcd-snapshot-retention", count, backup.line));
    backup.ignore(&["safe_timestamp", "timeout"], "snapshots have plain names, and no time limit");
    let Some(mut s3) = backup.take("s3backupconfig").filter(|item| !item.is_blank()).map(|item| item.section()) else {
        return;
    };
    settings.add("etcd-s3", true, s3.line);
    for (key, setting) in [
        ("access_key", "etcd-s3-access-key"),
        ("secret_key", "etcd-s3-secret-key"),
        ("bucket_name", "etcd-s3-bucket"),
        ("region", "etcd-s3-region"),
        ("endpoint", "etcd-s3-endpoint"),
        ("folder", "etcd-s3-folder"),
    ] {
        settings.copy(&mut s3, key, setting);
    }
    s3.text("custom_ca").into_iter().for_each(|pem| settings.add_file("etcd-s3-endpoint-ca", pem, s3.line));
}

fn read_api_server(mut api: Section<'_>, settings: &mut Settings) {
    settings.copy(&mut api, "service_cluster_ip_range", "service-cidr");
    settings.copy(&mut api, "service_node_port_range", "service-node-port-range");
    if api.switch("always_pull_images") == Some(true) {
        settings.add("kube-apiserver-arg", "enable-admission-plugins+=AlwaysPullImages", api.line);
    }
    let mut encryption = api.section("secrets_encryption_config");
    encryption.refuse("custom_config", BY_FLAG);
    if encryption.switch("enabled") == Some(true) {
        settings.add("secrets-encryption", true, encryption.line);
    }
    let policy =
        |text: &str| (text == "privileged").then_some(()).ok_or(format!("only `privileged` is supported; {BY_FLAG}"));
    api.parse("pod_security_configuration", policy);
    api.refuse("pod_security_policy", "Kubernetes no longer has it, so remove it");
    ["audit_log", "admission_configuration", "event_rate_limit"].into_iter().for_each(|key| api.refuse(key, BY_FLAG));
}

fn read_controllers(mut controllers: Section<'_>, settings: &mut Settings) {
    settings.copy(&mut controllers, "cluster_cidr", "cluster-cidr");
    let Some((item, range)) =
        controllers.take("service_cluster_ip_range").and_then(|item| Some((item.clone(), item.text()?)))
    else {
        return;
    };
    match settings.last("service-cidr") {
        None => settings.add("service-cidr", range, item.line()),
        Some(other) if other != range => item.fault("this differs from that of `kube-api`; make them the same"),
        Some(_) => {}
    }
}

fn read_kubelet(mut kubelet: Section<'_>, settings: &mut Settings) {
    settings.copy(&mut kubelet, "cluster_domain", "cluster-domain");
    settings.copy(&mut kubelet, "cluster_dns_server", "cluster-dns");
    if kubelet.switch("fail_swap_on") == Some(true) {
        settings.add("kubelet-arg", "fail-swap-on=true", kubelet.line);
    }
    kubelet.ignore(&["infra_container_image"], "the pause image is bundled");
    kubelet.ignore(&["generate_serving_certificate"], "every kubelet has one");
}

fn read_access(top: &mut Section<'_>, settings: &mut Settings) {
    let only = |word: &'static str| {
        move |text: &str| (text == word).then_some(()).ok_or(format!("only {word} is supported; write that"))
    };
    let mut authentication = top.section("authentication");
    authentication.parse("strategy", only("x509"));
    authentication.refuse("webhook", BY_FLAG);
    for item in authentication.items("sans") {
        item.text().into_iter().for_each(|name| settings.add("tls-san", name, item.line()));
    }
    let mut authorization = top.section("authorization");
    authorization.parse("mode", only("rbac"));
    authorization.ignore(&["options"], "RBAC has none");
}

fn read_network(mut network: Section<'_>, settings: &mut Settings) {
    let plugin = |text: &str| {
        let is_known = ["canal", "flannel", "calico", "weave", "aci", "none"].contains(&text);
        is_known.then(|| text.to_owned()).ok_or("choose canal, flannel, calico, weave, or none for a plugin of yours")
    };
    let (log, line) = (network.log, network.line);
    let plugin = network.parse("plugin", plugin);
    for option in network.entries("options") {
        match (option.key, option.text()) {
            ("flannel_iface" | "canal_iface", Some(link)) => settings.add("flannel-iface", link, option.line()),
            ("flannel_backend_type" | "canal_flannel_backend_type", Some(kind)) => {
                settings.add(
                    "flannel-backend",
                    if kind == "wireguard" { "wireguard-native" } else { kind },
                    option.line(),
                );
            }
            _ => option.ignore("Coracle's pod network has no such option"),
        }
    }
    match plugin.as_deref() {
        Some("none") => settings.add("flannel-backend", "none", line),
        Some(plugin) => {
            log.notice(line, format!("Coracle's own pod network, which enforces NetworkPolicy, stands in for {plugin}"))
        }
        None => {}
    }
    network.ignore(&["mtu"], "it follows that of the node's link");
    let providers = [
        "calico_network_provider",
        "canal_network_provider",
        "flannel_network_provider",
        "weave_network_provider",
        "aci_network_provider",
    ];
    network.ignore(
        &[&providers[..], &["node_selector", "update_strategy", "tolerations"]].concat(),
        "the pod network runs in no pod",
    );
}

fn read_providers(top: &mut Section<'_>, settings: &mut Settings) {
    for (key, part) in [("dns", "dns"), ("ingress", "ingress"), ("monitoring", "metrics")] {
        for entry in top.entries(key) {
            match (entry.key == "provider").then(|| entry.text()).flatten() {
                Some("none") => settings.add("disable", part, entry.line()),
                Some(other) if !other.is_empty() => {
                    entry
                        .log
                        .notice(entry.line(), format!("Coracle's own {part} stands in for {}", other.escape_debug()));
                }
                _ => entry.ignore(&format!("Coracle's own {part} is set up in the cluster")),
            }
        }
    }
}

fn read_registries(top: &mut Section<'_>, settings: &mut Settings) {
    let mut configs = Map::new();
    for item in top.items("private_registries") {
        let mut registry = item.section();
        // RKE's may have a path, which was for the system's images.
        let host = |text: &str| {
            let host = text.split_once("://").map_or(text, |(_, rest)| rest).split('/').next().unwrap_or_default();
            let is_plain = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c));
            is_plain.then(|| host.to_owned()).ok_or("write HOST or HOST:PORT")
        };
        let host = registry.parse("url", host).unwrap_or("docker.io".into());
        match (registry.text("user"), registry.text("password")) {
            (Some(user), Some(password)) => {
                _ = configs.insert(host, json!({ "auth": { "username": user, "password": password } }))
            }
            (None, None) => {}
            _ => item.fault("`user` and `password` go together; give both"),
        }
        registry.ignore(&["is_default"], "Coracle pulls no system images");
        registry.refuse("ecr_credential_plugin", "give the kubelet a credential provider in its `extra_args`");
    }
    if !configs.is_empty() {
        settings.add_file("private-registry", json!({ "configs": configs }).to_string(), top.line);
    }
}
