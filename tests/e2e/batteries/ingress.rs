//! Ingresses, from a client beside the nodes. They lead to the pods `mirror` and `near`.

use coracle_tests::cluster::service;
use coracle_tests::workload::{apply, wait_until_ready};
use coracle_tests::{KeyPair, Machine, pod, program, wait_until, wait_until_true};
use serde_json::{Value, json};

use super::{CLIENT, NODES, Site, object, wait_for_event, wait_for_field};

const NGINX: &str = "nginx.ingress.kubernetes.io";

pub fn ingress(name: &str, host: &str, path: &str, service: &str, annotations: Value) -> Value {
    let backend =
        json!({"service": {"name": service, "port": {"number": if service == "kubernetes" { 443 } else { 8080 }}}});
    let rule = json!({"host": host, "http": {"paths": [{"path": path, "pathType": "Prefix", "backend": backend}]}});
    let mut ingress = object("networking.k8s.io/v1", "Ingress", name, json!({"rules": [rule]}));
    ingress["metadata"]["annotations"] = annotations;
    ingress
}

/// Waits until both nodes give an answer with this in its body or its status.
#[track_caller]
pub fn expect(site: &Site, url: &str, wanted: &str) {
    for node in NODES {
        wait_until(wanted, || {
            site.curl(&format!("--connect-to ::{node}: -w ' <%{{http_code}} %{{http_version}}>' {url}"))
        });
    }
}

pub fn ports_are_open_only_while_there_is_an_ingress(site: &Site) {
    let are_closed = || site.second.run("ss -Hltn 'sport = 80 or sport = 443'").is_empty();
    assert!(are_closed());
    apply(
        &site.first,
        &[service("mirror", 8080), service("near", 8080), ingress("brief", "a.test", "/", "near", json!({}))],
    );
    expect(site, "http://a.test", "near\n <200 1.1>");
    wait_for_field(&site.first, "ingress brief", ".spec.ingressClassName", "coracle");
    assert_ne!(site.second.find_one("coracle serve-ingress").unwrap().uid, 0);

    // A client that never finishes its request is dropped.
    site.client.run(&format!("exec 3<>/dev/tcp/{}/80; echo 'GET / HTTP/1.1' >&3; timeout 60 cat <&3", NODES[0]));
    site.first.kubectl("delete ingress brief").run();
    wait_until_true("the ports to close", are_closed);
}

