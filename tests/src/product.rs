//! Installing and running Coracle as a user does.

use std::env;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::machine::explain_failure;
use crate::{Machine, Service, Signal};

/// What `dist/busybox.tar` holds.
pub const IMAGE: &str = "localhost/busybox:example";

fn built(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("dist").join(name);
    assert!(path.is_file(), "{} is missing. Run scripts/build.", path.display());
    path
}

/// The file under test.
pub fn product() -> PathBuf {
    env::var_os("CORACLE_TEST_BINARY").map_or_else(|| built("coracle"), PathBuf::from)
}

/// A program that the scripts have built or installed, and named in this variable.
pub fn program(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set. Run this through its script.")).into()
}

pub fn example_image() -> PathBuf {
    built("busybox.tar")
}

pub fn install(machine: &dyn Machine) {
    machine.upload(&product(), "/usr/local/bin/coracle");
}

pub fn install_example_image(machine: &dyn Machine) {
    machine.upload(&example_image(), "/var/lib/busybox.tar");
    machine.run("mkdir -p /var/lib/coracle/agent/images; mv /var/lib/busybox.tar /var/lib/coracle/agent/images");
}

/// A pod of [`IMAGE`] that runs `script`. Its container, and the value of its label `app`, have its name.
pub fn pod(name: &str, script: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": name, "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script]}],
        },
    })
}

/// A running `coracle server` or `coracle agent`.
pub struct Server<'m> {
    pub machine: &'m dyn Machine,
    service: Box<dyn Service + 'm>,
}

impl<'m> Server<'m> {
    /// Returns once the server says that it is ready.
    #[track_caller]
    pub fn start(machine: &'m dyn Machine, flags: &str) -> Self {
        Self::launch(machine, &format!("server {flags}")).ready()
    }

    pub fn launch(machine: &'m dyn Machine, arguments: &str) -> Self {
        Self::launch_with(machine, "", arguments)
    }

    /// `variables` are as `env` takes them.
    pub fn launch_with(machine: &'m dyn Machine, variables: &str, arguments: &str) -> Self {
        Self { machine, service: machine.start("coracle", &format!("env {variables} coracle {arguments}")) }
    }

    #[track_caller]
    pub fn ready(mut self) -> Self {
        self.wait_for_log("Coracle is ready");
        self
    }

    pub fn log(&self) -> String {
        self.service.log()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        self.service.wait_for_log(text);
    }

    /// Sends SIGTERM, and requires a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        let status = self.service.stop(Signal::SIGTERM);
        assert!(status.success(), "the server ended with {status} after SIGTERM");
    }

    #[track_caller]
    pub fn kill(&mut self) {
        self.service.stop(Signal::SIGKILL);
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        explain_failure(
            self.machine,
            "coracle kubectl --request-timeout 10s get nodes,pods,events -A -o wide | tr -s ' ' | cut -c 1-400",
        );
    }
}

/// Requires that `command` fails with a single `error:` line, which has each of `causes` and, after a semicolon, a
/// remedy.
#[track_caller]
pub fn assert_refused(machine: &dyn Machine, command: &str, causes: &[&str]) {
    let output = machine.command(command).output().expect("the command should have been refused");
    let errors: Vec<&str> = output.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
    let problem = match errors[..] {
        _ if output.status.code().is_none_or(|code| code == 0) => "did not exit with a failure",
        [line] if output.stderr.lines().last() != Some(line) => "went on after its error line",
        [line] if !causes.iter().all(|cause| line.contains(cause)) => "did not name the cause",
        [line] if !line.contains("; ") => "gave no remedy",
        [_] => return,
        _ => "did not print exactly one error line",
    };
    panic!("`{command}` {problem}. Expected: {causes:?}. It ended with {}:\n{}", output.status, output.stderr);
}
