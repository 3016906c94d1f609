//! `install.sh`, under each init system and none, and `coracle uninstall`.

use coracle_tests::release::{self, ARCHITECTURE, URL};
use coracle_tests::{Container, Host, Init, Machine, assert_refused, product, quote, wait_for, wait_until};

use crate::{BARE, assert_same_lines};

/// What a shell, systemd or OpenRC would each make something else of.
const AWKWARD: &str = r#"a  b 'c' "d" $HOME ${e} %h \f *"#;

fn host_with_release() -> Host {
    let host = Host::boot("node");
    host.upload(&product(), "/opt/binary");
    release::publish(&host, "/opt/binary", "/opt/release");
    host
}

fn files(machine: &dyn Machine) -> String {
    machine.run("find /etc /opt /usr/local /var/lib /var/log /var/tmp | grep -v '^/var/log/\\(services\\|journal\\)\\|systemd-private'")
}

fn piped(variables: &str, arguments: &str) -> String {
    format!("curl -sf {URL}/install.sh | INSTALL_CORACLE_URL={URL} {variables} sh -s - {arguments}")
}

#[test]
fn without_an_init_system_each_option_is_honoured_and_a_bad_download_changes_nothing() {
    let host = host_with_release();
    let _releases = release::serve(&host);
    host.run("rm -f /sbin/init /sbin/openrc-run /usr/local/bin/{kubectl,crictl,ctr}; cp -r /opt/release /opt/bad; mv /opt/bad /opt/release/v9");
    host.run(&format!("echo >>/opt/release/v9/coracle-{ARCHITECTURE}"));
    ["kubectl", "crictl"].into_iter().for_each(|tool| _ = host.run(&format!("rm -f $(type -aP {tool} || true)")));
    host.upload("/bin/true".as_ref(), "/usr/bin/ctr");
    let before = files(&host);

    for (variables, arguments, cause) in [
        ("INSTALL_K3S_VERSION=v9", "", "checksum"),
        ("INSTALL_CORACLE_CHANNEL=testing", "", "cannot fetch"),
        ("INSTALL_CORACLE_URL=", "", "nothing to install from"),
        ("INSTALL_K3S_SKIP_DOWNLOAD=true", "", "there is no coracle"),
        ("INSTALL_K3S_SKIP_START=yes", "", "INSTALL_K3S_SKIP_START"),
        ("INSTALL_K3S_NAME=../a", "", "INSTALL_K3S_NAME"),
        ("", "--disable-etcd", "no datastore"),
        ("", "agent", "needs a server"),
        ("", "--cluster-reset", "by hand"),
    ] {
        assert_refused(&host, &piped(variables, arguments), &[cause]);
    }
    // The last block of a download can end anywhere too. Only the final redirection may be missing.
    host.run(&format!(
        "size=$(grep -b '^}}' /opt/release/install.sh | cut -d: -f1)
         for cut in $(seq 1 97 $size) $(seq $((size - 80)) $size); do
           head -c $cut /opt/release/install.sh | INSTALL_CORACLE_URL={URL} sh 2>/dev/null || true
         done"
    ));
    assert_same_lines(&before, &files(&host));

    eprintln!("-- an agent, from a folder, on a host that lacks a firewall tool");
    ["nft", "iptables"]
        .into_iter()
        .for_each(|tool| _ = host.run(&format!("for path in $(type -aP {tool}); do rm -f $path; done")));
    host.write("/tmp/tools/apt-get", "#!/bin/sh\necho \"$*\" >>/tmp/asked\n");
    let advice = host.run(
        "chmod +x /tmp/tools/*; PATH=/tmp/tools:$PATH K3S_URL=https://a:6443 K3S_TOKEN=t sh /opt/release/install.sh",
    );
    assert!(advice.contains("neither systemd nor OpenRC") && advice.contains("coracle agent"), "{advice}");
    assert!(host.run("cat /tmp/asked").ends_with("nftables"));
    assert_eq!(host.run("cd /usr/local/bin; readlink kubectl crictl; test ! -e ctr"), "coracle\ncoracle");
    assert_refused(&host, &piped("", &format!("server {BARE}")), &["installed as agent"]);
    host.run("coracle uninstall");
    assert_same_lines(&before, &files(&host));

    eprintln!("-- a server, from a binary that is in place");
    host.upload(&product(), "/opt/my bin/coracle");
    let variables = format!(
        "INSTALL_K3S_BIN_DIR='/opt/my bin' INSTALL_K3S_SKIP_DOWNLOAD=true INSTALL_CORACLE_SYMLINK=force INSTALL_K3S_EXEC='server {BARE}'"
    );
    let advice = host.run(&piped(&format!("{variables} INSTALL_CORACLE_URL=http://127.0.0.1:1"), "-d /opt/data"));
    let mut server = host.start("coracle", &format!("bash -c {}", quote(advice.lines().last().unwrap())));
    server.wait_for_log("Coracle is ready");
    host.run("export PATH='/opt/my bin':$PATH; test -L '/opt/my bin/ctr'; kubectl get namespace default; coracle snapshot save");

    host.run("mkdir -p /opt/data/{storage/volume,logs/disk,theirs}; mount -t tmpfs disk /opt/data/logs/disk; touch /opt/data/logs/disk/file");
    let plan = host.run("'/opt/my bin/coracle' uninstall --dry-run");
    assert!(plan.contains("remove  /opt/data/server\n") && plan.contains("keep    /opt/data/logs/disk\n"), "{plan}");
    assert_eq!(server.exit_status(), None);
    host.run("'/opt/my bin/coracle' uninstall");
    wait_for("the server to end", || server.exit_status().ok_or_else(|| anyhow::anyhow!("it runs")));
    let left = || host.run("cd /opt/data; find . -mindepth 1 \\( -type f -o -empty \\) | sed 's/-node-.*//' | sort");
    assert_eq!(
        left(),
        "./.coracle\n./logs/disk/file\n./server/db/snapshots/on-demand\n./server/token\n./storage/volume\n./theirs"
    );
    host.run(&format!("/opt/release/coracle-{ARCHITECTURE} uninstall -d /opt/data --purge; rmdir '/opt/my bin'"));
    assert_eq!(left(), "./.coracle\n./logs/disk/file\n./theirs");
    host.run("mkdir -p /opt/app/{server,logs}");
    assert_refused(&host, &format!("/opt/release/coracle-{ARCHITECTURE} uninstall -d /opt/app"), &["has not run from"]);

    eprintln!("-- through sudo, which logs what it is given");
    host.write("/tmp/tools/sudo", "#!/bin/sh\necho \"$*\" >>/tmp/sudo.log\nexec env -i PATH=\"$PATH\" \"$@\"\n");
    host.write("/tmp/tools/id", "#!/bin/sh\necho 4242\n");
    let variables = format!("PATH=/tmp/tools:$PATH K3S_TOKEN={}", quote(&format!("secret {AWKWARD}")));
    host.run(&format!(
        "chmod +x /tmp/tools/*; {}",
        piped(&variables, &format!("{BARE} --agent-token {}", quote(&format!("secret 2 {AWKWARD}"))))
    ));
    let values = host.run(". /etc/coracle/coracle.env; printf '%s\\n' \"$K3S_TOKEN\" \"$CORACLE_AGENT_TOKEN\"");
    assert_eq!(values, format!("secret {AWKWARD}\nsecret 2 {AWKWARD}"));
    assert!(!host.run("cat /tmp/sudo.log").contains("secret"));
}

