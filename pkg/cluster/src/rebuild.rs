//! Makes a datastore from a snapshot. A local one is built aside and then swapped in, and what it replaces is kept.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use coracle_backup::Snapshot;
use coracle_config::{Layout, ServerSettings};
use coracle_etcd::{Home, Member, Record, Staging};
use coracle_host::files::{self, At};
use coracle_pki::OffsetDateTime;
use coracle_store::{Dsn, Options, Store};
use coracle_workflow::{Cause, keep_history_in, step};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::parts::Parts;
use crate::preflight::Checked;
use crate::{Error, bootstrap, children, datastore, managed, node_name};

/// Runs `work` on a store through etcd's API, and closes the store.
pub async fn with_store<T>(
    layout: &Layout,
    dsn: &Dsn,
    work: impl AsyncFnOnce(&Store, Member) -> Result<T, Cause>,
) -> Result<T, Cause> {
    let (store, stop) = (Store::open(dsn, Options::default()).await?, CancellationToken::new());
    let (endpoint, target) = datastore::bind_endpoint(layout)?;
    let working = async {
        let _stop = stop.drop_guard_ref();
        work(&store, target.reach(&target.endpoints[0]).await?).await
    };
    let (outcome, served) = tokio::join!(working, endpoint.serve(store.clone(), stop.clone()));
    store.close().await;
    served?;
    outcome
}

/// A snapshot of everything, in a file that has no name once it is open.
pub async fn dump_aside(layout: &Layout, member: &Member) -> Result<Snapshot, Cause> {
    let path = layout.databases().join("transfer");
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path).at("write", &path)?;
    let dumped = coracle_backup::dump(member, &[String::new()], file, &path).await.and_then(|()| Snapshot::open(&path));
    files::ensure_absent(&path)?;
    Ok(dumped?)
}

fn sqlite_files(database: &Path) -> impl Iterator<Item = PathBuf> {
    // The file goes before its log, so that it is never served without it.
    ["", "-wal", "-shm", ".lock", ".reserve"]
        .into_iter()
        .map(|suffix| PathBuf::from(format!("{}{suffix}", database.display())))
}

fn make_shelf(dir: &Path, label: &str) -> Result<PathBuf, Cause> {
    let shelf =
        dir.join(format!("{label}-{}-{}", OffsetDateTime::now_utc().unix_timestamp(), coracle_pki::random_hex::<2>()?));
    files::ensure_dir(&shelf, 0o700)?;
    info!(kept_in = %shelf.display(), "setting the old datastore aside");
    Ok(shelf)
}

/// Moves those of `paths` that exist into a new folder beside them.
fn set_aside(paths: impl Iterator<Item = PathBuf>, label: &str) -> Result<(), Cause> {
    let found: Vec<PathBuf> = paths.filter(|path| path.exists()).collect();
    let Some(dir) = found.first().and_then(|path| path.parent()) else { return Ok(()) };
    let kept = make_shelf(dir, label)?;
    for path in &found {
        fs::rename(path, kept.join(path.file_name().unwrap_or_default())).at("set aside", path)?;
    }
    Ok(files::sync_dir(&kept).and(files::sync_dir(dir))?)
}

/// Once etcd has the cluster, a start without it must not find an old one.
pub fn retire_sqlite(layout: &Layout) -> Result<(), Cause> {
    set_aside(sqlite_files(&layout.database()), "sqlite")
}

/// A reset reads the folder that it replaces, so there must be one at every moment.
fn swap_in_etcd(new: &Path, layout: &Layout) -> Result<(), Cause> {
    if !layout.etcd().exists() {
        return Ok(files::rename(new, &layout.etcd())?);
    }
    let kept = make_shelf(&layout.databases(), "replaced")?.join("etcd");
    files::rename(new, &kept)?;
    Ok(files::exchange(&kept, &layout.etcd())?)
}

/// The new member's first revision is after `revision`.
pub async fn into_etcd(
    settings: &ServerSettings,
    checked: &Checked,
    parts: &mut Parts,
    snapshot: &mut Snapshot,
    revision: i64,
) -> Result<(), Cause> {
    let (layout, children) = (&settings.layout, children::ensure(settings, checked, parts).await?);
    let (staging, record) = (
        Staging::new(Home(layout.databases().join("etcd.new")), children.tools())?,
        Record::new(&node_name::of_server(settings)?)?,
    );
    let member = step("creating an empty etcd", staging.create(&record, checked.etcd_address(), revision)).await?;
    step("loading the data", coracle_backup::load(snapshot, &member)).await?;
    drop(member);
    let home = staging.finish().await?;
    managed::save_bootstrap_copy(&home, &snapshot.find(bootstrap::KEY)?.ok_or(Error::NoClusterInSnapshot)?)?;
    home.save_record(&record)?;
    swap_in_etcd(&home.0, layout)
}

/// The new file's first revision is after `revision`.
pub async fn into_sqlite(layout: &Layout, place: &Path, snapshot: &mut Snapshot, revision: i64) -> Result<(), Cause> {
    let new = place.with_added_extension("new");
    place.parent().map(|dir| files::ensure_dir(dir, 0o700)).transpose()?;
    sqlite_files(&new).try_for_each(|path| files::ensure_absent(&path))?;
    with_store(layout, &Dsn::sqlite(new.clone()), async |store, member| {
        store.jump_to(revision).await?;
        load_with_upkeep(store, snapshot, &member).await?;
        // This leaves nothing in the log, which does not move along.
        Ok(store.defragment().await?)
    })
    .await?;
    set_aside(sqlite_files(place), "replaced")?;
    files::rename(&new, place)?;
    Ok(sqlite_files(&new).try_for_each(|path| files::ensure_absent(&path))?)
}

/// The compaction at its end waits for the collection.
pub async fn load_with_upkeep(store: &Store, snapshot: &mut Snapshot, member: &Member) -> Result<(), Cause> {
    tokio::select! {
        loaded = step("loading the data", coracle_backup::load(snapshot, member)) => Ok(loaded?),
        Err(error) = store.run(CancellationToken::new()) => Err(error.into()),
    }
}

/// Every object keeps its contents, and gets a resource version after all that it had in SQLite.
pub async fn migrate(settings: &ServerSettings, checked: &Checked, parts: &mut Parts) -> Result<(), Cause> {
    let layout = &settings.layout;
    let mut snapshot = with_store(layout, &Dsn::sqlite(layout.database()), async |_, member| {
        let (sealed, _) = member.get(bootstrap::KEY).await?.ok_or_else(|| Error::LostDatastore(layout.database()))?;
        bootstrap::unseal(
            &sealed,
            &bootstrap::load_token(settings)?.ok_or_else(|| Error::NoToken(layout.token()))?,
            settings,
        )?;
        keep_history_in(layout.history());
        dump_aside(layout, &member).await
    })
    .await?;
    let revision = snapshot.header.revision + 1;
    into_etcd(settings, checked, parts, &mut snapshot, revision).await
}
