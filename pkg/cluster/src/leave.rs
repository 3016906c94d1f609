//! Takes this machine out of its cluster.

use std::time::Duration;

use coracle_api::Api;
use coracle_config::Layout;
use coracle_etcd::Home;
use coracle_join::Applicant;
use coracle_pki::Kubeconfig;
use coracle_workflow::{Cause, wait_for};
use k8s_openapi::api::core::v1::Node;

use crate::encryption::Encryption;
use crate::{agent, commands, node_name};

const PATIENCE: Duration = Duration::from_secs(60);

/// Deletes its Node and removes its etcd member. If that would cost the quorum, nothing changes.
pub async fn leave(layout: &Layout) -> Result<(), Cause> {
    let claim = node_name::load_claim(layout)?;
    if !layout.server().exists() {
        let Some(claim) = claim else { return Ok(()) };
        let (applicant, servers) = (Applicant::ensure(&layout.agent(), claim)?, agent::load_servers(layout)?);
        let attempts = Vec::from_iter(servers.iter().map(|address| Box::pin(applicant.leave(address))));
        return if attempts.is_empty() { Ok(()) } else { Ok(futures::future::select_ok(attempts).await.map(drop)?) };
    }
    // A cluster that lives on this machine alone goes with it.
    let record = Home(layout.etcd()).load_record()?;
    if layout.database().exists()
        || !layout.bootstrapped_mark().exists()
        || record.as_ref().is_some_and(|found| found.peers.is_empty())
    {
        return Ok(());
    }
    let root = commands::source(layout).await?.target;
    if let Some(record) = &record {
        let all = commands::members(layout).await?;
        all.iter()
            .find(|(seat, _)| seat.name == record.name)
            .map(|(own, _)| coracle_etcd::plan_removal(&all, own))
            .transpose()?;
    }
    let node = claim.map(|claim| claim.name);
    let own = node
        .clone()
        .or(record.as_ref().map(|record| record.node().to_owned()))
        .unwrap_or_else(coracle_host::kernel::hostname);
    let encryption = Encryption::connect(layout).await.ok();
    if let Some((name, login)) = node.zip(Kubeconfig::load(&layout.credentials(), "coracle")) {
        coracle_api::delete(&Api::<Node>::all(coracle_api::connect(&login).await?), &name).await?;
    }
    let Some(record) = record else {
        return if let Some(encryption) = encryption { encryption.forget(&own).await } else { Ok(()) };
    };
    let others = root.at(record.peers.clone());
    let remove = || async { coracle_etcd::remove_node(&others, &own).await.map_err(|error| error.to_string()) };
    wait_for("the member's removal", PATIENCE, remove).await?;
    let Some(encryption) = encryption else { return Ok(()) };
    encryption.through(others.connect(PATIENCE).await?).forget(&own).await
}
