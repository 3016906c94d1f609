//! What tests can do on any kind of machine. All of it rests on running commands there.

use std::fs::File;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::thread;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::{Cmd, quote, wait_for};

/// Where a machine keeps the output of its [`Service`]s.
pub(crate) const SERVICE_LOGS: &str = "/var/log/services";

pub trait Machine {
    /// A local command that runs `script` with [`shell`] on the machine, in its user's home.
    fn enter(&self, script: &str) -> Command;

    /// Starts a long-running program. `command` is one simple command in the shell's syntax.
    fn start(&self, name: &str, command: &str) -> Box<dyn Service + '_>;

    fn command(&self, script: &str) -> Cmd {
        Cmd::new(script, self.enter(script))
    }

    /// Runs a script that must succeed, and returns its output.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.command(script).run()
    }

    fn kubectl(&self, arguments: &str) -> Cmd {
        self.command(&format!("coracle kubectl {arguments}"))
    }

    #[track_caller]
    fn write(&self, path: &str, contents: &str) {
        self.command(&format!("install -D -m 644 /dev/stdin {}", quote(path))).input(contents).run();
    }

    /// Copies a local file in, as a program. It appears whole or not at all.
    #[track_caller]
    fn upload(&self, local: &Path, path: &str) {
        let file = File::open(local).unwrap_or_else(|error| panic!("cannot read {}: {error}", local.display()));
        let script = format!("install -D /dev/stdin {0}.part && mv {0}.part {0}", quote(path));
        self.command(&script).input_file(file).run();
    }

    /// Every living process, kernel threads aside.
    fn processes(&self) -> Vec<ProcessInfo> {
        self.run("ps -e -ww -o pid=,uid=,stat=,args=").lines().filter_map(ProcessInfo::parse).collect()
    }

    /// The processes whose command line starts with these words. The program's folder does not count.
    fn find(&self, words: &str) -> Vec<ProcessInfo> {
        let mut all = self.processes();
        all.retain(|process| format!("{} ", process.command).starts_with(&format!("{words} ")));
        all
    }

    /// The process that [`Self::find`] finds, if there is exactly one.
    fn find_one(&self, words: &str) -> Result<ProcessInfo> {
        let mut found = self.find(words);
        ensure!(found.len() == 1, "there should be one `{words}`, but there are these: {found:#?}");
        Ok(found.remove(0))
    }
}

/// The command line that runs a script on a machine.
pub(crate) fn shell(script: &str) -> [&str; 5] {
    ["bash", "-euo", "pipefail", "-c", script]
}

/// A long-running program. Dropping it kills its main process.
pub trait Service {
    /// Signals the main process alone.
    fn signal(&mut self, signal: Signal);

    fn exit_status(&mut self) -> Option<ExitStatus>;

    /// Its standard output and error so far.
    fn log(&self) -> String;

    /// Fails at once if the program ends first.
    #[track_caller]
    fn wait_for_log(&mut self, text: &str) {
        let ended = wait_for(&format!("`{text}` in the log"), || {
            let ended = self.exit_status();
            if self.log().contains(text) { Ok(None) } else { ended.map(Some).context("it is not there") }
        });
        if let Some(status) = ended {
            panic!("the program ended with {status} before it logged `{text}`:\n{}", self.log());
        }
    }

    #[track_caller]
    fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        wait_for(&format!("the program to end after {signal}"), || self.exit_status().context("it still runs"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProcessInfo {
    pub pid: u32,
    pub uid: u32,
    /// Without the program's folder.
    pub command: String,
}

impl ProcessInfo {
    fn parse(line: &str) -> Option<Self> {
        let [pid, uid, state, program, arguments @ ..] = &fields(line)[..] else { return None };
        if state.starts_with('Z') || program.starts_with('[') {
            return None;
        }
        let command = [&[program.rsplit('/').next()?], arguments].concat().join(" ");
        Some(Self { pid: pid.parse().ok()?, uid: uid.parse().ok()?, command })
    }
}

pub fn fields(text: &str) -> Vec<&str> {
    text.split_whitespace().collect()
}

/// If the test is failing, prints what `script` has to say about it. Never panics.
pub(crate) fn explain_failure(machine: &dyn Machine, script: &str) {
    if thread::panicking() {
        match machine.command(script).output() {
            Ok(output) => eprintln!("{}{}", output.stdout, output.stderr),
            Err(error) => eprintln!("{error:#}"),
        }
    }
}

pub(crate) fn print_logs_on_failure(machine: &dyn Machine) {
    let logs = format!("{SERVICE_LOGS}/*.log /var/lib/coracle/logs/*.log /home/*/.coracle/logs/*.log");
    let script = format!("shopt -s nullglob; for log in {logs}; do tail -v -n 25 \"$log\" | cut -c 1-400; done");
    explain_failure(machine, &format!("echo \"==== the logs of $HOSTNAME\"; {script}"));
}
