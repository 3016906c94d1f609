//! The ingress beside Traefik and DNS beside CoreDNS. All follow the same cluster, and take the same load in turns.

use anyhow::{Context, Result, ensure};
use coracle_tests::workload::apply;
use coracle_tests::{
    Host, Machine, NODE_ADDRESS, OUTSIDE_ADDRESS, Server, fields, install, program, wait_for, wait_until,
    wait_until_true,
};
use serde_json::{Value, json};

use crate::meter;

const ROUNDS: usize = 3;
const SECONDS: u32 = 10;
/// The generator's queries are for this many Services.
const FEW: usize = 500;
const MANY: usize = 5000;
/// kube-proxy has no part in what is measured.
const FLAGS: &str = "--disable-kube-proxy";
const ALL_OFF: &str =
    "--disable dns,ingress,servicelb,local-storage,metrics,runtimes --disable-network-policy --disable-helm-controller";
const KUBECONFIG: &str = "/etc/coracle/kubeconfig.yaml";
const NGINX: &str = "daemon off; pid /run/nginx.pid; user root; events {}
    http { access_log off; keepalive_requests 1000000; server { listen 8080; return 200 'Hello from the backend'; } }";

fn create_services(node: &Host, numbers: std::ops::Range<usize>) {
    let both = |number| {
        let (name, ports) = (format!("s{number}"), json!([{"port": 8080}]));
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "ports": ports,
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}}, "endpoints": [{"addresses": [OUTSIDE_ADDRESS]}],
        });
        [slice, json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"ports": ports}})]
    };
    for batch in Vec::from_iter(numbers).chunks(100) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": Value::from_iter(batch.iter().flat_map(both))});
        node.kubectl("create --validate=false -f -").input(&list.to_string()).run();
    }
}

/// Something for each part to hold.
fn create_objects(node: &Host, outside: &Host) {
    outside.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout tls.key -out tls.crt",
    );
    let object = |api: &str, kind: &str, spec: Value| json!({"apiVersion": api, "kind": kind, "metadata": {"name": "bench"}, "spec": spec});
    let path =
        json!({"path": "/", "pathType": "Prefix", "backend": {"service": {"name": "s0", "port": {"number": 8080}}}});
    let mut ingress = object(
        "networking.k8s.io/v1",
        "Ingress",
        json!({"tls": [{"secretName": "bench"}], "rules": [{"http": {"paths": [path]}}]}),
    );
    ingress["metadata"]["annotations"] = json!({"kubernetes.io/ingress.class": "traefik"});
    let data = json!({"tls.crt": outside.run("cat tls.crt"), "tls.key": outside.run("cat tls.key")});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "bench"}, "stringData": data});
    let balancer = object("v1", "Service", json!({"type": "LoadBalancer", "ports": [{"port": 7000}]}));
    apply(
        node,
        &[ingress, secret, balancer, object("networking.k8s.io/v1", "NetworkPolicy", json!({"podSelector": {}}))],
    );
}

fn number_after(text: &str, label: &str) -> Result<f64> {
    let rest = text.split_once(label).with_context(|| format!("there is no `{label}` in:\n{text}"))?.1;
    Ok(fields(rest)[0].parse()?)
}

fn requests(outside: &Host, url: &str) -> Result<f64> {
    let report = outside.run(&format!("wrk -t 1 -c 64 -d {SECONDS} {url}"));
    ensure!(!report.contains("Non-2xx") && !report.contains("errors"), "requests failed:\n{report}");
    number_after(&report, "Requests/sec:")
}

fn queries(node: &Host, port: u16) -> Result<f64> {
    let report = node.run(&format!("dnsperf -s {NODE_ADDRESS} -p {port} -d queries -l {SECONDS} -q 64"));
    ensure!(!report.contains("SERVFAIL") && !report.contains("REFUSED"), "queries failed:\n{report}");
    number_after(&report, "Queries per second:")
}

/// Prints the medians of runs that alternate between ours, which is 0, and the peer.
fn compare(what: &str, peer: &str, measure: impl Fn(usize) -> Result<f64>) -> Result<()> {
    let mut runs = [Vec::new(), Vec::new()];
    for turn in 0..2 * ROUNDS {
        runs[turn % 2].push(measure(turn % 2)?);
    }
    let [ours, theirs] = runs.map(|mut runs| {
        runs.sort_by(f64::total_cmp);
        runs[ROUNDS / 2]
    });
    println!("{what}: Coracle {ours:.0}, {peer} {theirs:.0}, ratio {:.2}", ours / theirs);
    Ok(())
}

/// The PSS and the anonymous memory of these programs' processes, in MiB.
fn memory(node: &Host, programs: &[&str]) -> Result<[f64; 2]> {
    let chosen = meter::memory(node)?.into_iter().filter(|process| programs.contains(&&*process.program));
    Ok(chosen.fold([0.0; 2], |[pss, anon], it| {
        [pss + it.proportional_kib as f64 / 1024.0, anon + it.anonymous_kib as f64 / 1024.0]
    }))
}

