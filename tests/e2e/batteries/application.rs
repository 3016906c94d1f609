//! A real application's life: its chart and its image come from a private registry.

use coracle_tests::workload::{field, wait_until_ready};
use coracle_tests::{KeyPair, Machine, Server, Service, example_image, program, wait_until, wait_until_true};
use serde_json::json;

use super::{CLIENT, MANIFESTS, NODES, Site, helm, object, wait_for_field};

const PASSWORD: &str = "s3cret \"word\"";

/// Leaves its CA in `ca.crt`, and the image and the chart in it.
fn start_registry(site: &Site) -> Box<dyn Service + '_> {
    let client = &site.client;
    KeyPair::new_authority(client, "ca").issue_server(client, "registry", CLIENT);
    client.upload(&program("CORACLE_TEST_REGISTRY"), "/usr/local/bin/registry");
    client.command("htpasswd -iBc -C 4 users reader").input(PASSWORD).run();
    let settings = json!({
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": "/var/lib/registry"}},
        "http": {"addr": ":5000", "tls": {"certificate": "registry.crt", "key": "registry.key"}},
        "auth": {"htpasswd": {"realm": "test", "path": "users"}},
    });
    client.write("registry.yaml", &settings.to_string());
    let registry = client.start("registry", "registry serve registry.yaml");
    wait_until("UNAUTHORIZED", || site.curl(&format!("--cacert ca.crt https://{CLIENT}:5000/v2/")));

    client.upload(&example_image(), "/root/image.tar");
    client.write("password", PASSWORD);
    client.write("push.sh", include_str!("push.sh"));
    client.run(&format!("bash push.sh https://{CLIENT}:5000/v2/shop/busybox"));
    helm::package(client, "shop", "1.0.0", include_str!("application.yaml"));
    client.run(&format!(
        "coracle helm registry login {CLIENT}:5000 --ca-file ca.crt -u reader --password-stdin <password
         coracle helm push shop-1.0.0.tgz oci://{CLIENT}:5000/charts --ca-file ca.crt"
    ));
    registry
}

fn write_chart(site: &Site, greeting: &str) {
    let [cert, key] = ["crt", "key"].map(|end| site.client.run(&format!("base64 -w0 shop.{end}")));
    let spec = json!({
        "chart": format!("oci://{CLIENT}:5000/charts/shop"), "version": "1.0.0", "targetNamespace": "default",
        "repoCA": site.client.run("cat ca.crt"), "authSecret": {"name": "registry"},
        "valuesContent": format!("image: mirrored.test/shop/busybox:1\ncert: {cert}\nkey: {key}\ngreeting: unset"),
        "set": {"greeting": greeting},
    });
    let mut items = [
        object("helm.cattle.io/v1", "HelmChart", "shop", spec),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "registry"}, "stringData": {"username": "reader", "password": PASSWORD}}),
    ];
    items.iter_mut().for_each(|item| item["metadata"]["namespace"] = json!("kube-system"));
    site.first.write(&format!("{MANIFESTS}/shop.json"), &json!({"kind": "List", "items": items}).to_string());
}

fn https(node: &str, path: &str) -> String {
    format!("--fail --cacert ca.crt --resolve shop.test:443:{node} https://shop.test{path}")
}

/// Repeats a command on a machine for as long as `work` takes, and requires that it never fails.
fn throughout(machine: &dyn Machine, command: &str, work: impl FnOnce()) {
    let script =
        format!("for _ in $(seq 50000); do if {command} >last 2>&1; then echo ok; else echo failed $(<last); fi; done");
    machine.write("loop.sh", &script);
    let repeats = machine.start("loop", "bash loop.sh");
    let wait_for_more = || {
        let goal = repeats.log().lines().count() + 10;
        wait_until_true("more attempts", || repeats.log().lines().count() >= goal);
    };
    wait_for_more();
    work();
    wait_for_more();
    let log = repeats.log();
    assert_eq!(Vec::from_iter(log.lines().filter(|line| line.starts_with("failed"))), [""; 0]);
}

pub fn run(site: &Site) {
    let (api, registry) = (&site.first, start_registry(site));
    KeyPair::at("ca").issue_for_name(&site.client, "shop", "shop.test");
    let registries = json!({
        "mirrors": {"mirrored.test": {"endpoint": [format!("https://{CLIENT}:5000"), format!("{CLIENT}:5000")]}},
        "configs": {format!("{CLIENT}:5000"): {"auth": {"username": "reader", "password": PASSWORD}, "tls": {"ca_file": "/etc/ca.crt"}}},
    });
    for node in [&site.first, &site.second] {
        node.run("rm /var/lib/coracle/agent/images/*");
        node.write("/etc/ca.crt", &site.client.run("cat ca.crt"));
        node.write("/etc/coracle/registries.yaml", &registries.to_string());
    }
    write_chart(site, "hello");
    let flags = "--kube-controller-manager-arg horizontal-pod-autoscaler-sync-period=2s";
    let [mut server, _agent] = site.start(flags);

    eprintln!("-- it is reached over HTTPS");
    for node in NODES {
        wait_until("hello", || site.curl(&https(node, "/")));
    }
    wait_for_field(api, "ingress shop", ".status.loadBalancer.ingress[*].ip", &NODES.join(" "));
    assert!(registry.log().contains("containerd/"), "nothing was pulled");
    assert_eq!(api.kubectl("get pods -n kube-system -o name").run(), "");

    eprintln!("-- it keeps its data");
    let before = wait_until("notes-", || site.curl(&https(NODES[0], "/notes")));
    api.kubectl("delete pod -l app=notes").run();
    wait_until(&format!("{before}\nnotes-"), || site.curl(&https(NODES[0], "/notes")));

    eprintln!("-- it scales under load");
    wait_until("Mi", || api.kubectl("top node second").attempt());
    wait_until("web-", || api.kubectl("top pods -l app=web").attempt());
    assert_eq!(field(api, "deployment web", ".spec.replicas"), "1");
    throughout(&site.client, &format!("curl -sS -m 20 {}", https(NODES[1], "/?[1-100]")), || {
        wait_for_field(api, "deployment web", ".status.readyReplicas", "<3>");
    });
    let hosts = field(api, "pods -l app=web", "..nodeName");
    assert!(hosts.contains("first") && hosts.contains("second"), "{hosts}");

    let both = format!("{{ curl -sS -m 20 {} && curl -sS -m 20 {}; }}", https(NODES[0], "/"), https(NODES[1], "/"));
    eprintln!("-- a rolling update drops no request");
    throughout(&site.client, &both, || {
        let old = field(api, "pods -l app=web", ".items[*].metadata.name");
        write_chart(site, "updated");
        super::wait_until_gone(api, &format!("pods {old}"));
        wait_until_ready(api, "web");
    });
    assert_eq!(site.curl(&https(NODES[0], "/")).unwrap(), "updated");

    eprintln!("-- DNS and the ingress answer throughout a restart");
    throughout(api, "busybox nslookup -type=a web.default.svc.cluster.local 10.43.0.10", || {
        throughout(&site.client, &both, || {
            server.stop();
            server = Server::start(api, flags);
            wait_until("Mi", || api.kubectl("top node first").attempt());
        });
    });
    assert!(!server.log().contains("s3cret") && !server.log().contains("deployed a HelmChart"), "{}", server.log());
}
