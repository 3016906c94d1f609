//! Which servers are alive, and so belong behind the `kubernetes` Service.
//!
//! Each server renews a Lease that holds its address, and deletes any that it has seen stand still. No two clocks are
//! compared, and since the list of Leases is the only truth, all servers publish the same endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use coracle_api::{Api, Client, apply};
use coracle_workflow::{Cause, Report};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use crate::objects::ensure_api_endpoints;

const LABEL: &str = "coracle.io/server";
const INTERVAL: Duration = Duration::from_secs(3);
/// Counted in our own successful passes, so that an outage which stops everybody drops nobody.
const MISSED_PASSES: u32 = 4;

/// For each Lease, its version and the passes for which that has stood.
type Seen = BTreeMap<String, (String, u32)>;

fn observe(before: &Seen, versions: impl Iterator<Item = (String, String)>) -> Seen {
    let age = |(name, version): (String, String)| {
        let passes = before.get(&name).filter(|(old, _)| *old == version).map_or(0, |(_, passes)| passes + 1);
        (name, (version, passes))
    };
    versions.map(age).collect()
}

/// Runs until it is dropped.
pub async fn keep_shared_api_endpoints(
    client: Client,
    listener: SocketAddr,
    servers: watch::Sender<Vec<String>>,
) -> Infallible {
    let mut seen = Seen::new();
    loop {
        if let Err(error) =
            timeout(INTERVAL * 5, pass(&client, listener, &mut seen, &servers)).await.map_err(Cause::from).flatten()
        {
            // The supervisor and the datastore report the usual causes.
            debug!(error = %Report(&*error), "cannot publish the servers' addresses");
        }
        sleep(INTERVAL).await;
    }
}

async fn pass(
    client: &Client,
    listener: SocketAddr,
    seen: &mut Seen,
    servers: &watch::Sender<Vec<String>>,
) -> Result<(), Cause> {
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-system");
    let name = format!("coracle-server-{}", &coracle_pki::sha256_hex(listener.to_string().as_bytes())[..16]);
    let own = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": { "name": name, "labels": { LABEL: "true" } },
        "spec": { "holderIdentity": listener, "renewTime": MicroTime(Timestamp::now()) },
    });
    apply(&leases, &own).await?;

    let all = coracle_api::list_labelled(&leases, LABEL).await?;
    *seen = observe(
        seen,
        all.iter().filter_map(|lease| lease.metadata.name.clone().zip(lease.metadata.resource_version.clone())),
    );
    let mut alive = BTreeSet::new();
    for lease in all {
        let (name, address) =
            (lease.metadata.name.unwrap_or_default(), lease.spec.and_then(|spec| spec.holder_identity));
        match seen.get(&name) {
            Some((version, MISSED_PASSES..)) => {
                coracle_api::delete_unchanged(&leases, &name, version).await?;
                info!(address, "a server has gone silent, and no longer gets API requests");
            }
            _ => alive.extend(address.and_then(|address| address.parse::<SocketAddr>().ok())),
        }
    }
    let addresses: Vec<String> = alive.iter().map(ToString::to_string).collect();
    servers.send_if_modified(|known| std::mem::replace(known, addresses) != *known);
    Ok(ensure_api_endpoints(client, &alive).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lease_that_stands_still_grows_old() {
        let pass = |seen: &Seen, live: &str| {
            observe(seen, [("dead", "1"), ("live", live)].into_iter().map(|(a, b)| (a.into(), b.into())))
        };
        let seen = pass(&pass(&pass(&Seen::new(), "2"), "2"), "3");
        assert_eq!((seen["dead"].1, seen["live"].1), (2, 0));
    }
}
