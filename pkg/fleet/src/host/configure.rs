//! Installs Coracle on a host, changes its roles and settings, and takes it off again.

use std::path::Path;
use std::time::Duration;

use coracle_admin::uninstall::{self, Leaving};
use coracle_config::{AgentSettings, CONFIG_DIR, ServerSettings, SnapshotSettings, UP_DIR};
use coracle_etcd::Home;
use coracle_host::{command, files};
use coracle_service::{Instance, Role};
use coracle_workflow::Cause;
use tokio::process::Command;

use super::holdings::{Holdings, RECORD};
use super::service;
use crate::protocol::{CONFIG, Record, Setup};

/// It may have to install nftables.
const INSTALLING: Duration = Duration::from_secs(600);

fn check(before: &Holdings, after: &Holdings, role: Role) -> Result<(), Cause> {
    match role {
        Role::Server => drop(ServerSettings::load(&after.given, &after.environment)?),
        Role::Agent => drop(AgentSettings::load(&after.given, &after.environment)?),
    }
    if before.record.is_none() && role == Role::Agent && after.layout.server().exists() {
        return Err(format!(
            "a worker must not have what an earlier server left in {}; move that away",
            after.layout.server().display()
        )
        .into());
    }
    if before.layout != after.layout && before.record.is_some() && uninstall::is_data_dir(&before.layout) {
        return Err("a node's data-dir cannot change; take the node out of the file, and add it again".into());
    }
    Ok(())
}

/// Settings that the host refuses leave it as it was.
fn write_checked(before: &Holdings, setup: &Setup, role: Option<Role>) -> Result<Holdings, Cause> {
    let mut undo = before.plan_undo(&setup.changes)?;
    undo.insert(RECORD.into(), before.record.as_ref().map(serde_json::to_string).transpose()?);
    let is_same = |record: &&Record| record.started_with == setup.record.started_with && !setup.is_forced;
    let started_with = before.record.as_ref().filter(is_same).and_then(|record| record.started_with.clone());
    before.save_record(&Record { started_with, ..setup.record.clone() })?;
    before.write(&setup.changes)?;
    let after = before.reload()?;
    match role.map(|role| check(before, &after, role)) {
        Some(Err(error)) if before.record.is_none() => remove_holdings().and(Err(error)),
        Some(Err(error)) => before.write(&undo).and(Err(error)),
        _ => Ok(after),
    }
}

fn remove_holdings() -> Result<(), Cause> {
    files::ensure_absent(Path::new(UP_DIR))?;
    // It fails if the user has files there.
    let _ = std::fs::remove_dir(CONFIG_DIR);
    Ok(())
}

/// Removes what the host had for roles that it has lost.
async fn shed(held: &Holdings, setup: &Setup, role: Role) -> Result<(), Cause> {
    let (layout, home) = (&held.layout, Home(held.layout.etcd()));
    let discarded = layout.etcd().with_added_extension("discarded");
    if setup.discard.is_some() && setup.discard == home.load_record()?.map(|record| record.name) {
        service::stop(held).await?;
        files::rename(&layout.etcd(), &discarded)?;
    }
    if discarded.exists() {
        files::ensure_absent(&discarded)?;
    }
    if home.has_data() && !setup.record.stack.etcd {
        return Err("it still has an etcd member's data; give it the role etcd again, and then take that away".into());
    }
    if role == Role::Agent && layout.server().exists() {
        service::stop(held).await?;
        [held.kubeconfig()?, layout.server()].iter().try_for_each(|path| files::ensure_absent(path))?;
    }
    if let Some(other) = held.service.as_ref().filter(|service| service.role != role) {
        service::stop(held).await?;
        ["cluster.json", "servers.json"]
            .iter()
            .try_for_each(|name| files::ensure_absent(&layout.agent().join(name)))?;
        uninstall::remove_service(other).await?;
    }
    Ok(())
}

/// Each part looks at what is there, so it can be run again after any of them.
pub async fn configure(before: Holdings, setup: Setup, checks_settings: bool) -> Result<(), Cause> {
    let role = if setup.record.stack.is_server() { Role::Server } else { Role::Agent };
    let held = write_checked(&before, &setup, checks_settings.then_some(role))?;
    shed(&held, &setup, role).await?;
    let mut install = Command::new(&held.program);
    install
        .args(["install", role.name(), "--config"])
        .arg(Path::new(UP_DIR).join(CONFIG))
        .env("INSTALL_CORACLE_SKIP_START", "true");
    command::run_with(&mut install, "", INSTALLING).await?;

    let held = held.reload()?;
    let is_ready = Instance::find(&held.layout).await.is_some_and(|found| found.is_ready);
    let is_starting = !service::processes(&held).is_empty() && service::last_words(&held).is_none();
    if !(is_ready || is_starting) || held.record.as_ref().is_none_or(|record| record.started_with.is_none()) {
        service::restart(&held).await?;
    }
    held.save_record(&setup.record)
}

/// Gives the paths that were kept.
pub async fn wipe(held: &Holdings, purge: bool) -> Result<Vec<String>, Cause> {
    service::stop(held).await?;
    if held.addons().exists() {
        files::ensure_absent(&held.addons())?;
    }
    let request = uninstall::Request {
        layout: &held.layout,
        snapshots: &SnapshotSettings::load(&held.given, &held.environment)?,
        kubeconfig: &held.kubeconfig()?,
        service: held.service.as_ref(),
        purge,
        leaving: Leaving::No,
    };
    let said = if held.service.is_some() || uninstall::is_data_dir(&held.layout) {
        request.run().await?
    } else {
        String::new()
    };
    // An install that was cut short may have left a binary and no service.
    if held.service.is_none() {
        files::ensure_absent(&held.program)?;
    }
    remove_holdings()?;
    Ok(said.lines().filter_map(|line| line.strip_prefix("kept")).map(|path| path.trim().to_owned()).collect())
}
