//! What `server` and `agent` share: upgrades, restarts in place, and the init system.

use std::os::unix::process::CommandExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use coracle_admin::upgrade::{self, RESTART_STATUS, Resumed, Trial};
use coracle_config::{Layout, LogSettings, ServerSettings};
use coracle_service::{Control, Role};
use coracle_workflow::Cause;
use tracing::{info, warn};

pub fn announce_ready(message: &str) {
    coracle_service::notify_ready().unwrap_or_else(|error| warn!(%error, "cannot tell systemd"));
    info!("{message}");
}

/// Returns after a signal. `server` is `None` for an agent.
pub fn run(
    layout: &Layout,
    log: &LogSettings,
    server: Option<&ServerSettings>,
    serve: impl AsyncFnOnce(Arc<Control>) -> Result<(), Cause>,
) -> Result<()> {
    let trial = upgrade::on_trial_for();
    let program = trial.clone().map_or_else(std::env::current_exe, Ok).context("cannot find this program's file")?;
    coracle_host::process::reap_children();
    let mut status = 0;
    crate::lifetime::run_service(log, async |signalled| {
        let resumed = if trial.is_some() {
            Resumed::Serve
        } else {
            Trial { layout, program: &program, server, stop: &signalled }.resume().await?
        };
        status = match resumed {
            Resumed::Ended(status) => status,
            Resumed::Serve => {
                let role = if server.is_some() { Role::Server } else { Role::Agent };
                serve(Control::new(role, program.clone(), signalled.child_token())).await?;
                RESTART_STATUS
            }
        };
        if signalled.is_cancelled() && status == RESTART_STATUS {
            status = 0;
        }
        Ok(())
    })?;
    match status {
        0 => Ok(()),
        RESTART_STATUS if trial.is_none() => {
            let error = std::process::Command::new(&program).args(std::env::args_os().skip(1)).exec();
            Err(error).with_context(|| format!("cannot start {} again", program.display()))
        }
        other => std::process::exit(other.into()),
    }
}
