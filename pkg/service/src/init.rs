//! Asks the init system.

use coracle_host::{command, kernel};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

use crate::{Error, Installed, openrc, systemd};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Init {
    Systemd { dir: PathBuf, kind: String },
    OpenRc,
}

async fn run(program: &str, args: &[&str]) -> Result<String, Error> {
    Ok(command::run(&command::find(program).unwrap_or_else(|| program.into()), args, "").await?)
}

impl Init {
    /// The one that runs, or else the one that would, as in an image that is being built.
    pub fn detect() -> Option<Self> {
        let systemd = Self::Systemd { dir: "/etc/systemd/system".into(), kind: "notify".into() };
        let boots_systemd = Path::new("/sbin/init").canonicalize().is_ok_and(|init| init.ends_with("systemd"));
        let mut all = Vec::from_iter(boots_systemd.then(|| systemd.clone()));
        all.extend(command::find("openrc-run").map(|_| Self::OpenRc));
        [systemd, Self::OpenRc].into_iter().find(Self::is_running).or(all.into_iter().next())
    }

    pub fn is_running(&self) -> bool {
        match self {
            Self::Systemd { .. } => kernel::runs_systemd(),
            Self::OpenRc => Path::new("/run/openrc/softlevel").exists(),
        }
    }

    pub(crate) fn render(&self, service: &Installed) -> Vec<(PathBuf, String, u32)> {
        match self {
            Self::Systemd { dir, kind } => vec![
                (dir.join(format!("{}.service", service.name)), systemd::render_service(service, kind), 0o644),
                (dir.join(format!("{}-pods.service", service.name)), systemd::render_pods(service), 0o644),
            ],
            Self::OpenRc => vec![(Path::new("/etc/init.d").join(&service.name), openrc::render(service), 0o755)],
        }
    }

    /// Has it read the files again.
    pub async fn reload(&self) -> Result<(), Error> {
        match self {
            Self::Systemd { .. } if self.is_running() => run("systemctl", &["daemon-reload"]).await.map(drop),
            _ => Ok(()),
        }
    }

    pub async fn enable(&self, name: &str) -> Result<(), Error> {
        match self {
            Self::Systemd { dir, .. } => {
                let [service, pods] =
                    ["", "-pods"].map(|end| dir.join(format!("{name}{end}.service")).display().to_string());
                run("systemctl", &["enable", &service, &pods]).await.map(drop)
            }
            Self::OpenRc => run("rc-update", &["add", name, "default"]).await.map(drop),
        }
    }

    pub async fn disable(&self, name: &str) -> Result<(), Error> {
        match self {
            Self::Systemd { dir, .. } if dir.join(format!("{name}.service")).exists() => {
                // It fails if the service has not failed.
                let _ = run("systemctl", &["reset-failed", name]).await;
                run("systemctl", &["disable", name, &format!("{name}-pods")]).await.map(drop)
            }
            Self::OpenRc if Path::new("/etc/runlevels/default").join(name).is_symlink() => {
                run("rc-update", &["delete", name, "default"]).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    pub async fn is_active(&self, name: &str) -> bool {
        match self {
            Self::Systemd { .. } => {
                let state = run("systemctl", &["show", "--value", "-p", "ActiveState", name]).await;
                state.is_ok_and(|state| ["active", "activating"].contains(&state.trim()))
            }
            Self::OpenRc => run("rc-service", &[name, "status"]).await.is_ok(),
        }
    }

    /// It does not wait until the service is ready.
    pub async fn restart(&self, name: &str) -> Result<(), Error> {
        match self {
            Self::Systemd { .. } => run("systemctl", &["restart", "--no-block", name]).await.map(drop),
            Self::OpenRc => run("rc-service", &[name, "restart"]).await.map(drop),
        }
    }

    pub async fn stop(&self, name: &str) -> Result<(), Error> {
        let pods = format!("{name}-pods");
        match self {
            _ if !self.is_running() => Ok(()),
            Self::Systemd { dir, .. } if dir.join(format!("{name}.service")).exists() => {
                run("systemctl", &["stop", name, &pods]).await.map(drop)
            }
            Self::Systemd { .. } => Ok(()),
            Self::OpenRc => run("rc-service", &["--ifexists", name, "stop"]).await.map(drop),
        }
    }

    pub async fn is_shutting_down() -> bool {
        // The state of the whole system is a property, since `is-system-running` fails for all but one.
        run("systemctl", &["show", "--value", "-p", "SystemState"]).await.is_ok_and(|state| state.trim() == "stopping")
            || std::env::var("RC_GOINGDOWN").is_ok_and(|value| value.eq_ignore_ascii_case("yes"))
    }

    /// The command that shows its log.
    pub fn log_command(&self, service: &Installed) -> String {
        match self {
            Self::Systemd { .. } => format!("journalctl -u {}", service.name),
            Self::OpenRc => format!("tail {}", openrc::log_file(service).display()),
        }
    }

    /// The log that Coracle keeps for it, if the init system does not.
    pub fn own_log(&self, service: &Installed) -> Option<PathBuf> {
        (*self == Self::OpenRc).then(|| openrc::log_file(service))
    }
}