fn a_service_gets_its_words_intact_and_restarts_only_for_a_change(init: Init) {
    let host = host_with_release();
    let (_releases, system) = (release::serve(&host), Container::boot(&host, init));
    let (is_enabled, definition) = match init {
        Init::Systemd => ("systemctl is-enabled coracle", "/etc/systemd/system/coracle.service"),
        Init::OpenRc => ("test -L /etc/runlevels/default/coracle", "/etc/init.d/coracle"),
    };
    let server = || system.run("pgrep -f '^/usr/local/bin/coracle server' || true");
    let words = || system.run(&format!("tr '\\0' '\\n' </proc/{}/cmdline", server()));
    let before = files(&system);

    let (data, token) = (format!("/var/lib/{AWKWARD}"), format!("secret {AWKWARD}"));
    let arguments = format!("server {BARE} --etcd-snapshot-dir {} --token {}", quote(&data), quote(&token));
    assert!(system.run(&piped("INSTALL_K3S_SKIP_ENABLE=true", &arguments)).contains("not started"));
    assert!(system.command(is_enabled).attempt().is_err());
    system.run(&format!("{}; {is_enabled}", piped("INSTALL_CORACLE_SKIP_START=true", BARE)));
    assert_eq!(server(), "");

    let advice = system.run(&piped("", ""));
    assert!(advice.contains("coracle kubectl get nodes"), "{advice}");
    system.run("kubectl create configmap kept; coracle status");
    assert!(words().lines().any(|word| word == format!("--etcd-snapshot-dir={data}")), "{}", words());
    assert!(system.run("cat /var/lib/coracle/server/token").ends_with(&token));
    assert!(!(words() + &system.run(&format!("cat {definition} /etc/coracle/services/*"))).contains("secret "));
    assert_eq!(system.run("stat -c %a /etc/coracle/coracle.env"), "600");
    match init {
        Init::Systemd => _ = wait_until("running", || system.command("systemctl show -p SubState coracle").attempt()),
        Init::OpenRc => _ = system.run("grep 'Coracle is ready' /var/log/coracle.log"),
    }

    let first = server();
    system.run(&piped("", &arguments));
    assert_eq!(server(), first);
    assert_refused(&system, &piped("", "--kube-apiserver-arg no-such-flag=1"), &["no-such-flag", "keeps trying"]);
    system.run(&piped("", "--kube-apiserver-arg= --tls-san added"));
    assert!(server() != first && words().contains("--tls-san=added") && words().contains(&data));

    eprintln!("-- a later release goes through an upgrade, and outlasts a crash");
    release::write_successor(&host, "/opt/binary");
    release::publish(&host, "/opt/binary", "/opt/release/next");
    let said = system.run(&format!("{} 2>&1", piped("INSTALL_K3S_VERSION=next", "")));
    assert!(said.contains("on trial") && said.contains("keeps running"), "{said}");
    system.run(&format!("cmp /usr/local/bin/coracle /opt/release/next/coracle-{ARCHITECTURE}; kill -9 {}", server()));
    wait_for("the service to come back", || system.command("coracle status; kubectl get configmap kept").attempt());

    system.run(&format!("coracle uninstall --purge; rm -rf /opt/release/next {}", quote(&data)));
    assert_eq!(server(), "");
    assert_same_lines(&before, &files(&system));
}

#[test]
fn under_systemd() {
    a_service_gets_its_words_intact_and_restarts_only_for_a_change(Init::Systemd);
}

#[test]
fn under_openrc() {
    a_service_gets_its_words_intact_and_restarts_only_for_a_change(Init::OpenRc);
}
