//! The life of `examples/cluster-ha.yml`.

use coracle_tests::{Lan, Machine, release, wait_until, wait_until_true};

use super::{Workstation, members};

const FILE: &str = include_str!("../../../examples/cluster-ha.yml");
const REQUESTS: &str =
    "for ((n = 0; n < 10000; n++)); do curl -sS -m 10 198.51.100.21:30080 || date +%T; sleep 0.2; done >answers 2>&1";
/// Two pods on different nodes. It changes no field of the add-on's, which each new server would set back.
const SPREAD: &str = r#"patch deployment hello -p '{"spec": {"replicas": 2, "strategy": {"type": "Recreate", "rollingUpdate": null},
    "template": {"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
    {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "hello"}}}]}}}}}}'"#;

fn entry(name: &str, number: u8, roles: &str) -> String {
    format!("  - address: 198.51.100.{number}\n    hostname_override: {name}\n    user: root\n    role: [{roles}]\n")
}

#[test]
#[ignore = "it is long: run scripts/test-soak"]
fn a_cluster_is_built_grown_changed_and_upgraded_under_requests_and_then_removed() {
    let lan = Lan::boot();
    let desk = Workstation::boot(&lan);
    let _bastion = desk.target("bastion", 3);
    let hosts = [11, 12, 13, 21, 22, 14].map(|number| desk.target(&format!("machine-{number}"), number));
    let [first, second, third, worker, other_worker, _] = &hosts;
    worker.host.run(
        "nft 'add table inet guard; add chain inet guard in { type filter hook input priority 0; }
        add rule inet guard in tcp dport 22 ip saddr != 198.51.100.3 reject'",
    );
    assert!(desk.host.command("ssh 198.51.100.21 true").attempt().is_err());
    second.host.run("echo 'PermitRootLogin no' >>/etc/ssh/sshd_config; pkill -HUP -xo sshd");
    // A pod serves on for a moment after it is told to stop, as any must that is to lose no request.
    desk.host.write(
        "/root/hello.yaml",
        &include_str!("../../../examples/hello.yaml").replace("PeriodSeconds: 1", "PeriodSeconds: 8"),
    );
    desk.write(FILE);

    desk.run("coracle up");
    let server_3 = "server-3 Ready control-plane,controlplane,etcd,worker\n";
    let expected = format!(
        "server-1 Ready control-plane,controlplane,etcd\nserver-2 Ready control-plane,controlplane,etcd\n{server_3}worker-1 Ready worker"
    );
    assert_eq!(
        (desk.nodes(), members(first)),
        (expected.clone(), "server-1 voter well\nserver-2 voter well\nserver-3 voter well".into())
    );
    assert_eq!(desk.host.run("stat -c %a kube_config_cluster.yml"), "600");
    desk.kubectl("get configmap/greeting node/worker-1 -o yaml | grep 'zone: east'");
    desk.kubectl("rollout status deployment/hello --timeout 20s");
    first.host.run("coracle secrets-encrypt status | grep -i enabled");
    for token in
        ["token", "agent-token"].map(|file| first.host.run(&format!("cut -d: -f4 /var/lib/coracle/server/{file}")))
    {
        assert_eq!(token.len(), 32);
        worker
            .host
            .run(&format!("! grep -rsF {token} /etc/coracle /var/lib/coracle/logs; test ! -e /var/lib/coracle/server"));
    }

    eprintln!("-- a second run changes nothing");
    let state = || {
        hosts.each_ref().map(|target| target.host.run("pgrep -x 'coracle|kubelet|etcd' -a | grep -v serve- || true; find /etc/coracle -type f -printf '%p %T@\\n' || true"))
    };
    let before = state();
    assert!(desk.run("coracle up --dry-run").ends_with("Nothing to do.\n"));
    desk.assert_is_up_to_date();
    assert_eq!(state(), before);

    desk.kubectl(SPREAD);
    desk.kubectl("rollout status deployment/hello --timeout 20s");
    desk.kubectl(
        r#"patch service hello -p '{"spec": {"type": "NodePort", "ports": [{"port": 80, "nodePort": 30080}]}}'"#,
    );
    for _ in 0..4 {
        wait_until("Hello", || desk.host.command("curl -sS -m 2 198.51.100.21:30080").attempt());
    }
    let _requests = desk.host.start("requests", &format!("bash -c '{REQUESTS}'"));

    eprintln!("-- a worker is added, and a server that has one of the pods is replaced");
    let file = FILE.to_owned() + &entry("worker-2", 22, "worker");
    let file = file
        .replace(&entry("server-3", 13, "controlplane, etcd, worker"), &entry("server-4", 14, "controlplane, etcd"));
    desk.write(&file);
    let plan = desk.host.run("coracle up --dry-run | grep -Ev 'its (address|labels|files)'");
    let leaving =
        ["draining", "leaving etcd", "uninstalling", "deleting its Node"].map(|step| format!("\nserver-3: {step}"));
    assert_eq!(plan, "server-4: joining etcd\nworker-2: joining as a worker".to_owned() + &leaving.concat());
    desk.run("coracle up");
    assert_eq!(
        desk.nodes(),
        expected.replace(server_3, "server-4 Ready control-plane,controlplane,etcd\n") + "\nworker-2 Ready worker"
    );
    assert_eq!(members(first), "server-1 voter well\nserver-2 voter well\nserver-4 voter well");
    third.assert_clean();
    desk.kubectl("rollout status deployment/hello --timeout 20s");

    eprintln!("-- an upgrade");
    let (pods, old) = (other_worker.host.find("httpd"), first.host.run("coracle --version"));
    release::write_successor(&desk.host, "/opt/next");
    let said = desk.run("/opt/next up");
    let order = Vec::from_iter(said.lines().filter_map(|line| line.strip_suffix(": upgrading")));
    assert_eq!(order, ["server-1", "server-2", "server-4", "worker-1", "worker-2"]);
    assert!([second, worker].iter().all(|target| target.host.run("coracle --version") != old));
    assert!(pods.len() == 1 && other_worker.host.find("httpd") == pods);
    desk.assert_fails("coracle up", &["is older than"]);

    let answers = || desk.host.run("cat answers");
    let count = answers().lines().count();
    wait_until_true("another answer", || answers().lines().count() > count);
    let failures = Vec::from_iter(answers().lines().filter(|line| !line.starts_with("Hello from")).map(str::to_owned));
    assert!(failures.is_empty(), "of {count} requests, these failed: {failures:#?}");

    eprintln!("-- removal");
    assert!(desk.host.command("coracle remove").input("n\n").attempt().is_err());
    desk.kubectl("get configmap greeting");
    desk.host.command("coracle remove").input("y\n").run();
    worker.host.run("nft delete table inet guard");
    hosts.iter().for_each(super::Target::assert_clean);
    desk.host.run("test ! -e kube_config_cluster.yml");
}
