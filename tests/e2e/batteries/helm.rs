//! HelmCharts.

use coracle_tests::workload::apply;
use coracle_tests::{Host, Machine, wait_until};
use serde_json::{Value, json};

use super::{object, wait_for_event, wait_for_field, wait_until_gone};

const TEMPLATE: &str = "
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name }}}
data: {value: {{ printf \"%v %v\" .Chart.Version .Values.word | quote }}}
---
{{ .Values.more }}
";

/// Leaves `NAME-VERSION.tgz`, and gives it in base64.
pub fn package(host: &Host, name: &str, version: &str, template: &str) -> String {
    host.write(&format!("{name}/Chart.yaml"), &format!("apiVersion: v2\nname: {name}\nversion: {version}\n"));
    host.write(&format!("{name}/templates/all.yaml"), template);
    host.run(&format!("coracle helm package {name} >&2; base64 {name}-{version}.tgz"))
}

fn declare(host: &Host, kind: &str, (namespace, name): (&str, &str), spec: Value) {
    let mut chart = object("helm.cattle.io/v1", kind, name, spec);
    chart["metadata"]["namespace"] = json!(namespace);
    apply(host, &[chart]);
}

pub fn a_failed_upgrade_leaves_the_release(host: &Host) {
    let (content, key) = (package(host, "note", "1.0.0", TEMPLATE), ("kube-system", "inline"));
    let spec = |more: &str| json!({"chartContent": content, "targetNamespace": "made", "createNamespace": true, "values": {"word": "chart", "more": more}});
    declare(host, "HelmChart", key, spec(""));
    wait_for_field(host, "-n made configmap inline", ".data.value", "1.0.0 chart");
    declare(host, "HelmChartConfig", key, json!({"valuesContent": "word: config"}));
    wait_for_field(host, "-n made configmap inline", ".data.value", "1.0.0 config");

    declare(host, "HelmChart", key, spec("{apiVersion: v1, kind: Service, metadata: {name: portless}, spec: {}}"));
    wait_for_event(host, "inline", "portless");
    wait_for_field(host, "-n made configmap inline", ".data.value", "1.0.0 config");
    assert!(host.run("coracle helm history -n made inline").contains("deployed"));
    host.kubectl("get -n made secret sh.helm.release.v1.inline.v1").run();

    host.kubectl("delete -n kube-system helmchart inline").run();
    wait_until_gone(
        host,
        "-n made configmap/inline secret/sh.helm.release.v1.inline.v1 clusterrolebinding/coracle:helm-inline",
    );
}

pub fn a_chart_comes_from_a_repository_with_a_password(host: &Host) {
    package(host, "note", "2.0.0", TEMPLATE);
    host.run("mkdir repo; cp note-*.tgz repo; coracle helm repo index repo; echo /:reader:hunter2 >httpd.conf");
    let _repository = host.start("repository", "busybox httpd -f -p 127.0.0.1:8879 -h repo -c /root/httpd.conf");
    let mut spec = json!({"repo": "http://127.0.0.1:8879", "chart": "note", "version": "1.x", "set": {"word": "a,b"}});
    declare(host, "HelmChart", ("default", "fetched"), spec.clone());
    wait_for_event(host, "fetched", "failed to update");

    host.kubectl("create secret generic login --from-literal username=reader --from-literal password=hunter2").run();
    spec["authSecret"] = json!({"name": "login"});
    declare(host, "HelmChart", ("default", "fetched"), spec);
    wait_for_field(host, "configmap fetched", ".data.value", "1.0.0 a,b");
}

pub fn a_tenants_chart_stays_in_its_namespace(host: &Host) {
    let content = host.run("base64 note-1.0.0.tgz");
    let role = "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: grabbed}}";
    host.write("/etc/schema.json", "{}");
    host.write("nosy/values.schema.json", r#"{"$ref": "file:///etc/schema.json"}"#);
    let hook = "{apiVersion: batch/v1, kind: Job, metadata: {name: hook, annotations: {helm.sh/hook: pre-install}}, \
                spec: {suspend: true, template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}}}";
    for (name, spec, refusal) in [
        ("wide", json!({"chartContent": content, "values": {"more": role}}), "system:serviceaccount:default:helm-wide"),
        ("abroad", json!({"chartContent": content, "targetNamespace": "kube-system"}), "has no rights in kube-system"),
        ("local", json!({"chart": "/root/note-1.0.0.tgz"}), "lead to no chart"),
        ("nosy", json!({"chartContent": package(host, "nosy", "1.0.0", "")}), "/etc/schema.json"),
    ] {
        declare(host, "HelmChart", ("default", name), spec);
        wait_for_event(host, name, refusal);
        host.kubectl(&format!("delete helmchart {name}")).run();
    }
    wait_until_gone(host, "-n kube-system clusterrole/grabbed configmap/abroad");

    // The hook keeps Helm running, and its end leaves the release pending.
    declare(host, "HelmChart", ("default", "slow"), json!({"chartContent": content, "values": {"more": hook}}));
    wait_until("pending-install", || host.command("coracle helm status slow").attempt());
    let helm = host.find_one("helm upgrade slow").unwrap();
    assert_ne!(helm.uid, 0);
    declare(host, "HelmChart", ("default", "slow"), json!({"chartContent": content}));
    host.run(&format!("kill -9 {}", helm.pid));
    wait_for_field(host, "configmap slow", ".data.value", "1.0.0");
}
