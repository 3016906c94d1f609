//! Load balancers, and the settings of cluster DNS.

use coracle_tests::cluster::web_pod;
use coracle_tests::workload::{apply, wait_until_ready};
use coracle_tests::{Machine, pod, wait_until};
use serde_json::{Value, json};

use super::{CLIENT, NODES, Site, object, wait_for_event, wait_for_field};

const ADDRESSES: &str = ".status.loadBalancer.ingress[*].ip";

fn balancer(name: &str, port: u16) -> Value {
    let ports = json!([{"name": "tcp", "port": port, "targetPort": 8080}]);
    object("v1", "Service", name, json!({"type": "LoadBalancer", "selector": {"app": "mirror"}, "ports": ports}))
}

/// Leaves the pod `mirror` on `second`, which answers at `/cgi-bin/env` with what it knows of the request.
pub fn a_load_balancer_has_the_nodes_addresses(site: &Site) {
    let script = r#"cd /tmp; mkdir cgi-bin; echo mirror >index.html; printf '#!/bin/sh\necho; env' >cgi-bin/env; chmod +x cgi-bin/env
                    exec httpd -f -p 8080"#;
    let mut mirror = pod("mirror", script);
    mirror["spec"]["nodeName"] = json!("second");
    let (mut wide, mut local) = (balancer("wide", 7000), balancer("local", 7001));
    wide["spec"]["ports"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "udp", "port": 7000, "protocol": "UDP", "targetPort": 5353}));
    local["spec"]["externalTrafficPolicy"] = json!("Local");
    apply(&site.first, &[mirror, wide, local]);

    wait_for_field(&site.first, "service wide", ADDRESSES, &format!("<{}>", NODES.join(" ")));
    wait_for_field(&site.first, "service local", ADDRESSES, &format!("<{}>", NODES[1]));
    wait_until(CLIENT, || site.curl(&format!("{}:7001/cgi-bin/env", NODES[1])));
    let pod_network = "/proc/$(pgrep -of '^httpd -f -p 8080')/ns/net";
    let serve = format!("nsenter --net={pod_network} dnsmasq -d --no-resolv --port 5353 --address /udp.test/192.0.2.7");
    let _answerer = site.second.start("dnsmasq", &serve);
    for node in NODES {
        wait_until("mirror", || site.curl(&format!("{node}:7000")));
        wait_until("192.0.2.7", || {
            site.client.command(&format!("busybox nslookup -type=a udp.test {node}:7000")).attempt()
        });
    }
}

pub fn a_port_that_is_taken_is_refused(site: &Site) {
    apply(&site.first, &[balancer("rival", 7000), balancer("kubelet", 10250)]);
    wait_for_event(&site.first, "rival", "belongs to the Service default/wide");
    wait_for_event(&site.first, "kubelet", "belongs to a program of the node's own");
    for service in ["service rival", "service kubelet"] {
        wait_for_field(&site.first, service, ADDRESSES, "<>");
    }
    site.first.kubectl("delete service wide kubelet local").run();
    wait_for_field(&site.first, "service rival", ADDRESSES, NODES[0]);
}

/// Leaves the pod `near` on `first`.
pub fn dns_follows_its_config_map(site: &Site) {
    let _stub = site.client.start("dnsmasq", "dnsmasq -d --no-resolv --port 5300 --address /corp.test/192.0.2.8");
    let data = json!({"hosts": "192.0.2.9 nas.lan\nnonsense", "stubDomains": format!("corp.test: ['{CLIENT}:5300']")});
    let settings = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "coracle-dns", "namespace": "kube-system"}, "data": data});
    apply(&site.first, &[settings, web_pod("near", "first")]);
    wait_until_ready(&site.first, "near");
    for pod in ["near", "mirror"] {
        for (name, address) in [("nas.lan", "192.0.2.9"), ("wiki.corp.test", "192.0.2.8"), ("second.", NODES[1])] {
            wait_until(address, || site.first.kubectl(&format!("exec {pod} -- nslookup -type=a {name}")).attempt());
        }
    }
    wait_for_event(&site.first, "coracle-dns", "line 2 of hosts");
}
