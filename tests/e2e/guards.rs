//! What keeps a first try safe, and a server from running over what is not its own.

use std::path::Path;

use coracle_tests::{Host, Machine, Server, Signal, assert_refused, example_image, workload};

use crate::host_with_coracle;

/// What `scripts/run` runs as root, from a shell with a strict umask.
const RUN_NODE: &str = "bash -c 'umask 077; exec run-node coracle /opt/busybox.tar -o /home/tester/.kube/coracle.yaml'";

fn host_with_run_node() -> Host {
    let host = host_with_coracle();
    host.upload(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/lib/run-node"), "/usr/local/bin/run-node");
    host.upload(&example_image(), "/opt/busybox.tar");
    host
}

#[test]
fn a_first_try_serves_a_user_without_root_and_is_undone_by_ctrl_c() {
    let host = host_with_run_node();
    let user = host.unprivileged();
    user.run("umask 077; mkdir .kube; touch .kube/coracle.yaml");
    let mut run = host.start("run", RUN_NODE);
    run.wait_for_log("Coracle is ready");
    assert!(run.log().starts_with("Coracle can start here. It will use or change:"), "{}", run.log());
    workload::the_example_is_served_by_name(&user);

    // A second try is refused, and takes nothing down.
    assert_refused(&host, RUN_NODE, &["another server"]);
    host.find_one("kubelet").unwrap();

    assert!(run.stop(Signal::SIGINT).success(), "{}", run.log());
    assert_eq!((host.find("containerd-shim-runc-v2"), host.find("pause")), (vec![], vec![]));
    assert!(!host.run("ip -brief link; nft list ruleset").to_lowercase().contains("coracle"));

    // A folder that appears while our node is down is another kubelet's.
    host.run("coracle server --dry-run; mkdir /var/lib/kubelet/pods/theirs");
    assert_refused(&host, "coracle server", &["another Kubernetes node"]);
}

#[test]
fn a_first_try_beside_another_node_is_refused_and_spares_it() {
    let host = host_with_run_node();
    host.run("cp /bin/sleep /opt/kubelet; nft add table ip kube-proxy");
    let _other = host.start("kubelet", "/opt/kubelet 3600");
    coracle_tests::wait_for("the other kubelet", || host.find_one("kubelet"));
    assert_refused(&host, RUN_NODE, &["another Kubernetes node", "kubelet"]);
    host.run("coracle killall; nft list table ip kube-proxy; ! test -e /var/lib/coracle");
}

#[test]
fn other_ranges_and_a_lost_datastore_are_refused() {
    let host = host_with_coracle();
    Server::start(&host, "--disable-agent").stop();
    let server = "coracle server --disable-agent";
    assert_refused(&host, &format!("{server} --service-cidr 10.53.0.0/16"), &["10.43.0.0/16"]);

    host.run("mv /var/lib/coracle/server/db /opt/db");
    assert_refused(&host, server, &["datastore is missing"]);
    host.run("mv -T /opt/db /var/lib/coracle/server/db");
    Server::start(&host, "--disable-agent").stop();
}