/// Coracle's anonymous memory in MiB and its CPU time in seconds, once DNS knows this many Services.
fn cost(node: &Host, services: usize) -> Result<[f64; 2]> {
    let name = services.checked_sub(1).map_or("kubernetes".to_owned(), |last| format!("s{last}"));
    wait_for("DNS", || {
        node.command(&format!("busybox nslookup -type=a {name}.default.svc.cluster.local {NODE_ADDRESS}:10053"))
            .attempt()
    });
    let ticks: f64 = node
        .run("for pid in $(pgrep -x coracle); do cat /proc/$pid/stat; done | awk '{ n += $14 + $15 } END { print n }'")
        .parse()?;
    Ok([memory(node, &["coracle"])?[1], ticks / 100.0])
}

fn beside_peers(node: &Host, outside: &Host) -> Result<[f64; 2]> {
    let corefile = format!(
        ".:1053 {{\nkubernetes cluster.local {{\nkubeconfig {KUBECONFIG} default\n}}\nerrors\ncache 30\nloadbalance\n}}\n"
    );
    node.write("Corefile", &corefile);
    node.write(
        "queries",
        &String::from_iter((0..FEW).flat_map(|n| {
            [".default.svc", ".default.svc.default.svc"].map(|it| format!("s{n}{it}.cluster.local A\n"))
        })),
    );
    let points =
        "--entrypoints.web.address=:8000 --entrypoints.websecure.address=:8443 --entrypoints.websecure.http.tls";
    let traefik = format!(
        "env KUBECONFIG={KUBECONFIG} traefik --providers.kubernetesingress --global.checknewversion=false {points}"
    );
    let _peers = [node.start("coredns", "coredns"), node.start("traefik", &traefik)];
    let urls = [("http", [80, 8000]), ("https", [443, 8443])]
        .map(|(scheme, ports)| ports.map(|port| format!("{scheme}://{NODE_ADDRESS}:{port}/")));
    for url in urls.as_flattened() {
        wait_until("Hello", || outside.command(&format!("curl -sSk {url}")).attempt());
    }
    wait_for("CoreDNS", || {
        node.command(&format!("busybox nslookup -type=a s0.default.svc.cluster.local {NODE_ADDRESS}:1053")).attempt()
    });
    compare("HTTP requests a second", "Traefik", |who| requests(outside, &urls[0][who]))?;
    compare("HTTPS requests a second", "Traefik", |who| requests(outside, &urls[1][who]))?;
    compare("DNS queries a second", "CoreDNS", |who| queries(node, [10053, 1053][who]))?;
    memory(node, &["coredns", "traefik"])
}

pub fn run() -> Result<()> {
    let node = Host::boot("node");
    let outside = node.connect_outside();
    install(&node);
    for (host, name) in [(&node, "coredns"), (&node, "traefik"), (&outside, "nginx")] {
        host.upload(&program("CORACLE_BENCH_PEERS").join(name), &format!("/usr/local/bin/{name}"));
    }
    outside.write("/etc/nginx.conf", NGINX);
    outside.run("mkdir /var/lib/nginx");
    let _backend = outside.start("nginx", "nginx -e stderr -c /etc/nginx.conf");
    let mut server = Server::start(&node, FLAGS);
    create_objects(&node, &outside);
    wait_until("503", || outside.command(&format!("curl -sS {NODE_ADDRESS}")).attempt());
    let empty = cost(&node, 0)?;
    create_services(&node, 0..FEW);
    let few = cost(&node, FEW)?;

    // Both figures are those of a server that has started on the same data.
    server.stop();
    server = Server::start(&node, &format!("{FLAGS} {ALL_OFF}"));
    wait_until_true("the proxy to end", || node.find("coracle serve-ingress").is_empty());
    let without = memory(&node, &["coracle"])?;
    server.stop();
    let _server = Server::start(&node, FLAGS);
    let peers = beside_peers(&node, &outside)?;
    wait_until("node", || node.kubectl("top nodes").attempt());
    let with = memory(&node, &["coracle"])?;
    for (index, kind) in ["PSS", "Anonymous memory"].into_iter().enumerate() {
        let (ours, theirs) = (with[index] - without[index], peers[index]);
        println!(
            "{kind} in MiB: all of Coracle's parts {ours:.1}, Traefik and CoreDNS {theirs:.1}, ratio {:.2}",
            ours / theirs
        );
    }

    let resumed = cost(&node, FEW)?;
    create_services(&node, FEW..MANY);
    let many = cost(&node, MANY)?;
    for (index, kind) in ["MiB", "CPU seconds"].into_iter().enumerate() {
        let (small, large) = (few[index] - empty[index], few[index] - empty[index] + many[index] - resumed[index]);
        println!("{kind} for Services: {small:.1} for {FEW}, {large:.1} for {MANY}, ratio {:.1}", large / small);
    }
    Ok(())
}
