//! How a server starts and stops. [`start::start`] is the sequence, top to bottom.
//!
//! Invariant: nothing is written before the settings, the machine, the port and the token have been checked. This crate
//! only puts the others in order.

mod bootstrap;
mod children;
mod data_dir;
mod datastore;
mod local_node;
mod parts;
mod preflight;
mod ranges;
mod start;

use std::path::PathBuf;

use coracle_config::{Origin, ServerSettings};
use coracle_workflow::StepError;
pub use preflight::dry_run;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::parts::Parts;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("another server is running with the data dir {0}; stop it first, or choose another with --data-dir")]
    DataDirInUse(PathBuf),
    #[error(
        "the token from {given_by} is not this cluster's; nothing was changed. \
         Give the token that the cluster was created with, which its first server wrote to {token_file}"
    )]
    WrongToken { given_by: String, token_file: PathBuf },
    #[error("the token from {0} names another cluster's CA; give only its password, which follows the last colon")]
    ForeignToken(Origin),
    #[error(
        "the datastore holds a cluster, but {0} is missing or empty; \
         restore that file, or give the cluster's token with --token"
    )]
    NoToken(PathBuf),
    #[error(
        "this server has held a cluster, but its datastore is missing or empty; \
         restore or mount it, or remove {0} to start a new, empty cluster"
    )]
    LostDatastore(PathBuf),
    #[error(
        "the cluster was created with cluster-cidr {pods} and service-cidr {services}, and its nodes and Services hold \
         addresses from them; keep those settings, or start a new cluster in another data dir"
    )]
    RangesChanged { pods: String, services: String },
    #[error("{what} ({reason}); see the logs in {logs}")]
    TimedOut { what: &'static str, reason: String, logs: PathBuf },
}

/// Runs a server until `stop` is cancelled or a part of it fails, and then stops it in order. Pods keep running.
/// `ready` is called once the cluster can be used. The future must not be dropped early.
pub async fn run(settings: &ServerSettings, ready: impl FnOnce(), stop: CancellationToken) -> Result<(), StepError> {
    let (mut parts, mut failures) = Parts::new();
    let serve = async {
        start::start(settings, &mut parts).await?;
        ready();
        std::future::pending().await
    };
    let outcome = tokio::select! {
        () = stop.cancelled() => {
            info!("stopping");
            Ok(())
        }
        Some(failure) = failures.recv() => Err(failure),
        failed = serve => failed,
    };
    parts.stop().await;
    outcome
}
