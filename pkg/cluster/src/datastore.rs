//! Opens the datastore, and serves it to the API server.

use coracle_config::Layout;
use coracle_endpoint::UnixEndpoint;
use coracle_host::files;
use coracle_server::{LeaderElection, Storage};
use coracle_store::{Options, Store};
use coracle_workflow::Cause;

use crate::parts::{Parts, StorageTasks};

/// Opening an existing datastore changes nothing in it.
pub async fn open(layout: &Layout, parts: &mut Parts) -> Result<Store, Cause> {
    parts.data_dir.ensure(layout)?;
    let path = layout.database();
    if !path.exists() {
        crate::bootstrap::check_is_new(layout)?;
    }
    path.parent().map(|dir| files::ensure_dir(dir, 0o700)).transpose()?;
    Ok(parts.store.insert(Store::open_sqlite(&path, Options::default()).await?).clone())
}

pub fn serve(layout: &Layout, store: Store, StorageTasks { tasks, stop }: &mut StorageTasks) -> Result<Storage, Cause> {
    let endpoint = UnixEndpoint::bind(&layout.datastore_socket())?;
    // Only one server can use a SQLite file, so there is nobody to elect.
    let storage = Storage { url: endpoint.url(), election: LeaderElection::Off };
    tasks.spawn("the storage endpoint", endpoint.serve(store.clone(), stop.clone()));
    let stop = stop.clone();
    tasks.spawn("the datastore", async move { store.run(stop).await });
    Ok(storage)
}
