//! A long-running program in a host.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::local_command;
use crate::command::Group;
use crate::{Cmd, Service, wait_for};

pub(super) struct Process {
    /// `nsenter`, whose only child is the program, and which ends as that does.
    parent: Group,
    log: PathBuf,
}

impl Process {
    pub(super) fn start(mut nsenter: Command, log: PathBuf) -> Result<Self> {
        let file = File::options().create_new(true).append(true).open(&log)?;
        Ok(Self { parent: Group::spawn(nsenter.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file))?, log })
    }
}

impl Service for Process {
    fn signal(&mut self, signal: Signal) {
        let pid = wait_for("the program to start", || {
            assert_eq!(self.exit_status(), None, "the program has already ended:\n{}", self.log());
            let mut pgrep = local_command("pgrep");
            pgrep.args(["--parent", &self.parent.0.id().to_string()]);
            Ok(Cmd::new("pgrep", pgrep).attempt()?.parse()?)
        });
        kill(Pid::from_raw(pid), signal).expect("cannot signal the program");
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.parent.0.try_wait().expect("cannot wait for a child")
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("cannot read a log")).into_owned()
    }
}
