//! `server --cluster-reset`: goes on from this member's data alone, or from a snapshot.

use std::time::Duration;

use coracle_backup::{Shelves, Snapshot};
use coracle_config::{Reset, ServerSettings};
use coracle_etcd::{Home, Member, Staging};
use coracle_host::files::{self, Access};
use coracle_pki::OffsetDateTime;
use coracle_workflow::{Cause, keep_history_in, step};
use tracing::info;

use crate::datastore::{self, Choice};
use crate::parts::Parts;
use crate::preflight::{self, Checked};
use crate::{Error, bootstrap, children, rebuild};

/// More revisions than a cluster gives out between a snapshot and its restore.
const REVISION_GAP: i64 = 1_000_000_000;
/// More than any datastore gives out in a second.
const REVISIONS_PER_SECOND: i64 = 100_000;

/// A revision beyond all that any client has seen. The clock covers an earlier restore of the same snapshot elsewhere.
fn plan_revision(known: i64, unix_seconds: i64) -> i64 {
    (known + REVISION_GAP).max(unix_seconds.saturating_mul(REVISIONS_PER_SECOND))
}

pub async fn run(settings: &ServerSettings, reset: &Reset, parts: &mut Parts) -> Result<(), Cause> {
    let layout = &settings.layout;
    let checked = step("checking this machine", preflight::check(settings, &mut parts.data_dir)).await?;
    // A service whose settings ask for a reset would otherwise repeat it for ever.
    if layout.reset_mark().exists() {
        return Err(Error::ResetTwice(layout.reset_mark()).into());
    }
    let token = bootstrap::load_token(settings)?.ok_or(Error::NoServerToken)?;
    let mut snapshot = match reset {
        Reset::Alone => step("reading this member's data", read_member(settings, &checked, parts)).await?,
        Reset::Restore(wanted) => {
            let fetch = async { Snapshot::open(&Shelves::new(&settings.snapshots).fetch(wanted).await?.path) };
            step("checking the snapshot", fetch).await?
        }
    };
    let secrets = step("checking the token", async {
        bootstrap::unseal(&snapshot.find(bootstrap::KEY)?.ok_or(Error::NoClusterInSnapshot)?, &token, settings)
    })
    .await?;

    parts.data_dir.ensure(layout, &layout.server())?;
    keep_history_in(layout.history());
    step("replacing the datastore", replace(settings, &checked, parts, &mut snapshot)).await?;
    bootstrap::save_token(settings, &token, &secrets.authorities(&layout.tls())?)?;
    bootstrap::ensure_files(&secrets, layout)?;
    for mark in [layout.bootstrapped_mark(), layout.reset_mark()] {
        files::ensure_file(&mark, b"", Access::PRIVATE)?;
    }
    Ok(())
}

async fn read_member(settings: &ServerSettings, checked: &Checked, parts: &mut Parts) -> Result<Snapshot, Cause> {
    let (layout, home) = (&settings.layout, Home(settings.layout.etcd()));
    let record = home
        .load_record()?
        .filter(|_| home.has_data() && matches!(checked.datastore, Choice::Managed))
        .ok_or(Error::NothingToReset)?;
    let children = children::ensure(settings, checked, parts).await?;
    let staging = Staging::new(Home(layout.databases().join("etcd.copy")), children.tools())?;
    let snapshot = async { rebuild::dump_aside(layout, &staging.open_copy(&home, &record.name).await?).await }.await;
    files::ensure_absent(&staging.finish().await?.0)?;
    snapshot
}

async fn replace(
    settings: &ServerSettings,
    checked: &Checked,
    parts: &mut Parts,
    snapshot: &mut Snapshot,
) -> Result<(), Cause> {
    let (layout, now) = (&settings.layout, OffsetDateTime::now_utc().unix_timestamp());
    let revision = plan_revision(snapshot.header.revision, now);
    match &checked.datastore {
        Choice::Managed => {
            rebuild::into_etcd(settings, checked, parts, snapshot, revision).await?;
            rebuild::retire_sqlite(layout)
        }
        Choice::Sql(dsn) if let Some(file) = dsn.file() => rebuild::into_sqlite(layout, file, snapshot, revision).await,
        Choice::Sql(dsn) => {
            let overwrite = async |store: &coracle_store::Store, member: Member| {
                clear(settings, &member, &[String::new()]).await?;
                store.jump_to(revision.max(store.revision() + 1)).await?;
                rebuild::load_with_upkeep(store, snapshot, &member).await?;
                Ok(member.delete(bootstrap::RESTORING_KEY).await?)
            };
            rebuild::with_store(layout, dsn, overwrite).await
        }
        Choice::External(target) => {
            let member = target.connect(Duration::from_secs(60)).await?;
            // Its revision cannot be raised through the API. Only the etcd that the cluster ran on knows its last one.
            let is_original = member.get(bootstrap::RESTORING_KEY).await?.is_some()
                || member.get(bootstrap::KEY).await?.unzip().0 == snapshot.find(bootstrap::KEY)?;
            if member.revision().await? < snapshot.header.revision + if is_original { 0 } else { REVISION_GAP } {
                return Err(Error::EtcdIsBehind(revision).into());
            }
            clear(settings, &member, &datastore::own_prefixes(settings)).await?;
            step("loading the data", coracle_backup::load(snapshot, &member)).await?;
            Ok(member.delete(bootstrap::RESTORING_KEY).await?)
        }
    }
}

/// Empties a datastore that cannot be set aside, once a snapshot has all of it. Until the mark goes, no server starts.
async fn clear(settings: &ServerSettings, member: &Member, prefixes: &[String]) -> Result<(), Cause> {
    if member.get(bootstrap::RESTORING_KEY).await?.is_none() {
        let name = Shelves::new(&settings.snapshots).save_on_disk(member, prefixes, "replaced").await?;
        info!(name, "saved a snapshot of what is being replaced");
        member.put_if(bootstrap::RESTORING_KEY, 0, Vec::new()).await?;
    }
    for prefix in prefixes {
        member.clear(prefix, bootstrap::RESTORING_KEY).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_restore_starts_beyond_what_followed_the_first() {
        let first = plan_revision(500, 1_800_000_000);
        assert!(plan_revision(500, 1_800_000_060) > first + 60 * 50_000);
        assert!(plan_revision(first, 0) > first, "without a clock");
        assert!(plan_revision(0, 10_000_000_000) < 1 << 53, "JSON's numbers hold it for centuries");
    }
}