pub fn rules_are_merged_and_restrictions_hold(site: &Site) {
    let mut all = vec![
        ingress("root", "a.test", "/", "near", json!({"coracle.io/access-log": "true"})),
        ingress("legacy", "a.test", "/cgi-bin", "mirror", json!({"kubernetes.io/ingress.class": "traefik"})),
        ingress("wild", "*.b.test", "/", "mirror", json!({format!("{NGINX}/whitelist-source-range"): CLIENT})),
        ingress(
            "office",
            "a.test",
            "/large",
            "near",
            json!({format!("{NGINX}/whitelist-source-range"): "192.0.2.0/24"}),
        ),
        ingress("guarded", "c.test", "/", "near", json!({format!("{NGINX}/auth-type"): "basic"})),
        ingress("foreign", "d.test", "/", "near", json!({"kubernetes.io/ingress.class": "nginx"})),
    ];
    all[2]["spec"]["ingressClassName"] = json!("traefik");
    apply(&site.first, &all);
    expect(site, "http://c.test", "<403");
    wait_for_event(&site.first, "guarded", "auth-type would restrict access");
    expect(site, "http://a.test/?token=hidden", "near");
    expect(
        site,
        "-H 'X-Forwarded-For: 192.0.2.1' http://a.test/cgi-bin/env",
        &format!("HTTP_X_FORWARDED_FOR={CLIENT}\n"),
    );
    expect(site, "http://x.b.test", "mirror");
    expect(site, "http://a.test/%6carge", "<403");
    expect(site, "http://d.test", "<404");
    wait_for_field(&site.first, "ingress legacy", ".status.loadBalancer.ingress[*].ip", NODES[1]);
    wait_for_field(&site.first, "ingress foreign", ".status.loadBalancer.ingress", "<>");

    let backend = json!({"defaultBackend": {"service": {"name": "mirror", "port": {"number": 8080}}}});
    apply(&site.first, &[object("networking.k8s.io/v1", "Ingress", "fallback", backend)]);
    expect(site, "http://d.test", "mirror");
    let log = site.second.run("cat /var/lib/coracle/logs/ingress.log");
    assert!(log.contains(&format!("client={CLIENT}")) && !log.contains("hidden") && !log.contains("b.test"), "{log}");
    assert!(site.second.run("curl -sS 127.0.0.1:10254/metrics").contains(r#"ingress="guarded",code="4xx"} 1"#));
    assert!(site.curl(&format!("{}:10254/metrics", NODES[1])).is_err());
}

fn store_certificate(site: &Site, secret: &str, authority: &str, name: &str) {
    let pair = KeyPair::new_authority(&site.client, authority).issue_for_name(&site.client, secret, name);
    let [cert, key] = [pair.cert(), pair.key()].map(|file| site.client.run(&format!("cat {file}")));
    let data = json!({"tls.crt": cert, "tls.key": key});
    apply(
        &site.first,
        &[json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": secret}, "stringData": data})],
    );
}

pub fn a_certificate_is_picked_by_name_and_reloaded(site: &Site) {
    for name in ["one", "two"] {
        let mut secure =
            ingress(name, &format!("{name}.test"), "/", "near", json!({"coracle.io/https-redirect": "true"}));
        secure["spec"]["tls"] = json!([{"hosts": [format!("{name}.test")], "secretName": name}]);
        apply(&site.first, &[secure]);
    }
    wait_for_event(&site.first, "one", "the Secret one is missing");
    expect(site, "http://one.test", "near");

    store_certificate(site, "unnamed", "ca0", "unnamed.test");
    store_certificate(site, "one", "ca1", "one.test");
    store_certificate(site, "two", "ca2", "two.test");
    expect(site, "--cacert ca1.crt https://one.test", "near\n <200 2>");
    expect(site, "--cacert ca2.crt --http1.1 https://two.test", "near\n <200 1.1>");
    expect(site, "-i 'http://one.test/a?b'", "location: https://one.test/a?b");
    expect(site, "http://one.test/.well-known/acme-challenge/x", "<404");
    store_certificate(site, "one", "ca3", "one.test");
    expect(site, "--cacert ca3.crt https://one.test", "near");

    let claim = json!({"claim": {"name": "second", "password": site.second.run("cat /etc/coracle/node/password")}, "knows": {}});
    let identity = "--cert /var/lib/coracle/agent/client-kubelet.crt --key /var/lib/coracle/agent/client-kubelet.key";
    let feed = site.second.command(&format!("curl -sSfk {identity} -d @- https://{}:6443/v1-coracle/feed", NODES[0]));
    let feed = feed.input(&claim.to_string()).run();
    let has_key = |secret: &str| feed.contains(&site.client.run(&format!("sed -n 3p {secret}.key")));
    assert!(has_key("two") && !has_key("unnamed"));
}

/// etcd speaks gRPC, and `kubectl exec` uses a WebSocket to a backend that speaks TLS.
pub fn grpc_and_websockets_pass(site: &Site) {
    let api = &site.first;
    let mut etcd = pod(
        "etcd",
        "exec /programs/etcd --data-dir /tmp/d --listen-client-urls http://0.0.0.0:8080 --advertise-client-urls http://a:1",
    );
    etcd["spec"]["volumes"] =
        json!([{"name": "programs", "hostPath": {"path": api.run("echo /var/lib/coracle/bin/*/bin")}}]);
    etcd["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "programs", "mountPath": "/programs"}]);
    let routes = [
        ingress("etcd", "one.test", "/etcdserverpb.KV", "etcd", json!({})),
        ingress("api", "two.test", "/api", "kubernetes", json!({})),
    ];
    apply(
        api,
        &[
            &[etcd, service("etcd", 8080), ingress("watch", "one.test", "/etcdserverpb.Watch", "etcd", json!({}))][..],
            &routes,
        ]
        .concat(),
    );
    wait_until_ready(api, "etcd");
    site.client.upload(&program("CORACLE_TEST_ETCDCTL"), "/usr/local/bin/etcdctl");
    site.client.run(&format!("echo {} one.test two.test >>/etc/hosts", NODES[1]));
    let etcdctl = "etcdctl --endpoints https://one.test:443 --cacert ca3.crt";
    wait_until("OK", || site.client.command(&format!("{etcdctl} put key first")).attempt());
    let mut watch = site.client.start("watch", &format!("{etcdctl} watch key --rev 1"));
    watch.wait_for_log("first");
    site.client.run(&format!("{etcdctl} put key second"));
    watch.wait_for_log("second");

    api.kubectl("create clusterrolebinding caller --clusterrole admin --serviceaccount default:default").run();
    apply(api, &[ingress("discovery", "two.test", "/apis", "kubernetes", json!({}))]);
    site.client.write("token", &api.kubectl("create token default").run());
    let exec =
        "-s https://two.test --certificate-authority ca2.crt --token $(<token) -v 6 exec -i near -- tr a-z A-Z 2>&1";
    let output = wait_until("SHOUT", || site.client.kubectl(exec).input("shout").attempt());
    assert!(output.contains("101 Switching") && !output.contains("SPDY"), "{output}");
}
