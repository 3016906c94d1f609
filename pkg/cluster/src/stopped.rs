//! What an upgrade does to the SQLite file of a stopped server. A shared datastore is never touched.

use coracle_backup::Shelves;
use coracle_config::{Reset, ServerSettings};
use coracle_store::{Dsn, Options, Store};
use coracle_workflow::{Cause, Report};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::data_dir::DataDir;
use crate::datastore::Choice;
use crate::rebuild;

fn own_file(settings: &ServerSettings) -> Result<Option<Dsn>, Cause> {
    Ok(match Choice::plan(settings)? {
        Choice::Sql(dsn) if dsn.file().is_some() => Some(dsn),
        _ => None,
    })
}

/// Gives the snapshot's full name.
pub async fn save_snapshot(settings: &ServerSettings, name: &str) -> Result<Option<String>, Cause> {
    let (Some(dsn), mut data_dir) = (own_file(settings)?, DataDir::default()) else { return Ok(None) };
    data_dir.lock_if_present(&settings.layout)?;
    let (shelves, everything) = (Shelves::new(&settings.snapshots), [String::new()]);
    rebuild::with_store(&settings.layout, &dsn, async |_, member| {
        Ok(Some(shelves.save_on_disk(&member, &everything, name).await?))
    })
    .await
}

/// A file that this release can read is kept, with all that was written to it, and so is one that is only out of
/// reach for now. Any other is replaced by the snapshot.
pub async fn ensure_readable(settings: &ServerSettings, snapshot: &str, stop: CancellationToken) -> Result<(), Cause> {
    let (Some(dsn), mut data_dir) = (own_file(settings)?, DataDir::default()) else { return Ok(()) };
    data_dir.lock_if_present(&settings.layout)?;
    let reason = match Store::open(&dsn, Options::default()).await {
        Ok(store) => {
            let found = store.get(crate::bootstrap::KEY).await;
            store.close().await;
            let None = found? else { return Ok(()) };
            "it holds no cluster".to_owned()
        }
        Err(error) if error.is_about_contents() => Report(&error).to_string(),
        Err(error) => return Err(error.into()),
    };
    warn!(reason, snapshot, "the failed upgrade left a datastore that this release cannot read; restoring");
    coracle_host::files::ensure_absent(&settings.layout.reset_mark())?;
    drop(data_dir);
    crate::run_reset(settings, &Reset::Restore(snapshot.to_owned()), stop).await
}
