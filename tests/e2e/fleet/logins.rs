//! Each way to log in, and what a run refuses or reports.

use coracle_tests::{Lan, Machine};

use super::{MINIMAL, Workstation};

const WORKER: &str = "  - {address: 198.51.100.12, hostname_override: other, role: [worker]}\n";

#[test]
fn a_host_is_reached_by_any_key_and_only_if_its_own_is_known() {
    let lan = Lan::boot();
    let desk = Workstation::boot(&lan);
    let target = desk.target("target", 11);
    let plans = |rest: &str, command: &str| {
        desk.write(&format!("{MINIMAL}{rest}"));
        assert!(desk.run(command).contains("198.51.100.11: starting the cluster"));
    };
    let dry_run = "coracle up --dry-run";
    desk.host.run("mv .ssh/id_ed25519 'my key'; printf 'StrictHostKeyChecking no\\nHost alias\\nHostName 198.51.100.11\\n' >.ssh/config");
    desk.write(MINIMAL);
    desk.assert_fails(dry_run, &["198.51.100.11: connecting failed", "Permission denied", "ssh_key_path"]);
    plans("ssh_key_path: my key", dry_run);
    plans("ssh_agent_auth: true", "ssh-agent sh -c 'ssh-add \"my key\"; coracle up --dry-run'");
    let inline = format!("ssh_key: |\n{}\n", desk.host.run("sed 's/^/  /' 'my key'"));
    plans(&format!("{inline}bastion_host: {{address: alias}}"), dry_run);

    desk.host.run("ssh-keygen -q -t ed25519 -N '' -f ca; ssh-keygen -q -t ed25519 -N '' -f signed; ssh-keygen -q -s ca -I a -n root signed.pub; mv signed-cert.pub 'my cert'");
    target
        .host
        .command("sed 's/^/cert-authority /' >>/etc/ssh/keys")
        .input(&format!("\n{}", desk.host.run("cat ca.pub")))
        .run();
    plans("ssh_key_path: signed\nssh_cert_path: my cert", dry_run);

    desk.write(&format!("{inline}{}", MINIMAL.replace("root", "tester")));
    desk.assert_fails(dry_run, &["without a password"]);
    desk.write(&format!("{inline}{MINIMAL}    internal_address: 203.0.113.9\n"));
    desk.assert_fails("coracle up", &["checking the machine failed", "does not have the address 203.0.113.9"]);
    desk.host.run("rm .ssh/known_hosts");
    for rest in ["", "bastion_host: {address: alias}"] {
        desk.write(&format!("{inline}{MINIMAL}{rest}"));
        desk.assert_fails("coracle up", &["Host key verification failed"]);
    }
    desk.host.run("test ! -e .ssh/known_hosts");
    target.assert_clean();
}

#[test]
fn other_runs_and_other_clusters_are_kept_apart_and_a_silent_host_stays() {
    let lan = Lan::boot();
    let desk = Workstation::boot(&lan);
    let (server, other) = (desk.target("server", 11), desk.target("other", 12));
    desk.write(MINIMAL);
    let mut first = desk.host.start("first", "coracle up");
    first.wait_for_log("waiting until it is ready");
    first.signal(coracle_tests::Signal::SIGSTOP);
    desk.assert_fails("coracle up", &["another run", "on workstation"]);
    first.signal(coracle_tests::Signal::SIGCONT);
    first.wait_for_log("The cluster is up");

    eprintln!("-- a host with a cluster of its own, made with --local");
    other.host.upload(&coracle_tests::product(), "/tmp/coracle");
    other
        .host
        .run("cd /tmp; ./coracle up --local; coracle kubectl --kubeconfig kube_config_cluster.yml get node other");
    desk.write(&format!("{MINIMAL}{WORKER}"));
    for command in ["coracle up", "coracle remove --force"] {
        desk.assert_fails(command, &["other belongs to another cluster"]);
    }
    other.host.run("cd /tmp; coracle status; ./coracle remove --local --force; rm -rf /root/.kube");
    other.assert_clean();

    eprintln!("-- a setting that a host cannot start with, and one that it refuses at once");
    desk.write(
        &format!("{MINIMAL}{WORKER}")
            .replace("role: [worker]", "role: [worker], coracle: {kubelet-arg: no-such-flag=1}"),
    );
    desk.assert_fails("coracle up", &["other: joining as a worker failed", "no-such-flag"]);
    desk.write(&format!("{MINIMAL}{WORKER}"));
    desk.run("coracle up");
    let running = server.host.find("kube-apiserver");
    desk.write(&format!("{MINIMAL}{WORKER}coracle: {{private-registry: /nowhere}}"));
    desk.assert_fails("coracle up", &["198.51.100.11: restarting failed", "/nowhere"]);
    desk.write(&format!("{MINIMAL}{WORKER}"));
    desk.assert_is_up_to_date();
    assert_eq!(server.host.find("kube-apiserver"), running);

    eprintln!("-- a worker that cannot be reached, in the file and out of it");
    other.host.run("nft 'add table inet guard; add chain inet guard in { type filter hook input priority 0; }; add rule inet guard in tcp dport 22 reject'");
    desk.assert_fails("coracle up", &["other: connecting failed", "left as it is"]);
    desk.write(MINIMAL);
    desk.assert_fails("coracle up", &["other has left the file, but cannot be reached"]);
    assert!(desk.nodes().contains("other Ready worker"));
    other.host.run("nft delete table inet guard");
    desk.write(&MINIMAL.replace("100.11", "100.13"));
    let _new = desk.target("new", 13);
    desk.assert_fails("coracle up", &["replaces every server at once"]);
    desk.write(MINIMAL);
    desk.host.run("rm kube_config_cluster.yml");
    desk.assert_fails("coracle up", &["also has other", "--adopt"]);
    desk.run("coracle up --adopt");
    assert!(!desk.nodes().contains("other"));
    other.assert_clean();
}
