//! Work that only one server may do at a time.

use std::time::Duration;

use coracle_workflow::Cause;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::{Kind, Object, text};

const LEASE: Kind = Kind::new("coordination.k8s.io/v1", "Lease", "leases");
const NAMESPACE: &str = "kube-system";
const RENEWAL: Duration = Duration::from_secs(10);
/// A rival goes by its own clock: it takes over a Lease that it has seen unchanged for this long.
const LAPSE: Duration = Duration::from_secs(45);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// Writes the Lease if it is still at `version`, and gives its next version.
async fn renew(api: &Api<Object>, name: &str, holder: &str, version: &str) -> Result<String, Cause> {
    // The annotation makes it a change, without which the version would stay.
    let metadata = json!({ "resourceVersion": version, "annotations": { "coracle.io/follows": version } });
    let patch = json!({ "metadata": metadata, "spec": { "holderIdentity": holder } });
    let renewed = timeout(RENEWAL, crate::merge(api, name, &patch)).await??;
    Ok(renewed.and_then(|lease| lease.resource_version()).ok_or("its Lease was deleted")?)
}

/// Waits for as long as another holder lives, and then runs `work`, which is cancelled if the Lease is lost.
/// After a cancellation, the same `holder` gets the Lease again at once.
pub async fn exclusively<T>(
    client: &Client,
    name: &str,
    holder: &str,
    work: impl Future<Output = T>,
) -> Result<T, Cause> {
    let (api, mut seen) = (LEASE.api(client, NAMESPACE), (String::new(), Instant::now()));
    let mut version = loop {
        let Some(lease) = api.get_opt(name).await? else {
            LEASE.create(client, NAMESPACE, name, json!({ "spec": { "holderIdentity": holder } })).await?;
            continue;
        };
        let version = lease.resource_version().unwrap_or_default();
        if version != seen.0 {
            seen = (version, Instant::now());
        }
        if text(&lease.data["spec"]["holderIdentity"]) == holder || seen.1.elapsed() >= LAPSE {
            break renew(&api, name, holder, &seen.0).await?;
        }
        sleep(LOOK_AGAIN).await;
    };
    let keep = async {
        loop {
            sleep(RENEWAL).await;
            match renew(&api, name, holder, &version).await {
                Ok(next) => version = next,
                Err(error) => return error,
            }
        }
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        error = keep => return Err(error),
    };
    // One that stays only makes a rival wait.
    let _ = timeout(RENEWAL, crate::delete_unchanged(&api, name, &version)).await;
    Ok(outcome)
}
