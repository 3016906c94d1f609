//! The settings that all servers must share. Format 1 of `/coracle/settings` is [`Stored`].

use coracle_config::ServerSettings;
use coracle_join::protocol::Shared;
use coracle_workflow::Cause;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::datastore::Datastore;

const KEY: &[u8] = b"/coracle/settings";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    settings: Shared,
}

/// A newcomer must agree with the cluster. A server that has been part of it may change them, as one must be first.
pub async fn ensure(settings: &ServerSettings, datastore: &Datastore) -> Result<(), Cause> {
    let own = Shared::of(settings);
    let stored = datastore.get(KEY).await?.map(|(json, _)| serde_json::from_slice::<Stored>(&json)).transpose()?;
    let verdict = stored.map_or(Ok(()), |stored| stored.settings.admits(&own));
    // Until there is bootstrap data there is no cluster, only a first start that was cut short.
    if !settings.layout.bootstrapped_mark().exists() && datastore.get(crate::bootstrap::KEY).await?.is_some() {
        verdict.clone()?;
    }
    crate::ranges::ensure_unchanged(&settings.network, datastore).await?;
    if let Err(difference) = verdict {
        warn!("this server changes the cluster's settings: {difference}, and then restart the agents");
    }
    let json = serde_json::to_vec(&Stored { format: FORMAT, settings: own })?;
    datastore.update(KEY, |_| Ok(Some(json.clone()))).await
}
