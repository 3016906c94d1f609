//! Runs the host's short-lived tools.

use std::env;
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("cannot run {program}")]
    Spawn { program: String, source: io::Error },
    #[error("{program} did not finish in {} s", deadline.as_secs())]
    TimedOut { program: String, deadline: Duration },
    #[error("{program} failed: {message}")]
    Failed { program: String, message: String },
}

/// The folders of `PATH`, and then the system's own, which `sudo` and init systems often leave out.
pub fn search_path() -> Vec<PathBuf> {
    let mut dirs: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    dirs.retain(|dir| dir.is_absolute());
    for dir in ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from) {
        if !dirs.contains(&dir) {
            dirs.push(dir);
        }
    }
    dirs
}

pub fn find(program: &str) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.metadata().is_ok_and(|f| f.is_file() && f.permissions().mode() & 0o111 != 0);
    search_path().into_iter().map(|dir| dir.join(program)).find(runnable)
}

/// Whether a variable of ours may hold the token or a password, and so must reach no child.
pub fn is_private_variable(name: &OsStr) -> bool {
    ["CORACLE_", "K3S_", "PGPASSWORD"].iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// Runs a tool with `input` on its standard input, and returns what it printed. Cancelling kills it.
pub async fn run(program: &Path, args: &[impl AsRef<OsStr>], input: &str) -> Result<String, CommandError> {
    run_with(Command::new(program).args(args).stdin(Stdio::piped()), input, DEADLINE).await
}

/// Like [`run`], for a command that the caller has set up.
pub async fn run_with(command: &mut Command, input: &str, deadline: Duration) -> Result<String, CommandError> {
    let program = Path::new(command.as_std().get_program()).file_name().unwrap_or_default().display().to_string();
    let spawn_error = |source| CommandError::Spawn { program: program.clone(), source };
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_private_variable(name)) {
        command.env_remove(name);
    }
    command.env("LC_ALL", "C").stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().map_err(spawn_error)?;
    let stdin = child.stdin.take();
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A tool that stops reading says why through its exit status.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
    };
    let finish = async { tokio::join!(feed, child.wait_with_output()).1 };
    let Ok(output) = tokio::time::timeout(deadline, finish).await else {
        return Err(CommandError::TimedOut { program, deadline });
    };
    let output = output.map_err(spawn_error)?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    Err(CommandError::Failed { program, message: if said.is_empty() { output.status.to_string() } else { said } })
}
