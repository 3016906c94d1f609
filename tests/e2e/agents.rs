//! Agents: the pod network between them, their tunnels, and their lives without a server.

use coracle_tests::cluster::{joining, service, web_pod};
use coracle_tests::workload::{apply, field, wait_until_ready};
use coracle_tests::{Host, Lan, Machine, Server, pod, wait_for, wait_until};
use serde_json::json;

const DUAL_STACK: &str = "--cluster-cidr 10.42.0.0/16,fd42::/56 --service-cidr 10.43.0.0/16,fd43::/112";

/// Pods and IPv6's neighbour discovery get through, and nothing else that the host did not ask for.
fn block_inbound(host: &Host) {
    let rules = "table inet wall {
        chain input {
            type filter hook input priority 0;
            iifname eth0 ct state new meta l4proto != icmpv6 udp dport != { 8472, 51820 } drop
            iifname eth0 ct state new meta l4proto tcp drop
        }
    }\n";
    host.command("nft -f -").input(rules).run();
}

/// Leaves the pods and Services `near` and `far`.
fn pods_reach_each_other(api: &Host, nodes: [&str; 2], mtu: &str) {
    apply(api, &[web_pod("near", nodes[0]), web_pod("far", nodes[1]), service("near", 8080), service("far", 8080)]);
    for (from, to) in [("near", "far"), ("far", "near")] {
        wait_until_ready(api, to);
        let addresses = field(api, &format!("pod {to}"), ".status.podIPs[*].ip")
            + " "
            + &field(api, &format!("service {to}"), ".spec.clusterIPs[*]");
        let hosts = addresses
            .split(' ')
            .map(|address| if address.contains(':') { format!("[{address}]") } else { address.to_owned() });
        let fetch = |host: String| format!("timeout 5 wget -qO- http://{host}:8080/large | wc -c");
        let script: Vec<String> = hosts.chain([to.to_owned()]).map(fetch).collect();
        let expected = vec!["100000"; script.len()].join("\n") + "\n" + mtu;
        wait_until(&expected, || {
            api.kubectl(&format!("exec {from} -- sh -c '{}; cat /sys/class/net/eth0/mtu'", script.join("; "))).attempt()
        });
    }
}

fn routes_go_with_their_node(api: &Host, observer: &Host, node: &str) {
    let range = field(api, &format!("node {node}"), ".spec.podCIDR");
    let traces = "ip route show proto 93; ip -6 route show proto 93; ip -brief link | grep coracle-mesh || true";
    assert!(observer.run(traces).contains(&range));
    api.kubectl(&format!("delete node {node}")).run();
    wait_for("the routes to go", || observer.command(&format!("test -z \"$({traces})\"")).attempt());
}

#[test]
fn an_agent_behind_a_firewall_is_a_whole_node_on_vxlan_and_dual_stack() {
    let lan = Lan::boot();
    let (first, edge) = (lan.host("first", 2), lan.host("edge", 3));
    block_inbound(&edge);
    let _server = Server::start(&first, DUAL_STACK);
    let flags = format!("agent {} --node-external-ip 203.0.113.7", joining(&first, 2, "agent-token", &edge));
    let mut agent = Server::launch(&edge, &flags).ready();
    assert!(
        first.command("curl -sk -m 1 https://198.51.100.3:10250").attempt().is_err(),
        "the firewall lets callers in"
    );

    pods_reach_each_other(&first, ["first", "edge"], "1450");
    assert_eq!(field(&first, "pod far", ".status.podIPs[*].ip").split(' ').count(), 2);
    assert_eq!(first.kubectl("logs far").run(), "started");
    wait_until("node_memory_working_set_bytes", || {
        first.kubectl("get --raw /api/v1/nodes/edge/proxy/metrics/resource").attempt()
    });
    wait_until("203.0.113.7", || first.kubectl("get node edge -o jsonpath='{.status.addresses}'").attempt());
    assert!(!first.kubectl("get node edge -o jsonpath='{.spec.taints}'").run().contains("uninitialized"));

    let _other = edge.start("other", "busybox httpd -f -p 8099");
    let refusal = first.kubectl("get --raw /api/v1/nodes/http:edge:8099/proxy/").attempt().unwrap_err().to_string();
    assert!(refusal.contains("neither its kubelet nor one of its pods"), "{refusal}");

    eprintln!("-- a reboot while cut off, and without the token");
    lan.cut_off(3);
    edge.write("/var/lib/coracle/agent/pod-manifests/lone.json", &pod("lone", "exec sleep 7654").to_string());
    agent.kill();
    edge.run("coracle killall; rm token");
    let mut agent = Server::launch(&edge, &flags.replace("--token-file token", ""));
    agent.wait_for_log("starting from what this node knew");
    wait_for("the static pod", || edge.find_one("sleep 7654"));
    lan.reconnect(3);
    let mut agent = agent.ready();
    wait_until("back", || first.kubectl("exec lone-edge -- echo back").attempt());

    agent.stop();
    routes_go_with_their_node(&first, &first, "edge");
    let secret = "-n kube-system get secret edge.node-password.coracle";
    wait_for("the name to be free", || first.command(&format!("! coracle kubectl {secret}")).attempt());
}

