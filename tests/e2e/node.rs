//! A whole node, on hosts with different networks and firewalls.

use coracle_tests::workload::{self, GREETING, HOST_PORT, fetch_from_client, field, start_node};
use coracle_tests::{Host, Machine, NODE_ADDRESS, OUTSIDE_ADDRESS, story, wait_for, wait_until};

#[test]
fn a_node_without_a_network_carries_the_workload() {
    let host = Host::boot("node");
    workload::run(&mut start_node(&host));
}

#[test]
fn a_node_without_nft_serves_through_iptables() {
    let host = Host::boot("node");
    host.hide_program("nft");
    let foreign = ForeignRules::add(&host);
    let mut server = start_node(&host);
    story!(&host => workload::the_example_is_served_by_name, workload::a_host_port_answers);

    let rules = host.run("iptables -t nat -S KUBE-SERVICES");
    assert!(rules.contains(&field(&host, "service hello", ".spec.clusterIP")), "{rules}");
    workload::killall_leaves_nothing(&mut server);
    foreign.assert_spared(&host);
}

#[test]
fn a_node_beside_docker_talks_to_the_outside() {
    let node = Host::boot("node");
    let outside = node.connect_outside();
    let foreign = ForeignRules::add(&node);
    node.write("/etc/resolv.conf", &format!("nameserver {OUTSIDE_ADDRESS}\n"));
    let mut server = start_node(&node);
    workload::the_example_is_served_by_name(&node);
    story!((&node, &outside) =>
        a_pod_reaches_the_outside_from_the_nodes_address,
        outside_names_are_forwarded,
        the_outside_reaches_a_host_port,
        the_outside_reaches_a_node_port,
    );
    workload::killall_leaves_nothing(&mut server);
    foreign.assert_spared(&node);
}

fn a_pod_reaches_the_outside_from_the_nodes_address((node, outside): (&Host, &Host)) {
    outside.write("/root/index.html", "Hello from outside");
    let mut web = outside.start("httpd", &format!("busybox httpd -f -v -p {OUTSIDE_ADDRESS}:80 -h /root"));
    wait_until("Hello from outside", || fetch_from_client(node, &format!("http://{OUTSIDE_ADDRESS}")));
    web.wait_for_log(&format!("{NODE_ADDRESS}:"));
}

fn outside_names_are_forwarded((node, outside): (&Host, &Host)) {
    let dnsmasq = "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/test/";
    let mut names = outside.start("dnsmasq", &format!("{dnsmasq} --host-record=shop.test,203.0.113.9"));
    names.wait_for_log("started");
    let answer = wait_until("203.0.113.9", || workload::in_client(node, "nslookup -type=a shop.test"));
    assert!(answer.contains("10.43.0.10"), "the pod did not ask cluster DNS:\n{answer}");
}

fn the_outside_reaches_a_host_port((_, outside): (&Host, &Host)) {
    wait_until("Hello from db", || outside.command(&format!("curl -sS -m 5 {NODE_ADDRESS}:{HOST_PORT}")).attempt());
}

fn the_outside_reaches_a_node_port((node, outside): (&Host, &Host)) {
    node.kubectl("expose deployment hello --name public --type NodePort").run();
    let port = field(node, "service public", ".spec.ports[0].nodePort");
    let answer = wait_for("an answer", || outside.command(&format!("curl -sS -m 5 {NODE_ADDRESS}:{port}")).attempt());
    assert!(answer.starts_with(GREETING), "{answer}");
}

/// The firewall as Docker leaves it: chains of its own, and forwarding dropped by default.
struct ForeignRules(String);

impl ForeignRules {
    const LIST: &str = "{ iptables -S; iptables -t nat -S; } | grep -E 'DOCKER|-P FORWARD'";

    fn add(host: &Host) -> Self {
        host.run(
            "iptables -P FORWARD DROP
             iptables -N DOCKER-USER; iptables -A DOCKER-USER -j RETURN; iptables -A FORWARD -j DOCKER-USER
             iptables -t nat -N DOCKER; iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER",
        );
        Self(host.run(Self::LIST))
    }

    fn assert_spared(&self, host: &Host) {
        assert_eq!(host.run(Self::LIST), self.0);
    }
}
