//! A QEMU machine with its own kernel, systemd and cgroup v2, and no network card.
//!
//! QEMU runs inside a [`Host`], and so ends with the test. Commands travel by SSH over a virtual serial port, whose
//! other end is on that host's loopback. The test stays outside the guest, so it can outlive it.

use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::{env, fs};

use anyhow::Context;
use nix::sys::signal::Signal;

use crate::machine::{SERVICE_LOGS, print_logs_on_failure, shell};
use crate::{Host, Machine, Service, quote, wait_for};

const KERNEL_OPTIONS: &str = "root=/dev/vda rw console=ttyS0 panic=-1 quiet";
/// These two avoid what is slow to emulate: string instructions, which go byte by byte; five-level paging; clocks that
/// are devices; and programs at random addresses, which are translated anew for each run.
const CPU: &str = "max,erms=off,fsrm=off,la57=off";
const KERNEL_SHORTCUTS: &str = "tsc=reliable norandmaps mitigations=off init_on_alloc=0";
const SSH: &str = "ssh -F /dev/null -S /run/vm.ssh";

pub struct Vm<'h> {
    host: &'h Host,
    qemu: Box<dyn Service + 'h>,
    _connection: Box<dyn Service + 'h>,
    units: Cell<u32>,
}

impl<'h> Vm<'h> {
    /// Boots a fresh copy of the disk that `scripts/test-vm` makes.
    pub fn boot(host: &'h Host) -> Self {
        let files =
            PathBuf::from(env::var_os("CORACLE_TEST_VM").expect("there is no VM to boot. Run scripts/test-vm."));
        for name in ["disk", "initrd", "kernel", "key"] {
            fs::copy(files.join(name), host.path(&format!("/root/{name}"))).expect("cannot copy the VM's files");
        }
        Self::power_on(host)
    }

    /// Shuts down in order and boots from the same disk. Also gives what the console showed before.
    pub fn reboot(mut self) -> (Self, String) {
        self.run("systemd-run --on-active 1 systemctl poweroff");
        wait_for("the VM to be off", || self.qemu.exit_status().context("it still runs"));
        let (host, console) = (self.host, self.qemu.log());
        drop(self);
        host.run("rm -f /run/vm.ssh");
        (Self::power_on(host), console)
    }

    fn power_on(host: &'h Host) -> Self {
        let accelerator = env::var("CORACLE_TEST_ACCELERATOR").unwrap_or_else(|_| "tcg".into());
        let mut qemu = host.start(
            "qemu",
            &format!(
                "qemu-system-x86_64 -accel {accelerator} -cpu {CPU} -smp 2 -m 3072 -nodefaults -display none -no-reboot \
                 -nic none -serial stdio -device virtio-rng -drive file=disk,format=qcow2,if=virtio \
                 -chardev socket,id=commands,host=127.0.0.1,port=22,server=on,wait=on,nodelay=on \
                 -device virtio-serial -device virtserialport,chardev=commands,name=commands \
                 -kernel kernel -initrd initrd -append '{KERNEL_OPTIONS} {KERNEL_SHORTCUTS}'"
            ),
        );
        qemu.wait_for_log("waiting for connection");
        // An exchange on the serial port can stall until more bytes arrive, so some are sent whenever it is quiet.
        let options = "-o StrictHostKeyChecking=no -o ServerAliveInterval=2 -o ServerAliveCountMax=1000";
        let mut connection = host.start("ssh", &format!("{SSH} -M -N -i key {options} root@127.0.0.1"));
        wait_for("the VM to boot", || {
            assert_eq!((qemu.exit_status(), connection.exit_status()), (None, None), "the VM has stopped");
            host.command(&format!("{SSH} -O check vm")).attempt()
        });
        let vm = Self { host, qemu, _connection: connection, units: Cell::new(0) };
        vm.run(&format!("mkdir -p {SERVICE_LOGS}"));
        vm
    }
}

impl Machine for Vm<'_> {
    fn enter(&self, script: &str) -> Command {
        let remote = quote(&shell(script).map(quote).join(" "));
        // Without the shared connection, fail rather than make another.
        self.host.enter(&format!("exec {SSH} -o ProxyCommand=false vm {remote}"))
    }

    /// As a systemd unit, set up the way a node's must be: stopping it spares the pods.
    fn start(&self, name: &str, command: &str) -> Box<dyn Service + '_> {
        let log = format!("{SERVICE_LOGS}/{:02}-{name}.log", self.units.replace(self.units.get() + 1));
        self.write(&format!("/etc/services.d/{name}"), &format!("exec {command}\n"));
        let unit = format!(
            "[Service]\nType=exec\nUser=root\nWorkingDirectory=~\nKillMode=process\nDelegate=yes\nTasksMax=infinity\n\
             ExecStart=/bin/bash /etc/services.d/{name}\nStandardOutput=append:{log}\n\
             [Install]\nWantedBy=multi-user.target\n"
        );
        self.write(&format!("/etc/systemd/system/{name}.service"), &unit);
        // systemd forgets how a unit ended unless it is enabled.
        self.run(&format!("systemctl enable --now {name}"));
        Box::new(Unit { vm: self, name: name.to_owned(), log, ended: None })
    }
}

impl Drop for Vm<'_> {
    fn drop(&mut self) {
        print_logs_on_failure(self);
    }
}

struct Unit<'v> {
    vm: &'v dyn Machine,
    name: String,
    log: String,
    /// Kept, because the name may since have passed to a successor.
    ended: Option<ExitStatus>,
}

impl Service for Unit<'_> {
    fn signal(&mut self, signal: Signal) {
        self.vm.run(&format!("systemctl kill --kill-who main --signal {signal} {}", self.name));
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        if self.ended.is_none() {
            let shown = self.vm.run(&format!("systemctl show -p ExecMainCode,ExecMainStatus {}", self.name));
            let property = |name| shown.lines().find_map(|line| line.strip_prefix(name)?.parse::<i32>().ok());
            // The code is that of waitid(2), or 0 before the end.
            self.ended = match (property("ExecMainCode=")?, property("ExecMainStatus=")?) {
                (0, _) => None,
                (nix::libc::CLD_EXITED, code) => Some(ExitStatus::from_raw(code << 8)),
                (_, signal) => Some(ExitStatus::from_raw(signal)),
            };
        }
        self.ended
    }

    fn log(&self) -> String {
        self.vm.run(&format!("cat {}", self.log))
    }
}

impl Drop for Unit<'_> {
    fn drop(&mut self) {
        if self.ended.is_none() {
            let script = format!("systemctl disable {0}; systemctl kill --kill-who main --signal KILL {0}", self.name);
            let _ = self.vm.command(&script).output();
        }
    }
}
