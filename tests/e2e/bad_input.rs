//! A mistake gets one message with its cause and remedy, and leaves the machine as it was.

use std::fs::File;
use std::os::unix::fs::FileExt;

use coracle_tests::{Host, HostOptions, Machine, assert_refused, install, wait_until};

use crate::{assert_same_lines, host_with_coracle};

/// The host's files, mounts, cgroups, links, firewall and forwarding.
fn state(host: &Host) -> String {
    host.run(
        "find /etc /home /opt /root /run /tmp /var/lib /var/log -path /var/log/services -prune -o -printf '%p %m %s %T@\\n'
         cat /proc/self/mounts; find /sys/fs/cgroup -type d
         ip -brief address; nft list ruleset; grep -H . /proc/sys/net/ipv4/ip_forward",
    )
}

#[track_caller]
fn assert_refused_untouched(host: &Host, caller: &dyn Machine, flags: &str, causes: &[&str]) {
    let before = state(host);
    assert_refused(caller, &format!("coracle server {flags}"), causes);
    assert_same_lines(&before, &state(host));
}

#[test]
fn a_misspelt_key_is_named_with_its_file_and_its_correction() {
    let host = host_with_coracle();
    host.write("/etc/coracle/config.yaml", "cluster-cdir: 10.50.0.0/16\n");
    assert_refused_untouched(&host, &host, "", &["/etc/coracle/config.yaml", "cluster-cdir", "cluster-cidr"]);
}

#[test]
fn overlapping_ranges_are_both_named() {
    let host = host_with_coracle();
    let flags = "--cluster-cidr 10.50.0.0/16 --service-cidr 10.50.128.0/20";
    assert_refused_untouched(&host, &host, flags, &["10.50.0.0/16", "10.50.128.0/20", "overlaps"]);
}

#[test]
fn a_flag_that_cannot_be_honoured_is_refused_by_name() {
    let host = host_with_coracle();
    assert_refused_untouched(&host, &host, "--docker", &["--docker"]);
}

#[test]
fn a_port_in_use_is_named_with_the_flag_that_moves_it() {
    for (port, flag) in [("6443", "--https-listen-port"), ("6444", "--apiserver-port")] {
        let host = host_with_coracle();
        let _squatter = host.start("httpd", &format!("busybox httpd -f -p 127.0.0.1:{port}"));
        wait_until(port, || host.command("ss -Hltn").attempt());
        assert_refused_untouched(&host, &host, "", &[port, flag]);
    }
}

#[test]
fn a_node_without_root_is_refused() {
    let host = host_with_coracle();
    assert_refused_untouched(&host, &host.unprivileged(), "", &["root", "--disable-agent"]);
}

#[test]
fn a_missing_cgroup_controller_is_named() {
    let host = Host::boot_with("node", HostOptions { without_controller: Some("memory") });
    install(&host);
    assert_refused_untouched(&host, &host, "", &["cgroup", "memory"]);
}

#[test]
fn a_damaged_bundle_is_not_unpacked() {
    let host = host_with_coracle();
    {
        let file = File::options().read(true).write(true).open(host.path("/usr/local/bin/coracle")).unwrap();
        // Well inside the bundle, however large the program in front of it is.
        let (offset, mut byte) = (file.metadata().unwrap().len() - (20 << 20), [0]);
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[!byte[0]], offset).unwrap();
    }
    assert_refused_untouched(&host, &host, "", &["bundle", "damaged"]);
}

#[test]
fn a_flag_that_the_api_server_rejects_ends_the_start() {
    let host = host_with_coracle();
    let command = "coracle server --disable-agent --kube-apiserver-arg no-such-flag=1";
    assert_refused(&host, command, &["kube-apiserver", "no-such-flag"]);
    assert_eq!(host.find("kube-apiserver"), []);
}

#[test]
fn a_dry_run_says_what_would_change_and_changes_nothing() {
    let host = host_with_coracle();
    let before = state(&host);
    let plan = host.run("coracle server --dry-run 2>&1");
    assert!(plan.contains("/var/lib/coracle") && plan.contains("coracle0"), "{plan}");
    assert_same_lines(&before, &state(&host));
}
