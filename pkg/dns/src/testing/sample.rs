use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use serde_json::{Value, from_value, json};

use crate::zone::{Cluster, Table};

pub fn service(name: &str, spec: Value) -> Service {
    from_value(json!({"metadata": {"namespace": "shop", "name": name, "resourceVersion": "1"}, "spec": spec})).unwrap()
}

/// An endpoint is an address, then any of a hostname and `unready`. The ports are `sql` 5432 and `gossip` 7946/UDP.
pub fn slice(service: &str, name: &str, endpoints: &[&str]) -> EndpointSlice {
    let endpoint = |text: &&str| {
        let words: Vec<_> = text.split(' ').collect();
        let hostname = words.get(1).filter(|word| **word != "unready");
        let ready = words.contains(&"unready").then_some(false);
        json!({"addresses": [words[0]], "hostname": hostname, "conditions": {"ready": ready}})
    };
    from_value(json!({
        "metadata": {
            "namespace": "shop", "name": name, "resourceVersion": "1",
            "labels": {"kubernetes.io/service-name": service},
        },
        "addressType": if endpoints.concat().contains(':') { "IPv6" } else { "IPv4" },
        "endpoints": endpoints.iter().map(endpoint).collect::<Vec<_>>(),
        "ports": [{"name": "sql", "port": 5432}, {"name": "gossip", "port": 7946, "protocol": "UDP"}],
    }))
    .unwrap()
}

pub fn services() -> Vec<Service> {
    let headless = |name| service(name, json!({"clusterIP": "None"}));
    let alias = |name, target| service(name, json!({"type": "ExternalName", "externalName": target}));
    let mut dns = service("kube-dns", json!({"clusterIP": "10.43.0.10"}));
    dns.metadata.namespace = Some("kube-system".into());
    vec![
        service("web", json!({"clusterIPs": ["10.43.0.5", "fd43::5"], "ports": [{"name": "http", "port": 80}]})),
        service("plain", json!({"clusterIP": "10.43.0.6", "ports": [{"port": 81}]})),
        dns,
        headless("db"),
        headless("starting"),
        headless("portless"),
        headless("wide"),
        alias("outside", "example.test"),
        alias("inside", "web.shop.svc.cluster.local."),
        alias("twice", "outside.shop.svc.cluster.local"),
        alias("dangling", "gone.shop.svc.cluster.local"),
        alias("circle", "circle.shop.svc.cluster.local"),
    ]
}

pub fn slices() -> Vec<EndpointSlice> {
    let wide: Vec<_> = (1..=100).map(|host| format!("10.42.9.{host}")).collect();
    let mut dns = slice("kube-dns", "kube-dns-a", &["192.0.2.7"]);
    dns.metadata.namespace = Some("kube-system".into());
    vec![
        slice("web", "web-a", &["10.42.0.1", "10.42.0.8"]),
        slice("db", "db-a", &["10.42.0.1 db-0", "10.42.0.2", "10.42.0.3 db-2 unready"]),
        slice("db", "db-overlap", &["10.42.0.1 db-0"]),
        slice("db", "db-v6", &["fd42::1 db-0", "fd42::"]),
        slice("starting", "starting-a", &["10.42.0.4 unready"]),
        EndpointSlice { ports: None, ..slice("portless", "portless-a", &["10.42.0.5"]) },
        slice("wide", "wide-a", &wide.iter().map(String::as_str).collect::<Vec<_>>()),
        slice("orphan", "orphan-a", &["10.42.0.6"]),
        dns,
    ]
}

pub fn cluster() -> Cluster {
    let (mut by_service, mut by_slice) = (Table::default(), Table::default());
    services().iter().for_each(|service| by_service.insert(service));
    slices().iter().for_each(|slice| by_slice.insert(slice));
    Cluster { services: Some(by_service), slices: Some(by_slice) }
}
