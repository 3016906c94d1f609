//! What needs a kernel and an init system of its own.

use std::env;

use coracle_tests::release::{self, URL};
use coracle_tests::workload::{self, apply, field, start_node};
use coracle_tests::{Host, Machine, Vm, example_image, install_example_image, patience, pod, product, wait_until};
use serde_json::json;

use crate::assert_same_lines;

const OTHERS_RULES: &str = "nft 'add table inet other; add chain inet other in { type filter hook input priority 5; }; add rule inet other in tcp dport 99 drop'
    iptables -N OTHER; iptables -A FORWARD -j OTHER; iptables -A OTHER -s 203.0.113.9 -j DROP; iptables -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE";

/// Files, mounts, links, routes and rules. It leaves out the system's own logs and scratch, the test's, and the empty
/// tables that any use of iptables leaves.
const LISTING: &str = r"find / -xdev | grep -Ev '^/(tmp|var/tmp/systemd-|var/lib/systemd|var/log/(journal|services)|root/.kube)|services.d|releases.service'
    find /run | grep -E 'coracle|containerd|cni|netns|kube' || true
    findmnt -rn -o TARGET,FSTYPE; ip -brief link; ip route; ip -6 route; ls /sys/fs/cgroup | grep kube || true
    (iptables-save; ip6tables-save) | grep -Ev '^([#*]|COMMIT|:[A-Z]* ACCEPT)'
    nft list tables | grep -Ev ' ip6? (filter|nat|mangle)$'; nft list table inet other";

#[test]
#[ignore = "it boots a VM: run scripts/test-vm"]
fn one_line_installs_a_node_that_outlasts_a_reboot_and_leaves_no_trace() {
    let host = Host::boot("hypervisor");
    let vm = Vm::boot(&host);
    vm.upload(&product(), "/opt/binary");
    release::publish(&vm, "/opt/binary", "/opt/release");
    vm.run(&format!("mkdir /srv/lives; touch /srv/lives/log; {OTHERS_RULES}"));
    let before = vm.run(LISTING);

    let releases = release::serve(&vm);
    let limit = 300 * patience();
    eprintln!(
        "{}",
        vm.run(&format!("curl -sfL {URL}/install.sh | INSTALL_CORACLE_URL={URL} INSTALL_CORACLE_TIMEOUT={limit}s sh"))
    );
    drop(releases);
    install_example_image(&vm);
    let mut lasting =
        pod("lasting", "trap 'echo stopped >>/lives/log; exit' TERM; echo started >>/lives/log; sleep 99999 & wait");
    lasting["spec"]["volumes"] = json!([{"name": "lives", "hostPath": {"path": "/srv/lives"}}]);
    lasting["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "lives", "mountPath": "/lives"}]);
    apply(&vm, &[lasting]);
    wait_until("started", || vm.command("cat /srv/lives/log").attempt());
    eprintln!("{}", vm.run("systemctl is-active coracle; coracle doctor || true"));

    let (vm, console) = vm.reboot();
    assert!(!console.contains("Waiting for process"), "the shutdown hung:\n{console}");
    vm.run(OTHERS_RULES);
    wait_until("started\nstopped\nstarted", || vm.command("cat /srv/lives/log").attempt());
    eprintln!("{}", vm.run("journalctl -b -1 -o short-monotonic -u coracle -u coracle-pods | tail -n 15"));
    wait_until("back", || vm.command("kubectl exec lasting -- echo back").attempt());

    eprintln!("{}", vm.run("coracle uninstall"));
    assert_same_lines(&before, &vm.run(LISTING));
    assert_eq!(vm.run("pgrep -a 'coracle|containerd|kube|pause' || true"), "");
}

#[test]
#[ignore = "it boots a VM: run scripts/test-vm"]
fn a_node_under_systemd_and_cgroup_v2_carries_the_workload() {
    let host = Host::boot("hypervisor");
    let vm = Vm::boot(&host);
    assert_eq!(vm.run("stat -f -c %T /sys/fs/cgroup; cat /proc/1/comm; ls /sys/class/net"), "cgroup2fs\nsystemd\nlo");
    let mut server = start_node(&vm);
    workload::the_example_is_served_by_name(&vm);
    systemd_owns_the_containers_cgroups(&vm);
    workload::run(&mut server);
}

#[test]
#[ignore = "it boots a VM: run scripts/test-vm"]
fn up_works_through_systemd() {
    let host = Host::boot("hypervisor");
    let vm = Vm::boot(&host);
    vm.upload(&product(), "/opt/coracle");
    vm.run(OTHERS_RULES);
    let (before, limit) = (vm.run(LISTING), 600 * patience());
    let up = |file: &str| {
        vm.command(&format!("cd /tmp; cat >cluster.yml; /opt/coracle up --local --timeout {limit}s"))
            .input(file)
            .attempt()
    };
    assert!(up("").unwrap().contains("The cluster is up"));
    vm.run("systemctl is-enabled coracle; systemctl is-active coracle");
    let failure = up("services: {kube-api: {extra_args: {no-such-flag: 1}}}").unwrap_err().to_string();
    assert!(failure.contains("restarting failed") && failure.contains("no-such-flag"), "{failure}");
    assert!(up("").unwrap().contains("The cluster is up") && up("").unwrap().contains("Nothing to do"));
    vm.run("cd /tmp; /opt/coracle remove --local --force");
    assert_same_lines(&before, &vm.run(LISTING));
}

fn systemd_owns_the_containers_cgroups(vm: &Vm) {
    let container = field(vm, "pod client", ".status.containerStatuses[0].containerID");
    let scope = container.replace("containerd://", "cri-containerd-") + ".scope";
    let cgroup = vm.run(&format!("systemctl show --value -p ControlGroup {scope}"));
    assert!(cgroup.starts_with("/kubepods.slice/"), "systemd has {scope} in `{cgroup}`");
    assert_ne!(vm.run(&format!("cat /sys/fs/cgroup{cgroup}/cgroup.procs")), "");
}

/// A test host has no init system, so this is also the product on cgroup v2 as in a container.
#[test]
#[ignore = "it boots a VM: run scripts/test-vm"]
fn test_hosts_and_their_nodes_work_on_cgroup_v2() {
    run_in_a_vm(&["harness", "a_missing_cgroup_controller", "a_node_without_nft"]);
}

#[test]
#[ignore = "it boots a VM: run scripts/test-vm"]
fn two_nodes_are_joined_by_wireguard() {
    run_in_a_vm(&["pods_on_wireguard"]);
}

fn run_in_a_vm(filters: &[&str]) {
    let host = Host::boot("hypervisor");
    let vm = Vm::boot(&host);
    vm.upload(&env::current_exe().unwrap(), "/usr/local/bin/e2e");
    vm.upload(&product(), "/srv/coracle");
    vm.upload(&example_image(), example_image().to_str().unwrap());
    let patience = patience();
    for filter in filters {
        let ignored = if filter.contains("wireguard") { "--ignored --nocapture" } else { "" };
        let command =
            format!("env CORACLE_TEST_BINARY=/srv/coracle CORACLE_TEST_PATIENCE={patience} e2e {filter} {ignored}");
        let mut tests = vm.start(filter, &command);
        tests.wait_for_log("test result: ok.");
        assert!(!tests.log().contains("ok. 0 passed"), "no test is called {filter}");
    }
}
