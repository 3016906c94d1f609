//! A system with a real init, in systemd-nspawn inside a [`Host`]. It shares that host's network, and runs no pods.

use std::process::Command;

use crate::machine::{explain_failure, shell};
use crate::{Host, Machine, Service, program, quote, wait_for};

#[derive(Clone, Copy, PartialEq)]
pub enum Init {
    Systemd,
    OpenRc,
}

pub struct Container<'h> {
    host: &'h Host,
    _nspawn: Box<dyn Service + 'h>,
    /// Its first process, as the host knows it.
    pid: String,
}

impl<'h> Container<'h> {
    /// The host's `/opt` is its `/opt` too.
    pub fn boot(host: &'h Host, init: Init) -> Self {
        host.upload(&program("CORACLE_TEST_SYSTEM"), "/var/lib/system.tar");
        host.run("mkdir /var/lib/system; tar -C /var/lib/system -xf /var/lib/system.tar; rm /var/lib/system.tar");
        let (first, is_up) = match init {
            Init::Systemd => ("--boot", "systemctl is-active multi-user.target"),
            Init::OpenRc => {
                ("bash -c 'mkdir /run/openrc; echo default >/run/openrc/softlevel; sleep infinity & wait'", "rc-status")
            }
        };
        let options = "--register no --keep-unit --resolv-conf off --timezone off --link-journal no --console pipe";
        let nspawn = host.start("nspawn", &format!("systemd-nspawn {options} --bind /opt -D /var/lib/system {first}"));
        let find = "pgrep -P \"$(pgrep -xo systemd-nspawn)\" -x 'systemd|bash'";
        let container = Self { host, _nspawn: nspawn, pid: wait_for("the container", || host.command(find).attempt()) };
        wait_for("its init system", || container.command(is_up).attempt());
        container
    }
}

impl Machine for Container<'_> {
    fn enter(&self, script: &str) -> Command {
        let inside = shell(script).map(quote).join(" ");
        self.host.enter(&format!("exec nsenter --target {} --all env --chdir /root {inside}", self.pid))
    }

    fn start(&self, name: &str, command: &str) -> Box<dyn Service + '_> {
        self.host.start(name, &format!("nsenter --target {} --all bash -c {}", self.pid, quote(command)))
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        explain_failure(self, "journalctl -n 40 --no-pager || true; tail -n 40 /var/log/coracle*.log || true");
    }
}
