//! How Coracle's own code talks to the Kubernetes API: clients, health probes and reconcile loops.
//!
//! Invariant: this crate does not know which objects Coracle keeps.

mod client;
mod controller;
mod events;
mod lease;
mod mirror;
mod nodes;
mod objects;

use std::fmt::Debug;
use std::time::Duration;

pub use client::{Probe, connect, connect_with, get_text, post_json};
pub use controller::{Controller, Pass, persist};
use coracle_workflow::{Cause, Report};
pub use events::{Events, Notice, Subject};
use futures::StreamExt;
use kube::Resource;
pub use kube::api::ListParams;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::utils::Backoff;
use kube::runtime::{WatchStreamExt, watcher};
pub use kube::{Api, Client, ResourceExt};
pub use lease::exclusively;
pub use mirror::{Mirror, Scope, Table};
pub use nodes::{NodeView, Nodes, mirror_nodes, patch_node, patch_node_status, reconcile_nodes};
pub use objects::{
    Key, Kind, Object, Ports, annotation, created, held_ports, is_ours_alone, items, key, ports, published_addresses,
    secret_data, text, typed,
};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

const FIELD_MANAGER: &str = "coracle";
const RETRY: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(10));
const RECONCILE_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use a kubeconfig")]
    Kubeconfig(#[from] kube::config::KubeconfigError),
    #[error(transparent)]
    Pki(#[from] coracle_pki::Error),
    #[error("cannot make an API client")]
    Client(#[source] Cause),
    #[error("cannot apply {kind} {name}")]
    Apply { kind: String, name: String, source: Box<kube::Error> },
}

/// Applies `object` on the server side, taking over the fields that it sets.
pub async fn apply<K>(api: &Api<K>, object: &serde_json::Value) -> Result<(), Error>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let (kind, name) = (text(&object["kind"]).to_owned(), text(&object["metadata"]["name"]).to_owned());
    let applied = api.patch(&name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(object)).await;
    applied.map(drop).map_err(|error| Error::Apply { kind, name, source: error.into() })
}

/// `None` if the API server gave no answer.
pub fn status_of(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error { Some(status.code) } else { None }
}

/// An error in the form that Kubernetes's clients show.
pub fn failure(status: http::StatusCode, message: &str) -> serde_json::Value {
    let reason = status.canonical_reason().unwrap_or_default().replace(' ', "");
    serde_json::json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": status.as_u16(), "reason": reason, "message": message,
    })
}

/// The objects that a field selector picks.
pub async fn list_with<K: Clone + DeserializeOwned + Debug>(api: &Api<K>, fields: &str) -> kube::Result<Vec<K>> {
    Ok(api.list(&ListParams::default().fields(fields)).await?.items)
}

/// `None` if there is one by that name already.
pub async fn create<K>(api: &Api<K>, object: &K) -> kube::Result<Option<K>>
where
    K: Clone + DeserializeOwned + serde::Serialize + Debug,
{
    match api.create(&Default::default(), object).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Sends a JSON merge patch. `None` if there is no such object.
pub async fn merge<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    name: &str,
    patch: &serde_json::Value,
) -> kube::Result<Option<K>> {
    match api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub async fn list_labelled<K: Clone + DeserializeOwned + Debug>(api: &Api<K>, label: &str) -> kube::Result<Vec<K>> {
    Ok(api.list(&ListParams::default().labels(label)).await?.items)
}

/// It is no error if there is no such object.
pub async fn delete<K: Clone + DeserializeOwned + Debug>(api: &Api<K>, name: &str) -> kube::Result<()> {
    match api.delete(name, &DeleteParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Fails if the object has changed since `version`, or is gone.
pub async fn delete_unchanged<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    name: &str,
    version: &str,
) -> kube::Result<()> {
    let unchanged = Preconditions { resource_version: Some(version.to_owned()), uid: None };
    api.delete(name, &DeleteParams::default().preconditions(unchanged)).await.map(drop)
}

/// Doubles from the shortest pause to the longest.
struct Pauses(Duration);

impl Iterator for Pauses {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        self.0 = (self.0 * 2).clamp(RETRY.0, RETRY.1);
        Some(self.0)
    }
}

impl Backoff for Pauses {
    fn reset(&mut self) {
        self.0 = Duration::ZERO;
    }
}

/// Calls `reconcile` whenever `view` of the object called `name` changes, the first time included, and again after
/// each failure. `view` gets `None` while there is no such object. Runs until it is dropped.
pub async fn follow<K, V, F>(
    api: Api<K>,
    name: &str,
    view: impl Fn(Option<&K>) -> V,
    reconcile: impl Fn(V) -> F,
) -> std::convert::Infallible
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    V: Clone + PartialEq,
    F: Future<Output = Result<(), Cause>>,
{
    let (publish, mut latest) = tokio::sync::watch::channel(None);
    let observe = async {
        let selector = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let mut events = std::pin::pin!(watcher(api, selector).backoff(Pauses(Duration::ZERO)));
        let mut listed = None;
        while let Some(event) = events.next().await {
            let object = match event {
                Ok(watcher::Event::Apply(object)) => Some(object),
                Ok(watcher::Event::Delete(_)) => None,
                Ok(watcher::Event::InitDone) => listed.take(),
                Ok(watcher::Event::InitApply(object)) => {
                    listed = Some(object);
                    continue;
                }
                Ok(watcher::Event::Init) => {
                    listed = None;
                    continue;
                }
                // The supervisor reports an API server that is down.
                Err(error) => {
                    debug!(name, %error, "watch failed");
                    continue;
                }
            };
            let seen = Some(view(object.as_ref()));
            publish.send_if_modified(|current| std::mem::replace(current, seen.clone()) != seen);
        }
    };
    let act = async {
        while latest.changed().await.is_ok() {
            for (attempt, pause) in Pauses(Duration::ZERO).enumerate() {
                let Some(seen) = latest.borrow_and_update().clone() else { break };
                let outcome = timeout(RECONCILE_DEADLINE, reconcile(seen)).await.map_err(Cause::from).flatten();
                let Err(error) = outcome else { break };
                // One failure is usually a race with a component that is starting.
                if attempt >= 4 && attempt.is_power_of_two() {
                    warn!(name, error = %Report(&*error), "cannot bring an object up to date; retrying");
                }
                sleep(pause).await;
            }
        }
    };
    tokio::join!(observe, act);
    std::future::pending().await
}
