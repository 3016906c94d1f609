//! One command, run to its end within a deadline.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;

use crate::wait::retry;

/// Makes `word` one word for the shell.
pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

#[must_use = "a command does nothing until it is run"]
pub struct Cmd {
    shown: String,
    command: Command,
}

impl Cmd {
    pub(crate) fn new(shown: &str, mut command: Command) -> Self {
        command.stdin(Stdio::null());
        Self { shown: shown.to_owned(), command }
    }

    pub fn input(self, text: &str) -> Self {
        let mut file = scratch_file();
        file.write_all(text.as_bytes()).and_then(|()| file.rewind()).expect("cannot write a command's input");
        self.input_file(file)
    }

    pub(crate) fn input_file(mut self, file: File) -> Self {
        self.command.stdin(file);
        self
    }

    /// Whatever its exit status. It is an error only if the command does not start or does not end.
    pub fn output(mut self) -> Result<Output> {
        // Files, because a daemon that the command leaves behind would hold a pipe open.
        let (stdout, stderr) = (scratch_file(), scratch_file());
        self.command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let mut running = Group::spawn(&mut self.command).with_context(|| format!("cannot run `{}`", self.shown))?;
        let status = running.wait();
        let (stdout, stderr) = (read_back(stdout)?, read_back(stderr)?);
        let status = status.with_context(|| format!("`{}` did not end:\n{stdout}{stderr}", self.shown))?;
        Ok(Output { status, stdout, stderr })
    }

    /// Its standard output without the final newline, if it succeeds.
    pub fn attempt(self) -> Result<String> {
        let shown = self.shown.clone();
        let Output { status, stdout, stderr } = self.output()?;
        ensure!(status.success(), "`{shown}` ended with {status}:\n{stdout}{stderr}");
        Ok(stdout.trim_end().to_owned())
    }

    pub fn json(self) -> Result<Value> {
        let text = self.attempt()?;
        serde_json::from_str(&text).with_context(|| format!("not JSON: {text}"))
    }

    /// Like [`Self::attempt`], for a command that must succeed.
    #[track_caller]
    pub fn run(self) -> String {
        match self.attempt() {
            Ok(stdout) => stdout,
            Err(error) => panic!("{error:#}"),
        }
    }
}

fn scratch_file() -> File {
    tempfile::tempfile().expect("cannot make a temporary file")
}

fn read_back(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A child that leads a process group of its own. The group is killed if the child is dropped before its end.
pub(crate) struct Group(pub(crate) Child);

impl Group {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.process_group(0).spawn()?))
    }

    pub(crate) fn wait(&mut self) -> Result<ExitStatus> {
        retry(Duration::from_millis(10), || self.0.try_wait()?.context("the deadline passed"))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Until it is reaped, the child's id cannot name another group.
        if let Ok(None) = self.0.try_wait() {
            let _ = killpg(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGKILL);
            let _ = self.wait();
        }
    }
}
