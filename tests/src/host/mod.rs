//! A throwaway host made of namespaces.
//!
//! ```text
//! test ── keep.sh ── unshare ── init.sh (PID 1)
//!   └──── nsenter ───────────── enter.sh, which becomes the command
//! ```
//!
//! The test holds the only writing end of PID 1's standard input. When that closes, PID 1 exits, the kernel ends the
//! host's processes and namespaces, and `keep.sh` removes its cgroups and files. Nothing depends on a destructor.

mod network;
mod process;
mod slots;

use std::cell::Cell;
use std::io::{self, PipeReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::{env, fs, thread};

use anyhow::{Context, Result};
pub use network::{Lan, NODE_ADDRESS, OUTSIDE_ADDRESS};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use self::process::Process;
use self::slots::Slot;
use crate::command::Group;
use crate::machine::{SERVICE_LOGS, print_logs_on_failure, shell};
use crate::{Machine, Service, quote, wait_for};

const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SCRIPTS: [(&str, &str); 3] = [
    ("keep.sh", include_str!("keep.sh")),
    ("init.sh", include_str!("init.sh")),
    ("enter.sh", include_str!("enter.sh")),
];

#[derive(Clone, Copy, Default)]
pub struct HostOptions {
    /// A cgroup controller that the host is to lack.
    pub without_controller: Option<&'static str>,
}

pub struct Host {
    keeper: Group,
    messages: PipeReader,
    /// PID 1, by its id on the machine.
    pid: u32,
    folder: PathBuf,
    services: Cell<u32>,
    _slot: Rc<Slot>,
}

impl Host {
    /// A host with no network but loopback.
    pub fn boot(name: &str) -> Self {
        Self::boot_with(name, HostOptions::default())
    }

    pub fn boot_with(name: &str, options: HostOptions) -> Self {
        assert!(
            nix::unistd::Uid::effective().is_root(),
            "this test makes namespaces, which needs root. Run scripts/test, which takes root for these tests alone."
        );
        let slot = Slot::take();
        let (keeper, messages, folder) = start_keeper(name, options).expect("cannot start a test host");
        let mut host = Self { keeper, messages, pid: 0, folder, services: Cell::new(0), _slot: slot };
        let mut said = String::new();
        host.pid = wait_for("a test host to boot", || {
            let ended = host.keeper.0.try_wait()?;
            said += &host.new_messages();
            assert!(ended.is_none(), "cannot set up a test host (docs/testing.md lists what that needs):\n{said}");
            said.lines().find_map(|line| line.strip_prefix("ready ")?.parse().ok()).context(said.clone())
        });
        host
    }

    /// The folder on the machine that holds the host's files. Its name is also that of the host's cgroups.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where the machine sees a file of the host, whose own `/proc` and `/sys` included.
    pub fn path(&self, inside: &str) -> PathBuf {
        format!("/proc/{}/root{inside}", self.pid).into()
    }

    /// Makes it seem that a program is not installed.
    pub fn hide_program(&self, name: &str) {
        self.run(&format!("for path in $(type -aP {name}); do mount --bind /dev/null \"$path\"; done"));
    }

    pub fn unprivileged(&self) -> Unprivileged<'_> {
        Unprivileged(self)
    }

    fn nsenter(&self) -> Command {
        let mut command = local_command("nsenter");
        command.args(["--target", &self.pid.to_string()]);
        command
    }

    fn new_messages(&mut self) -> String {
        let mut bytes = Vec::new();
        // It ends with `WouldBlock` while the keeper lives, and keeps what it has read.
        let _ = self.messages.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// Nothing of the caller's environment, such as a proxy or a kubeconfig, reaches a host.
fn local_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs([("PATH", SEARCH_PATH), ("HOME", "/root"), ("LC_ALL", "C")]);
    command
}

fn start_keeper(name: &str, options: HostOptions) -> Result<(Group, PipeReader, PathBuf)> {
    // Not /tmp, which is often memory: images are large, and the benchmarks count writes to disk.
    let parent = env::var_os("CORACLE_TEST_DIR").unwrap_or_else(|| "/var/tmp".into());
    let folder = tempfile::Builder::new().prefix("coracle-test-").tempdir_in(parent)?;
    for (file, text) in SCRIPTS {
        fs::write(folder.path().join(file), text)?;
    }
    let (messages, writer) = io::pipe()?;
    fcntl(&messages, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let mut command = local_command("bash");
    command.arg(folder.path().join("keep.sh")).arg(name).args(options.without_controller);
    let keeper = Group::spawn(command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer))?;
    Ok((keeper, messages, folder.keep()))
}

impl Machine for Host {
    fn enter(&self, script: &str) -> Command {
        let mut command = self.nsenter();
        command.args(["--net", "--mount", "--uts", "--ipc", "--pid", "/run/test-host/enter"]).args(shell(script));
        command
    }

    fn start(&self, name: &str, command: &str) -> Box<dyn Service + '_> {
        let number = self.services.replace(self.services.get() + 1);
        let log = self.path(&format!("{SERVICE_LOGS}/{number:02}-{name}.log"));
        Box::new(Process::start(self.enter(&format!("exec {command}")), log).expect("cannot start a program"))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if self.pid != 0 {
            print_logs_on_failure(self);
        }
        drop(self.keeper.0.stdin.take());
        let ended = self.keeper.wait();
        let said = self.new_messages();
        if !thread::panicking() {
            assert!(ended.is_ok_and(|status| status.success()) && said.is_empty(), "a test host ended badly: {said}");
        }
    }
}

/// A host as its ordinary user has it: `tester`, at home in `/home/tester`.
pub struct Unprivileged<'h>(&'h Host);

impl Unprivileged<'_> {
    const BECOME: &'static str =
        "setpriv --reuid tester --regid tester --init-groups env --chdir /home/tester HOME=/home/tester";
}

impl Machine for Unprivileged<'_> {
    fn enter(&self, script: &str) -> Command {
        self.0.enter(&format!("exec {} {}", Self::BECOME, shell(script).map(quote).join(" ")))
    }

    fn start(&self, name: &str, command: &str) -> Box<dyn Service + '_> {
        self.0.start(name, &format!("{} {command}", Self::BECOME))
    }
}
