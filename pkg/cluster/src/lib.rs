//! How servers and agents start and stop, and how a cluster is reset. [`start::start`] is a server's sequence.
//!
//! Invariant: nothing is written before the settings, the machine, the port and the token have been checked. This crate
//! only puts the others in order.

mod agent;
mod agreement;
mod bootstrap;
pub mod certificates;
mod children;
pub mod commands;
mod data_dir;
mod datastore;
pub mod encryption;
mod features;
mod leave;
mod local_node;
mod managed;
mod metrics;
mod node_name;
mod node_start;
mod nodes;
mod parts;
mod preflight;
mod ranges;
mod rebuild;
mod remote_api;
mod renewal;
mod reset;
mod start;
pub mod status;
pub mod stopped;
mod vault;

use std::path::PathBuf;
use std::sync::Arc;

use coracle_config::{AgentSettings, Layout, Origin, Reset, ServerSettings};
use coracle_service::Control;
use coracle_workflow::{Cause, job};
pub use leave::leave;
pub use nodes::MEMBER_FINALIZER;
pub use preflight::dry_run;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::parts::Parts;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(
        "another server or agent is running with the data dir {0}; stop it first, or choose another with --data-dir"
    )]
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
    #[error("this needs the server token; give the contents of a server's server/token with --token-file")]
    NoServerToken,
    #[error(
        "the agent token is the same as the server token, so agents could fetch the CA keys; choose another, or none"
    )]
    SameTokens,
    #[error(
        "this server has a cluster of its own in {0}; remove --server, or to give that cluster up, move the file away"
    )]
    HasOwnCluster(PathBuf),
    #[error("this server is an etcd member; delete its Node, and remove {0}, before you add --disable-etcd")]
    StillMember(PathBuf),
    #[error("a restore into this datastore was cut short; run it again")]
    HalfRestored,
    #[error("the snapshot holds no cluster; use another")]
    NoClusterInSnapshot,
    #[error("this server has no etcd data to go on from; add --cluster-reset-restore-path to restore a snapshot")]
    NothingToReset,
    #[error("the cluster has just been reset; start without --cluster-reset, or to reset it again, remove {0}")]
    ResetTwice(PathBuf),
    #[error(
        "that etcd would give out revisions that the cluster has used; \
         make it anew with `etcdutl snapshot restore --bump-revision {0} --mark-compacted`"
    )]
    EtcdIsBehind(i64),
    #[error(
        "no server has run from {0}, or it cannot be read; run this on a server, as its user and with its --data-dir"
    )]
    NoServerHere(PathBuf),
    #[error("no server or agent has run from {0}, or it cannot be read; run this as its user, and with its --data-dir")]
    NothingHere(PathBuf),
    #[error("the server is not running, or its datastore is down; start it first ({0})")]
    NotServing(String),
    #[error("this server runs no etcd of its own; start it with --cluster-init for that")]
    NoEtcd,
    #[error("{what} ({reason}); see the logs in {logs}")]
    TimedOut { what: &'static str, reason: String, logs: PathBuf },
}

/// Runs a server until `control` stops it or a part of it fails, and then stops it in order. Pods keep running.
/// `ready` is called once the cluster can be used. The future must not be dropped early.
pub async fn run_server(settings: &ServerSettings, ready: impl FnOnce(), control: Arc<Control>) -> Result<(), Cause> {
    let start = async |parts: &mut Parts| job("starting the server", start::start(settings, parts)).await;
    serve(&settings.layout, start, ready, control).await
}

/// Like [`run_server`].
pub async fn run_agent(settings: &AgentSettings, ready: impl FnOnce(), control: Arc<Control>) -> Result<(), Cause> {
    let start = async |parts: &mut Parts| job("starting the agent", agent::start(settings, parts)).await;
    serve(&settings.layout, start, ready, control).await
}

async fn serve(
    layout: &Layout,
    start: impl AsyncFnOnce(&mut Parts) -> Result<(), Cause>,
    ready: impl FnOnce(),
    control: Arc<Control>,
) -> Result<(), Cause> {
    let work = async |parts: &mut Parts| {
        parts.control = Some(control.clone());
        start(parts).await?;
        parts.front.spawn("removing old programs", children::prune(layout.bundles()));
        control.set_ready();
        ready();
        std::future::pending().await
    };
    supervise(work, control.stop.clone()).await.map(drop)
}

/// The server must be stopped. If this is interrupted, it can be run again.
pub async fn run_reset(settings: &ServerSettings, reset: &Reset, stop: CancellationToken) -> Result<(), Cause> {
    let work = async |parts: &mut Parts| job("resetting the cluster", reset::run(settings, reset, parts)).await;
    supervise(work, stop).await?.ok_or_else(|| "the reset was interrupted; run it again".into())
}

/// `None` if it was stopped first.
async fn supervise(
    work: impl AsyncFnOnce(&mut Parts) -> Result<(), Cause>,
    stop: CancellationToken,
) -> Result<Option<()>, Cause> {
    let (mut parts, mut failures) = Parts::new();
    let outcome = tokio::select! {
        () = stop.cancelled() => {
            info!("stopping");
            Ok(None)
        }
        Some(failure) = failures.recv() => Err(failure.into()),
        outcome = Box::pin(work(&mut parts)) => outcome.map(Some),
    };
    parts.stop().await;
    outcome
}