#[test]
fn a_server_without_a_node_reaches_webhooks_on_agents_that_use_host_gw() {
    let lan = Lan::boot();
    let (api, one, two) = (lan.host("api", 2), lan.host("one", 3), lan.host("two", 4));
    let _server = Server::start(&api, "--disable-agent --flannel-backend host-gw");
    let launch = |host| Server::launch(host, &format!("agent {}", joining(&api, 2, "agent-token", host)));
    let [_one, mut second] = [launch(&one), launch(&two)].map(Server::ready);
    pods_reach_each_other(&api, ["one", "two"], "1500");

    one.write("/root/webhook.sh", include_str!("webhook.sh"));
    let ca = one.run(
        "cd /root; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hook \
           -addext subjectAltName=DNS:hook.default.svc -keyout hook.key -out hook.crt; base64 -w0 hook.crt",
    );
    let mut hook = pod("hook", "exec chroot /host bash /root/webhook.sh");
    hook["spec"]["nodeName"] = json!("one");
    hook["spec"]["volumes"] = json!([{"name": "host", "hostPath": {"path": "/"}}]);
    hook["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "host", "mountPath": "/host"}]);
    let at = json!({"namespace": "default", "name": "hook", "port": 8443});
    let rule =
        json!({"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["resourcequotas"]});
    let webhook = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "hook"},
        "webhooks": [{
            "name": "hook.example.com", "rules": [rule], "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "clientConfig": {"service": at, "caBundle": ca},
        }],
    });
    apply(&api, &[hook, service("hook", 8443), webhook]);
    wait_until("the webhook says no", || {
        api.command("coracle kubectl create quota q --dry-run=server 2>&1 || true").attempt()
    });
    let spec = json!({"group": "example.com", "version": "v1", "service": at, "caBundle": ca, "groupPriorityMinimum": 1, "versionPriority": 1});
    apply(
        &api,
        &[
            json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1.example.com"}, "spec": spec}),
        ],
    );
    wait_until("{}", || api.kubectl("get --raw /apis/example.com/v1").attempt());

    second.stop();
    routes_go_with_their_node(&api, &one, "two");
    two.run("coracle killall; test -z \"$(ip route show proto 93)\"");
}

#[test]
#[ignore = "it needs WireGuard in the kernel: scripts/test-vm runs it in a VM"]
fn pods_on_wireguard_reach_each_other() {
    let lan = Lan::boot();
    let (first, edge) = (lan.host("first", 2), lan.host("edge", 3));
    block_inbound(&edge);
    let _server = Server::start(&first, "--flannel-backend wireguard-native");
    let mut agent = Server::launch(&edge, &format!("agent {}", joining(&first, 2, "agent-token", &edge))).ready();
    pods_reach_each_other(&first, ["first", "edge"], "1440");
    assert!(first.run("ip -details link show coracle-mesh").contains("wireguard"));
    agent.stop();
    routes_go_with_their_node(&first, &first, "edge");
}
