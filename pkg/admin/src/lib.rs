//! What an administrator does to a machine: installing, upgrading, diagnosing and removing Coracle.
//!
//! Invariant: each of these can be interrupted and run again, and none removes what Coracle did not make.

pub mod doctor;
pub mod install;
pub mod uninstall;
pub mod upgrade;

use std::time::{Duration, SystemTime};

use coracle_config::Layout;
use coracle_service::Instance;
use coracle_workflow::{Cause, TimedOut, wait_for};

async fn wait_until_ready(layout: &Layout, not_since: Option<SystemTime>, limit: Duration) -> Result<(), TimedOut> {
    let attempt = || async {
        match Instance::find(layout).await.filter(|found| Some(found.started) != not_since) {
            Some(found) if found.is_ready => Ok(()),
            Some(_) => {
                Err("it is still starting; `coracle status` and `coracle history` show how far it is".to_owned())
            }
            None => Err("it has not begun to answer; see its log".to_owned()),
        }
    };
    wait_for("Coracle to be ready", limit, attempt).await
}

/// Restarts the server or agent in place, and waits until it is ready. `false` if none runs.
pub async fn restart(layout: &Layout, limit: Duration) -> Result<bool, Cause> {
    let Some(before) = Instance::restart(layout).await else { return Ok(false) };
    wait_until_ready(layout, Some(before.started), limit).await?;
    Ok(true)
}
