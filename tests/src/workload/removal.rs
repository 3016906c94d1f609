//! Taking a node down.

use anyhow::ensure;

use crate::{Server, wait_for};

/// For each kind of thing that a node adds to its machine: a listing, and what marks a line of it as ours.
const TRACES: [(&str, &str); 4] = [
    ("ps -e -ww -o stat=,args= | grep -v ^Z", "containerd|serve-dns|/pause|httpd -f|sleep 86400"),
    ("cat /proc/self/mounts", " (/var/lib/(coracle|kubelet)|/run/(coracle|containerd|netns))/"),
    ("ip -brief link", "^(coracle|veth)"),
    (
        "iptables-save; ip6tables-save; nft list ruleset || true",
        "coracle|CORACLE|kube-proxy|KUBE-|cni_hostport|CNI-DN-",
    ),
];

/// Stops the server, and then runs `coracle killall`.
pub fn killall_leaves_nothing(server: &mut Server) {
    let machine = server.machine;
    // Filtered in a second command, so that the pattern cannot match itself in the list of processes.
    let ours = |(listing, pattern): (&str, &str)| {
        machine.command(&format!("grep -E '{pattern}' || [ $? = 1 ]")).input(&machine.run(listing)).run()
    };
    server.stop();
    for trace in TRACES {
        assert_ne!(ours(trace), "", "`{}` shows nothing of a running node", trace.0);
    }
    machine.run("coracle killall");
    for trace in TRACES {
        // The kernel takes a moment to dismantle a pod's network namespace.
        wait_for("what is ours to be gone", || {
            let left = ours(trace);
            ensure!(left.is_empty(), "these are left:\n{left}");
            Ok(())
        });
    }
}
