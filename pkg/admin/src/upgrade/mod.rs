//! `coracle upgrade` checks and stages a binary, and asks for a restart. The service does the rest, in [`Trial`], so the
//! command may be interrupted, or run in a pod.

pub mod fetch;
mod record;
mod trial;

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use coracle_backup::Shelves;
use coracle_bundle::Release;
use coracle_config::{Layout, SnapshotSettings};
use coracle_host::files::{self, DirLock};
use coracle_service::{Instance, Role};
use coracle_workflow::Cause;
pub(crate) use fetch::release_of;
pub(crate) use record::bench;
use tokio::task::block_in_place;
use tracing::info;
pub use trial::{RESTART_STATUS, Resumed, Trial, on_trial_for};

use self::record::{Record, SNAPSHOT_NAME, Stage};

/// Beyond the trial's own limit: for stopping each release, the snapshot and a restore.
const SLACK: Duration = Duration::from_secs(600);

pub struct Request<'a> {
    pub from: &'a str,
    pub checksum: Option<&'a str>,
    /// For the new release to become healthy.
    pub limit: Duration,
}

pub enum Outcome {
    Upgraded(Release),
    AlreadyRuns(Release),
}

/// Whether a new release is on trial.
pub fn is_under_way(layout: &Layout) -> bool {
    Record::load(layout).is_some_and(|record| record.stage == Stage::OnTrial)
        && DirLock::try_take(&layout.upgrade()).is_ok_and(|lock| lock.is_none())
}

pub fn digest_of(path: &Path) -> Option<String> {
    fetch::copy_and_digest(File::open(path).ok()?, std::io::sink()).ok()
}

pub async fn run(layout: &Layout, snapshots: &SnapshotSettings, request: Request<'_>) -> Result<Outcome, Cause> {
    let absent =
        || format!("no server or agent runs from {}; start it first, or run this as its user", layout.root().display());
    let (instance, staged) = (Instance::find(layout).await.ok_or_else(absent)?, record::staged(layout));
    let incoming = staged.with_file_name("");
    [&layout.upgrade(), &incoming].into_iter().try_for_each(|dir| files::ensure_dir(dir, 0o700))?;
    let is_busy = Record::load(layout).is_some_and(|record| record.stage == Stage::OnTrial);
    let _lock =
        DirLock::try_take(&incoming)?.filter(|_| !is_busy).ok_or("another upgrade is under way; wait for it to end")?;
    // A request that an interrupted command left must not meet half a download.
    files::ensure_absent(&layout.upgrade().join("state.json"))?;

    let prepared = prepare(layout, snapshots, &instance, &request).await;
    let Ok(Some(mut record)) = prepared else {
        files::ensure_absent(&staged)?;
        return prepared.map(|_| Outcome::AlreadyRuns(instance.release));
    };
    record.save(layout, Stage::Requested)?;
    Instance::restart(layout).await.ok_or("the service has stopped; it tries the new release at its next start")?;
    info!("{} is on trial; pods keep running", record.to);
    let ended = async {
        loop {
            match Record::load(layout).map(|record| record.stage) {
                Some(Stage::Done) => return None,
                Some(Stage::RolledBack(reason)) => return Some(reason),
                _ => tokio::time::sleep(Duration::from_millis(500)).await,
            }
        }
    };
    let failure = tokio::time::timeout(request.limit + SLACK, ended)
        .await
        .map_err(|_| "the service has not finished the upgrade; see its log")?;
    let Some(reason) = failure else { return Ok(Outcome::Upgraded(record.to)) };
    let back = match crate::wait_until_ready(layout, Some(instance.started), request.limit.max(SLACK)).await {
        Ok(()) => "runs again",
        Err(_) => "is installed, but is not ready yet",
    };
    Err(format!("{} failed: {reason}; the upgrade was rolled back, and {} {back}", record.to, instance.release).into())
}

/// `None` if that very binary runs.
async fn prepare(
    layout: &Layout,
    snapshots: &SnapshotSettings,
    instance: &Instance,
    request: &Request<'_>,
) -> Result<Option<Record>, Cause> {
    let staged = record::staged(layout);
    let digest = block_in_place(|| fetch::fetch(request.from, request.checksum, fetch::ARCHITECTURE, &staged))?;
    let release = release_of(&staged).await?;
    if release == instance.release && digest_of(&instance.program) == Some(digest) {
        return Ok(None);
    }
    instance.release.check_step_to(&release)?;
    let shelves = Shelves::new(snapshots);
    let mut snapshot = None;
    // The service saves its own file once it has stopped, so that the snapshot lacks nothing.
    if instance.role == Role::Server && !layout.database().exists() {
        let source = coracle_cluster::commands::source(layout).await?;
        snapshot = Some(shelves.save_on_disk(&source.connect().await?, &source.prefixes, SNAPSHOT_NAME).await?);
    }
    Shelves::new(&SnapshotSettings { s3: None, ..snapshots.clone() }).prune(SNAPSHOT_NAME).await?;
    Ok(Some(Record::new(release, request.limit.as_secs(), snapshot)))
}
