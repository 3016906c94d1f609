//! The test host's own promises, on which the machine's safety rests.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, ensure};
use coracle_tests::{Host, Machine, NODE_ADDRESS, Signal, wait_for};
use nix::sys::signal::killpg;
use nix::unistd::Pid;

#[test]
fn a_host_has_only_loopback_and_namespaces_of_its_own() {
    let host = Host::boot("alone");
    for kind in ["cgroup", "ipc", "mnt", "net", "pid", "uts"] {
        let link = format!("/proc/self/ns/{kind}");
        assert_ne!(Path::new(&host.run(&format!("readlink {link}"))), fs::read_link(&link).unwrap());
    }
    assert_eq!(host.run("cat /proc/sys/kernel/hostname"), "alone");
    assert_eq!(host.run("ip -brief link show up | cut -d ' ' -f 1; ip route; ip -6 route show default"), "lo");
    assert_eq!(host.run("cut -d : -f 3 /proc/self/cgroup | sort -u"), "/");
    assert!(!host.run("cat /etc/resolv.conf").contains("nameserver"));
    assert_eq!(host.unprivileged().run("id -un; pwd"), "tester\n/home/tester");
}

#[test]
fn what_a_host_writes_stays_in_it() {
    let host = Host::boot("writer");
    let name = host.folder().file_name().unwrap().to_str().unwrap();
    for folder in ["/etc", "/home", "/opt", "/root", "/run", "/tmp", "/usr/bin", "/var/lib", "/var/log"] {
        let path = format!("{folder}/{name}");
        host.write(&path, "ours");
        assert_eq!(fs::read_to_string(host.path(&path)).unwrap(), "ours");
        assert!(!Path::new(&path).exists(), "{path} reached the machine");
    }
    // Asked, not tried: a write that succeeded would be the very harm in question.
    let writable = "for path in / /var /sys/kernel /proc/sys/vm/swappiness /proc/sys/net/ipv4/ip_forward; do
                        findmnt -n -o VFS-OPTIONS -T $path | tail -n 1 | cut -d , -f 1
                    done";
    assert_eq!(host.run(writable), "ro\nro\nro\nro\nrw");
    assert_ne!(host.run("stat -f -c %T /proc/sys/kernel/panic"), "proc");
}

#[test]
fn a_host_reaps_orphans_and_reports_how_programs_end() {
    let host = Host::boot("reaper");
    let orphan = host.run("tail -f /dev/null & echo $!");
    assert_eq!(host.run(&format!("ps -o ppid= -p {orphan}; kill {orphan}")).trim(), "1");
    wait_for("the orphan to be reaped", || host.command(&format!("test ! -e /proc/{orphan}")).attempt());

    let script = "bash -c 'trap \"exit 7\" TERM; echo listening; tail -f /dev/null & wait'";
    let [mut polite, mut killed] = ["polite", "killed"].map(|name| host.start(name, script));
    polite.wait_for_log("listening");
    assert_eq!(polite.stop(Signal::SIGTERM).code(), Some(7));
    assert_eq!(killed.stop(Signal::SIGKILL).signal(), Some(9));
}

#[test]
fn the_outside_reaches_its_node_and_nothing_else() {
    let node = Host::boot("node");
    let outside = node.connect_outside();
    node.write("/root/index.html", "inside");
    let _server = node.start("httpd", "busybox httpd -f -h /root");
    assert_eq!(wait_for("an answer", || outside.command(&format!("curl -sS {NODE_ADDRESS}")).attempt()), "inside");
    assert_eq!(outside.run("ip route | cut -d ' ' -f 1"), "198.51.100.0/24");
}

/// Set for the copy of this program that is there to be killed. It names the file in which that reports its host.
const VICTIM: &str = "CORACLE_TEST_VICTIM";

/// The folder, cgroups and processes that the machine has for a host.
fn traces(folder: &Path, pid_namespace: &Path) -> Vec<PathBuf> {
    let pattern = format!("{}*", folder.file_name().unwrap().display());
    let cgroups = Command::new("find").args(["/sys/fs/cgroup", "-name", &pattern, "-prune"]).output().unwrap().stdout;
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    processes
        .filter(|process| fs::read_link(process.join("ns/pid")).is_ok_and(|found| found == pid_namespace))
        .chain(String::from_utf8(cgroups).unwrap().lines().map(PathBuf::from))
        .chain(folder.exists().then(|| folder.to_owned()))
        .collect()
}

#[test]
fn nothing_is_left_of_a_host_whose_test_was_killed() {
    if let Some(report) = env::var_os(VICTIM) {
        let host = Host::boot("victim");
        let namespace = host.run("setsid tail -f /dev/null & readlink /proc/self/ns/pid");
        fs::write(report, format!("{namespace} {}\n", host.folder().display())).unwrap();
        io::read_to_string(io::stdin()).unwrap();
        return;
    }
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut victim = Command::new(env::current_exe().unwrap());
    victim.args(["--exact", std::thread::current().name().unwrap()]).env(VICTIM, report.path());
    let mut victim = victim.stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0).spawn().unwrap();
    let (namespace, folder) = wait_for("the victim's host", || {
        let text = fs::read_to_string(report.path())?;
        let (namespace, folder) = text.strip_suffix('\n').and_then(|line| line.split_once(' ')).context("no report")?;
        Ok((PathBuf::from(namespace), PathBuf::from(folder)))
    });
    let before = traces(&folder, &namespace);
    for place in [Path::new("/proc"), Path::new("/sys/fs/cgroup"), &folder] {
        assert!(before.iter().any(|trace| trace.starts_with(place)), "nothing in {place:?} among {before:?}");
    }

    killpg(Pid::from_raw(victim.id().cast_signed()), Signal::SIGKILL).unwrap();
    victim.wait().unwrap();
    wait_for("the host to vanish", || {
        // Another test's new host may be given the same namespace number, so only the old traces count.
        let left: Vec<_> = before.iter().filter(|trace| trace.exists()).collect();
        ensure!(left.is_empty(), "these are left: {left:?}");
        Ok(())
    });
}
