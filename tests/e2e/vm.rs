//! What needs a kernel and an init system of its own.

use std::env;

use coracle_tests::workload::{self, field, start_node};
use coracle_tests::{Host, Machine, Vm, example_image, patience, product};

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
