//! NetworkPolicy, between pods on two nodes in two namespaces.

use anyhow::ensure;
use coracle_tests::cluster::service;
use coracle_tests::workload::{apply, field};
use coracle_tests::{Machine, pod, wait_for, wait_until, wait_until_true};
use serde_json::{Value, json};

use super::{Site, ingress, object};

/// Each one's namespace, name and node. Its port `web` is 8080 on `first`, and 8081 on `second`.
const PODS: [(&str, &str, &str); 4] =
    [("x", "a", "first"), ("x", "b", "second"), ("y", "c", "first"), ("y", "d", "second")];

fn within(namespace: &str, mut object: Value) -> Value {
    object["metadata"]["namespace"] = json!(namespace);
    object
}

/// Replaces the only policy in `x`.
fn set_policy(site: &Site, spec: Value) {
    apply(&site.first, &[within("x", object("networking.k8s.io/v1", "NetworkPolicy", "only", spec))]);
}

fn address(site: &Site, (namespace, name, _): (&str, &str, &str), family: usize) -> String {
    field(&site.first, &format!("-n {namespace} pod {name}"), &format!(".status.podIPs[{family}].ip"))
}

/// A row for each caller, and in it for each pod whether ports 8080 and 8081 answer. Both families must agree.
#[track_caller]
fn expect_matrix(site: &Site, wanted: &str) {
    let targets = [0, 1].map(|family| PODS.map(|pod| address(site, pod, family)).join(" ")).join(" ");
    let script = format!(
        "n=10; for ip in {targets}; do for port in 8080 8081; do n=$((n+1))
           (timeout 2 nc $ip $port -e true && printf + || printf -) >/tmp/r$n 2>/dev/null &
         done; done; wait; cat /tmp/r??"
    );
    let rows = wanted.split('|').map(|row| row.replace(' ', "").repeat(2));
    for ((namespace, name, _), row) in PODS.into_iter().zip(rows) {
        wait_for(&format!("the row of {name}"), || {
            let seen = site.first.kubectl(&format!("exec -i -n {namespace} {name} -- sh")).input(&script).attempt()?;
            ensure!(seen == row, "it is {seen}, and not {row}");
            Ok(())
        });
    }
}

pub fn the_matrix_is_as_the_policies_say(site: &Site) {
    site.first.run("coracle kubectl create namespace x; coracle kubectl create namespace y");
    let pods = PODS.map(|(namespace, name, node)| {
        let mut pod = pod(name, "echo open >/tmp/index.html; httpd -p 8080 -h /tmp; exec httpd -f -p 8081 -h /tmp");
        pod["spec"]["nodeName"] = json!(node);
        pod["spec"]["containers"][0]["ports"] =
            json!([{"name": "web", "containerPort": if node == "first" { 8080 } else { 8081 }}]);
        within(namespace, pod)
    });
    apply(&site.first, &pods);
    wait_for("the pods", || site.first.kubectl("wait -A --for condition=Ready pod -l 'app in (a,b,c,d)'").attempt());
    expect_matrix(site, "++ ++ ++ ++|++ ++ ++ ++|++ ++ ++ ++|++ ++ ++ ++");

    let (y, app) =
        (json!({"matchLabels": {"kubernetes.io/metadata.name": "y"}}), |name| json!({"matchLabels": {"app": name}}));
    let named = json!({"from": [{"namespaceSelector": y, "podSelector": app("d")}], "ports": [{"port": "web"}]});
    set_policy(site, json!({"podSelector": {}, "ingress": [named, {"from": [{"podSelector": app("a")}]}]}));
    expect_matrix(site, "++ ++ ++ ++|-- ++ ++ ++|-- -- ++ ++|+- -+ ++ ++");

    let block = |(family, (range, bits))| json!({"ipBlock": {"cidr": range, "except": [format!("{}/{bits}", address(site, PODS[2], family))]}});
    let blocks = Value::from_iter([("10.42.0.0/16", 32), ("fd42::/56", 128)].into_iter().enumerate().map(block));
    let rules = json!([{"to": blocks, "ports": [{"port": 8081, "endPort": 8090}]}, {"to": [{"namespaceSelector": y}], "ports": [{"port": "web"}]}]);
    set_policy(site, json!({"podSelector": app("b"), "policyTypes": ["Egress"], "egress": rules}));
    expect_matrix(site, "++ ++ ++ ++|-+ ++ +- -+|++ ++ ++ ++|++ ++ ++ ++");

    site.second.run("nft delete table inet coracle-policy");
    wait_for("the table to return", || site.second.command("nft list table inet coracle-policy").attempt());
}

pub fn dns_and_the_ingress_count_as_kube_system(site: &Site) {
    apply(
        &site.first,
        &[within("x", service("b", 8080)), within("x", ingress::ingress("b", "x.test", "/", "b", json!({})))],
    );
    let system = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}}});
    let mut dns = system.clone();
    dns["podSelector"] = json!({"matchLabels": {"k8s-app": "kube-dns"}});
    let lookup = || {
        site.first.kubectl("exec -n x b -- timeout 2 nslookup -type=a kubernetes.default.svc.cluster.local").attempt()
    };

    set_policy(site, json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}));
    wait_until_true("DNS to be cut off", || lookup().is_err());
    ingress::expect(site, "http://x.test", "<502");
    let egress = json!([{"to": [dns], "ports": [{"protocol": "UDP", "port": 53}]}]);
    set_policy(site, json!({"podSelector": {}, "ingress": [{"from": [system]}], "egress": egress}));
    wait_until("10.43.0.1", lookup);
    ingress::expect(site, "http://x.test", "open");
    expect_matrix(site, "++ -- -- --|-- ++ -- --|-- -- ++ ++|-- -- ++ ++");
}

/// Each pod's first act is to call out, and its policy is created just before it.
pub fn a_new_pod_is_never_open(site: &Site) {
    let script = format!(
        "exec 2>/dev/null; timeout 2 nc {} 8080 -e true && echo was open || echo was closed",
        address(site, PODS[2], 0)
    );
    for (name, node, is_guarded) in [("p", "first", true), ("q", "second", true), ("r", "second", false)] {
        let spec = json!({"podSelector": {"matchLabels": {"app": if is_guarded { name } else { "nobody" }}}, "policyTypes": ["Egress"]});
        let mut eager = pod(name, &script);
        (eager["spec"]["nodeName"], eager["spec"]["restartPolicy"]) = (json!(node), json!("Never"));
        apply(&site.first, &[object("networking.k8s.io/v1", "NetworkPolicy", name, spec), eager]);
        let said = wait_until("was", || site.first.kubectl(&format!("logs {name}")).attempt());
        assert!(said.ends_with(if is_guarded { "was closed" } else { "was open" }), "{name} {said}");
    }
}
