//! `coracle up` and `coracle remove`, against real sshd servers.

mod changes;
mod high_availability;
mod logins;

use anyhow::Context;
use coracle_tests::{Host, Lan, Machine, install, install_example_image, program, wait_for};

use crate::assert_same_lines;

const MINIMAL: &str = include_str!("../../../examples/cluster-minimal.yml");

const SSHD: &str = "
tar -C / -xf /tmp/sshd.tar --keep-directory-symlink ./usr/sbin ./usr/lib
grep -q ^sshd: /etc/passwd || echo 'sshd:x:4243:4243::/run/sshd:/bin/false' >>/etc/passwd
echo 'ops:x:4244:4242::/home/ops:/bin/sh' >>/etc/passwd; echo 'ops:*:::::::' >>/etc/shadow
echo 'ops ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ops; echo \"127.0.1.1 $HOSTNAME\" >>/etc/hosts
install -d -o ops /home/ops; mkdir -p /run/sshd; cat >/etc/ssh/keys
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/host-key
printf '%s\\n' 'HostKey /etc/ssh/host-key' 'AuthorizedKeysFile /etc/ssh/keys' 'PasswordAuthentication no' 'PidFile none' >/etc/ssh/sshd_config
/usr/sbin/sshd -E /var/log/services/sshd.log
";

/// Files, processes, mounts, links and rules, without the test's own.
const LISTING: &str = "find /etc /home /opt /root /run /usr/local /var/lib /var/log | grep -Ev '^/var/(log/(services|.*tmp|lastlog)|lib/coracle(/agent(/images.*)?)?$|lib/sudo)|^/run/(sudo|mount|xtables)'
    ps -e -o stat=,comm= | grep -v ^Z | grep -E 'coracle|containerd|kube|etcd|pause|httpd' || true
    findmnt -rn -o TARGET; ip -brief link; nft list tables | grep -Ev ' ip6? (filter|nat|mangle)$' || true";

struct Workstation<'l> {
    lan: &'l Lan,
    host: Host,
}

/// A machine with sshd, and without Coracle.
struct Target {
    host: Host,
    before: String,
}

impl Target {
    #[track_caller]
    fn assert_clean(&self) {
        // The kernel takes a moment to dismantle a pod's network namespace.
        wait_for("the pods' links to go", || self.host.command("! ip -brief link | grep ^veth").attempt());
        assert_same_lines(&self.before, &self.host.run(LISTING));
    }
}

impl<'l> Workstation<'l> {
    fn boot(lan: &'l Lan) -> Self {
        let host = lan.bare_host("workstation", 2);
        install(&host);
        host.run("mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519");
        Self { lan, host }
    }

    /// One whose host key is known, and that takes this workstation's key for `root` and `ops`.
    fn target(&self, name: &str, number: u8) -> Target {
        let host = self.lan.bare_host(name, number);
        host.upload(&program("CORACLE_TEST_SSHD"), "/tmp/sshd.tar");
        host.command(SSHD).input(&self.host.run("cat .ssh/id_ed25519.pub")).run();
        let known = format!("{} {}\n", Lan::address(number), host.run("cat /etc/ssh/host-key.pub"));
        self.host.command("cat >>.ssh/known_hosts").input(&known).run();
        install_example_image(&host);
        Target { before: host.run(LISTING), host }
    }

    fn write(&self, file: &str) {
        self.host.write("/root/cluster.yml", file);
    }

    /// Whether it succeeded, and all that it printed. It may take as long as it keeps printing.
    fn attempt(&self, command: &str) -> (bool, String) {
        let (mut run, mut said) = (self.host.start("up", command), String::new());
        loop {
            let (status, log) = wait_for("the next step", || {
                let (status, log) = (run.exit_status(), run.log());
                (status.is_some() || log != said).then_some((status, log)).with_context(|| said.clone())
            });
            match status {
                Some(status) => return (status.success(), log),
                None => said = log,
            }
        }
    }

    #[track_caller]
    fn run(&self, command: &str) -> String {
        let (succeeded, said) = self.attempt(command);
        assert!(succeeded, "`{command}` failed:\n{said}");
        said
    }

    #[track_caller]
    fn assert_fails(&self, command: &str, words: &[&str]) {
        let (succeeded, said) = self.attempt(command);
        assert!(
            !succeeded && words.iter().all(|word| said.contains(word)),
            "`{command}` should fail with {words:?}:\n{said}"
        );
    }

    #[track_caller]
    fn assert_is_up_to_date(&self) {
        assert!(self.run("coracle up").contains("Nothing to do"));
    }

    #[track_caller]
    fn kubectl(&self, arguments: &str) -> String {
        wait_for("kubectl", || {
            self.host.kubectl(&format!("--kubeconfig kube_config_cluster.yml {arguments}")).attempt()
        })
    }

    /// Each Node's name, status and roles.
    fn nodes(&self) -> String {
        self.kubectl("get nodes --no-headers | awk '{print $1, $2, $3}'")
    }
}

fn members(server: &Target) -> String {
    server.host.run("coracle member ls | awk 'NR > 1 {print $1, $3, $4}' | sort")
}
