//! The old release's part. It stays the installed program, and runs the new one as its child, until that is healthy.
//! So whatever ends a trial, a power cut included, the next start is the old release's.

use std::env;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_cluster::stopped;
use coracle_config::{Layout, ServerSettings};
use coracle_host::files::{self, At, DirLock};
use coracle_host::privileges;
use coracle_host::process::Process;
use coracle_service::Instance;
use coracle_workflow::{Cause, Report};
use tokio::process::Child;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::record::{Record, SNAPSHOT_NAME, Stage, bench, staged};

/// Tells the child where it is to be installed. Every release honours it.
const PROGRAM_VARIABLE: &str = "CORACLE_TRIAL_PROGRAM";
/// The status with which such a child asks its parent for a restart.
pub const RESTART_STATUS: u8 = 75;
/// How long it must stay ready, with no component ending.
const SETTLE: Duration = Duration::from_secs(10);
const STOP_GRACE: Duration = Duration::from_secs(80);

/// The installed program's path, if this process was started for a trial.
pub fn on_trial_for() -> Option<PathBuf> {
    env::var_os(PROGRAM_VARIABLE).map(PathBuf::from)
}

pub enum Resumed {
    /// This release is to serve.
    Serve,
    /// The new one has served, and has ended with this status.
    Ended(u8),
}

pub struct Trial<'a> {
    pub layout: &'a Layout,
    pub program: &'a Path,
    pub server: Option<&'a ServerSettings>,
    pub stop: &'a CancellationToken,
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let [a, b] = [a, b].map(|path| path.metadata().ok().map(|file| (file.dev(), file.ino())));
    a.is_some() && a == b
}

async fn end(child: &mut Child) -> u8 {
    if let Some(process) = child.id().and_then(Process::find) {
        // The wait below outlasts even a process that is stuck.
        let _ = process.stop(STOP_GRACE).await;
    }
    child.wait().await.ok().and_then(|status| status.code()?.try_into().ok()).unwrap_or(1)
}

impl Trial<'_> {
    fn candidate(&self) -> PathBuf {
        bench(self.program).join("coracle")
    }

    /// Goes on with the upgrade that the data dir has, if any. It must run on the main thread, which children die with.
    pub async fn resume(&self) -> Result<Resumed, Cause> {
        let Some(mut record) = Record::load(self.layout) else { return Ok(Resumed::Serve) };
        // A second start must not take a running trial for a dead one. It is refused further on.
        let Some(lock) = DirLock::try_take(&self.layout.upgrade())? else { return Ok(Resumed::Serve) };
        let reason = match record.stage {
            _ if Instance::find(self.layout).await.is_some() => return Ok(Resumed::Serve),
            Stage::Requested => match self.run(&mut record).await {
                Ok(mut child) => {
                    drop(lock);
                    self.stop.run_until_cancelled(child.wait()).await;
                    return Ok(Resumed::Ended(end(&mut child).await));
                }
                Err(error) => Some(Report(&*error).to_string()),
            },
            Stage::OnTrial if is_same_file(self.program, &self.candidate()) => {
                record.save(self.layout, Stage::Done)?;
                None
            }
            Stage::OnTrial => Some("the machine or the service stopped during the trial".to_owned()),
            Stage::Done | Stage::RolledBack(_) => None,
        };
        // This comes first, since the disk may be full.
        for leftover in [bench(self.program), staged(self.layout)].iter().filter(|path| path.exists()) {
            files::ensure_absent(leftover).unwrap_or_else(|error| warn!(%error, "cannot clear an upgrade away"));
        }
        if let Some(reason) = reason {
            warn!(reason, to = %record.to, "the upgrade is rolled back");
            if let Some((settings, snapshot)) =
                self.server.zip(record.snapshot.as_ref()).filter(|_| record.stage == Stage::OnTrial)
            {
                // A signal must not cut this short and pass for a failure.
                stopped::ensure_readable(settings, snapshot, CancellationToken::new()).await?;
            }
            record.save(self.layout, Stage::RolledBack(reason))?;
        }
        Ok(Resumed::Serve)
    }

    /// Gives the new release, healthy and installed. After an error it has ended.
    async fn run(&self, record: &mut Record) -> Result<Child, Cause> {
        let (candidate, report) = (self.candidate(), self.layout.upgrade().join("last-words"));
        files::ensure_absent(&bench(self.program))?;
        files::copy_program(&staged(self.layout), &candidate)?;
        [staged(self.layout), report.clone()].iter().try_for_each(|path| files::ensure_absent(path))?;
        if let Some(settings) = self.server {
            record.snapshot = stopped::save_snapshot(settings, SNAPSHOT_NAME).await?.or(record.snapshot.take());
        }
        record.save(self.layout, Stage::OnTrial)?;

        info!(release = %record.to, "trying the new release");
        let mut command = std::process::Command::new(&candidate);
        command
            .args(env::args_os().skip(1))
            .env_remove("NOTIFY_SOCKET")
            .env(PROGRAM_VARIABLE, self.program)
            .env(coracle_service::LAST_WORDS_VARIABLE, &report);
        privileges::die_with_parent(&mut command);
        let mut child = tokio::process::Command::from(command).spawn().at("run", &candidate)?;
        let verdict: Result<(), Cause> = tokio::select! {
            status = child.wait() => Err(fs::read_to_string(&report).unwrap_or(format!("it ended with {}", status?)).into()),
            () = self.stop.cancelled() => Err("the service was stopped during the trial".into()),
            healthy = timeout(Duration::from_secs(record.seconds), self.wait_until_healthy()) => match healthy {
                Ok(()) => self.install(&candidate),
                Err(_) => Err(format!("it was not healthy within {} s", record.seconds).into()),
            },
        };
        if let Err(error) = verdict
            && !is_same_file(self.program, &candidate)
        {
            end(&mut child).await;
            return Err(error);
        }
        // If this is lost, the next start sees that the files are one.
        record.save(self.layout, Stage::Done).unwrap_or_else(|error| warn!(%error, "cannot record the upgrade"));
        coracle_service::notify_ready().unwrap_or_else(|error| warn!(%error, "cannot tell systemd"));
        info!(release = %record.to, "the new release is healthy, and installed");
        Ok(child)
    }

    async fn wait_until_healthy(&self) {
        let look = async || {
            let found = Instance::find(self.layout).await.filter(|found| found.is_ready)?;
            found.components.iter().all(|component| component.pid.is_some()).then_some(found.components)
        };
        loop {
            let before = look().await;
            sleep(if before.is_some() { SETTLE } else { SETTLE / 20 }).await;
            if before.is_some() && look().await == before {
                return;
            }
        }
    }

    /// The candidate keeps its own name too, from which it starts children.
    fn install(&self, candidate: &Path) -> Result<(), Cause> {
        let link = candidate.with_file_name("link");
        fs::hard_link(candidate, &link).at("create", &link)?;
        Ok(files::rename(&link, self.program)?)
    }
}
