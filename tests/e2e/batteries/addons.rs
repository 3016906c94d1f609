//! Files in `server/manifests`, and the switches that turn parts off.

use coracle_tests::workload::{apply, field};
use coracle_tests::{Machine, Server, wait_until_true};
use serde_json::json;

use super::{MANIFESTS, ingress, object, wait_for_event, wait_for_field, wait_until_gone};

const WIDGETS: &str = "
{apiVersion: example.test/v1, kind: Widget, metadata: {name: one, namespace: shop}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.test}
spec:
  group: example.test
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
";

pub fn config_map(name: &str, value: &str) -> String {
    format!("---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata: {{value: '{value}'}}\n")
}

fn put(host: &dyn Machine, file: &str, text: &str) {
    host.write(&format!("{MANIFESTS}/{file}"), text);
}

fn wait_for_condition(host: &dyn Machine, addon: &str, wanted: &str) {
    wait_for_field(
        host,
        &format!("-n kube-system addon {addon}"),
        ".status.conditions[0].status} {.status.conditions[0].message",
        wanted,
    );
}

pub fn a_file_is_applied_in_order_and_pruned(host: &dyn Machine) {
    put(host, "deep/widgets.yaml", &[WIDGETS, &config_map("leaving", "1"), &config_map("moving", "1")].concat());
    wait_for_condition(host, "widgets", "True applied 5");
    wait_for_event(host, "widgets", "applied 5");
    let uid = field(host, "configmap moving", ".metadata.uid");

    put(host, "other.yml", &config_map("moving", "2"));
    put(host, "deep/widgets.yaml", WIDGETS);
    wait_for_condition(host, "widgets", "True applied 3");
    wait_until_gone(host, "configmap leaving");
    assert_eq!(field(host, "configmap moving", ".metadata.uid} {.data.value"), format!("{uid} 2"));
    host.kubectl("get -n shop widget one").run();
}

pub fn a_broken_file_prunes_nothing_and_holds_up_no_other(host: &dyn Machine) {
    put(host, "pair.yaml", &(config_map("left", "1") + &config_map("right", "1")));
    wait_for_condition(host, "pair", "True applied 2");
    put(host, "pair.yaml", &(config_map("left", "2") + "---\napiVersion: v1\nkind: Conf"));
    put(host, "late.yaml", &config_map("late", "1").replace("name: late", "name: late, namespace: later"));
    put(host, "zebra.yaml", &config_map("zebra", "1"));
    wait_for_event(host, "pair", "pair.yaml: line 7");
    wait_for_condition(host, "pair", "False");
    wait_for_condition(host, "late", "not found");
    wait_for_condition(host, "zebra", "True");
    assert_eq!(field(host, "configmap left right", "..data.value"), "1 1");

    host.kubectl("create namespace later").run();
    wait_for_condition(host, "late", "True");
}

pub fn a_restart_respects_once_skip_and_disable(server: &mut Server) {
    let host = server.machine;
    put(
        host,
        "seed.yaml",
        &config_map("seed", "1").replace("name: seed", "name: seed, annotations: {coracle.io/deploy: once}"),
    );
    put(host, "kept.yaml", &config_map("kept", "1"));
    let balancer = object("v1", "Service", "open", json!({"type": "LoadBalancer", "ports": [{"port": 7000}]}));
    apply(host, &[balancer, ingress::ingress("open", "a.test", "/", "open", json!({}))]);
    for object in ["service open", "ingress open"] {
        wait_for_field(host, object, ".status.loadBalancer", "198.51.100.2");
    }
    wait_for_condition(host, "seed", "True");
    wait_for_condition(host, "kept", "True");
    host.kubectl("delete configmap seed zebra").run();

    server.stop();
    put(host, "kept.yaml.skip", "");
    put(host, "kept.yaml", &config_map("replaced", "1"));
    let flags = "--disable other,coredns,traefik,servicelb,local-storage,metrics-server --disable-network-policy \
                 --disable-helm-controller --disable-kube-proxy";
    *server = Server::start(host, flags);
    wait_for_field(host, "configmap zebra", ".data.value", "1");
    wait_for_condition(host, "seed", "deployed once");
    wait_until_gone(host, "configmap/moving configmap/seed configmap/replaced");
    host.kubectl("get configmap kept").run();

    wait_until_gone(
        host,
        "-n kube-system addon/other service/kube-dns service/coracle-metrics storageclass/local-path",
    );
    wait_until_gone(host, "ingressclass/coracle apiservice/v1beta1.metrics.k8s.io apiservice/v1.metrics.k8s.io");
    for object in ["service open", "ingress open"] {
        wait_for_field(host, object, ".status.loadBalancer.ingress", "<>");
    }
    host.run("! nft list tables | grep kube-proxy");
    for program in ["coracle serve-ingress", "coracle serve-dns", "kube-proxy"] {
        wait_until_true(&format!("{program} to end"), || host.find(program).is_empty());
    }
}
