//! Runs Helm as a user of its own, in a root that holds only Helm, the job's files and what it takes to reach a server.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use coracle_host::command::{self, CommandError};
use coracle_host::files::{self, At, FileError};
use coracle_host::privileges;
use coracle_workflow::Cause;
use serde_json::json;

use super::plan::{Job, REGISTRIES, REPOSITORIES};

const USER: u32 = 65533;
const MAX_MEMORY: u64 = 1 << 30;
/// Where distributions keep the CAs that the machine trusts. Go looks at the first.
const TRUST: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const PROXY_VARIABLES: [&str; 3] = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];

pub struct Helm {
    pub program: PathBuf,
    /// Holds a folder for each run.
    pub home: PathBuf,
    pub api_server: SocketAddr,
    pub server_ca: String,
}

impl Job {
    /// The bound on one command: the download, and hooks before and after.
    pub fn deadline(&self) -> Duration {
        Duration::from_secs(600) + 3 * self.timeout
    }
}

impl Helm {
    /// Removes what a crash has left.
    pub(super) fn clear(&self) -> Result<(), FileError> {
        files::ensure_absent(&self.home)
    }

    pub(super) fn kubeconfig(&self, token: &str) -> String {
        let cluster = json!({ "server": format!("https://{}", self.api_server), "certificate-authority-data": BASE64_STANDARD.encode(&self.server_ca) });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "helm",
            "clusters": [{ "name": "helm", "cluster": cluster }],
            "users": [{ "name": "helm", "user": { "token": token } }],
            "contexts": [{ "name": "helm", "context": { "cluster": "helm", "user": "helm" } }],
        });
        config.to_string()
    }

    /// Nothing is synced, since nothing here outlives the run.
    fn furnish(&self, root: &Path, job: &Job, token: &str) -> std::io::Result<()> {
        let (owner, program) = (privileges::is_root().then_some(USER), root.join("helm"));
        fs::set_permissions(root, fs::Permissions::from_mode(0o755))?;
        fs::hard_link(&self.program, &program).or_else(|_| fs::copy(&self.program, &program).map(drop))?;
        fs::create_dir_all(root.join("etc/ssl/certs"))?;
        let trust = TRUST.into_iter().find(|path| Path::new(path).exists()).unwrap_or(TRUST[0]);
        for (from, to) in [("/etc/resolv.conf", "/etc/resolv.conf"), ("/etc/hosts", "/etc/hosts"), (trust, TRUST[0])] {
            fs::read(from).into_iter().try_for_each(|bytes| fs::write(root.join(&to[1..]), bytes))?;
        }
        fs::create_dir(root.join("tmp"))?;
        chown(root.join("tmp"), owner, owner)?;
        let kubeconfig = ("kubeconfig".to_owned(), self.kubeconfig(token).into_bytes());
        for (name, contents) in job.files.iter().chain([(&kubeconfig.0, &kubeconfig.1)]) {
            fs::write(root.join(name), contents)?;
            fs::set_permissions(root.join(name), fs::Permissions::from_mode(0o600))?;
            chown(root.join(name), owner, owner)?;
        }
        Ok(())
    }

    /// Cancelling kills Helm.
    pub(super) async fn run(&self, job: &Job, token: &str) -> Result<(), Cause> {
        files::ensure_dir(&self.home, 0o700)?;
        let root = tempfile::tempdir_in(&self.home).at("create a folder in", &self.home)?;
        self.furnish(root.path(), job, token).at("fill", root.path())?;
        let base = if privileges::is_root() { Path::new("/") } else { root.path() };
        for args in &job.commands {
            let mut helm = std::process::Command::new(base.join("helm"));
            helm.args(args).env_clear().current_dir(root.path()).stdin(Stdio::null());
            let places = [
                ("HOME", "tmp"),
                ("TMPDIR", "tmp"),
                ("KUBECONFIG", "kubeconfig"),
                ("HELM_REPOSITORY_CONFIG", REPOSITORIES),
                ("HELM_REGISTRY_CONFIG", REGISTRIES),
            ];
            helm.envs(places.map(|(name, path)| (name, base.join(path))));
            helm.envs(
                std::env::vars_os().filter(|(name, _)| PROXY_VARIABLES.iter().any(|it| name.eq_ignore_ascii_case(it))),
            );
            privileges::limit_memory(&mut helm, MAX_MEMORY);
            if privileges::is_root() {
                privileges::confine(&mut helm, root.path(), USER)?;
            } else if args[0] == "upgrade" {
                // Without a root of its own, a chart's schema could refer to any file.
                helm.arg("--skip-schema-validation");
            }
            privileges::die_with_parent(&mut helm);
            match command::run_with(&mut helm.into(), "", job.deadline()).await {
                // Warnings come before it.
                Err(CommandError::Failed { message, .. }) => {
                    return Err(message.rsplit("Error: ").next().unwrap_or_default().into());
                }
                outcome => outcome?,
            };
        }
        Ok(())
    }
}
