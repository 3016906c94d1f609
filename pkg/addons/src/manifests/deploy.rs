//! Brings the cluster to what one file says.
//!
//! An Addon's `status.objects` lists what the file may have created. An object is listed before it is applied, and until
//! it has been deleted, so that no crash leaves one behind. `status.format` is 1.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use coracle_api::{Api, Client, Events, Kind, Nodes, Object, ResourceExt, Subject, status_of, typed};
use coracle_host::files::At;
use coracle_workflow::{Cause, Report};
use kube::api::{ApiResource, DeleteParams, GroupVersionKind, Patch, PatchParams};
use kube::discovery::{self, Scope};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::parse::{Item, Reference, parse};
use super::scan::{Order, Source};

pub const WAITING: &str = "the add-ons are waiting for a node to register";
const ADDON: Kind = Kind::new("k3s.cattle.io/v1", "Addon", "addons");
const NAMESPACE: &str = "kube-system";
const MANAGER: &str = "coracle-addons";
const MAX_FILE_BYTES: u64 = 32 << 20;
const DEADLINE: Duration = Duration::from_secs(600);
/// The time for an object that has left one file to turn up in another.
const SETTLE: Duration = Duration::from_secs(2);

pub struct Deployer {
    pub client: Client,
    pub events: Events,
    pub nodes: Nodes,
    pub turns: Semaphore,
}

/// The reasons are k3s's.
struct Failure {
    reason: &'static str,
    message: String,
    /// Only another file can mend it.
    is_final: bool,
}

impl<E: Into<Cause>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { reason: "ApplyManifestFailed", message: Report(&*error.into()).to_string(), is_final: false }
    }
}

fn listed(addon: &Object) -> BTreeSet<Reference> {
    typed(&addon.data["status"]["objects"])
}

fn load(source: &Source) -> Result<(Vec<Item>, String), Failure> {
    let (path, mut bytes) = (&source.path, Vec::new());
    let broken = |message| Failure {
        reason: "ParseManifestFailed",
        message: format!("{}: {message}", path.display()),
        is_final: true,
    };
    if let Order::Clash(other) = &source.order {
        return Err(broken(format!("{} has the same name up to its first dot; rename one", other.display())));
    }
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.at("read", path)? as u64 > MAX_FILE_BYTES {
        return Err(broken(format!("it is larger than {} MiB; split it", MAX_FILE_BYTES >> 20)));
    }
    Ok((parse(&bytes).map_err(|fault| broken(fault.to_string()))?, coracle_pki::sha256_hex(&bytes)))
}

/// What the API server has said about kinds during one attempt.
struct Kinds<'a>(&'a Client, BTreeMap<(String, String), (ApiResource, Scope)>);

impl Kinds<'_> {
    /// With `any_version`, the version that the server prefers will do. `None` if there is no such kind.
    async fn api(&mut self, reference: &Reference, any_version: bool) -> kube::Result<Option<(Api<Object>, Scope)>> {
        let (key, version) =
            ((reference.api_version.clone(), reference.kind.clone()), reference.api_version.rsplit('/').next());
        if !self.1.contains_key(&key) {
            let found = match any_version {
                true => discovery::group(self.0, reference.group()).await.map(|group| {
                    let versions = Vec::from_iter(group.versions());
                    versions
                        .into_iter()
                        .flat_map(|it| group.versioned_resources(it))
                        .find(|(it, _)| it.kind == reference.kind)
                }),
                false => {
                    let kind = GroupVersionKind::gvk(reference.group(), version.unwrap_or_default(), &reference.kind);
                    discovery::pinned_kind(self.0, &kind).await.map(Some)
                }
            };
            match found {
                Ok(Some((resource, abilities))) => _ = self.1.insert(key.clone(), (resource, abilities.scope)),
                Err(error) if !matches!(error, kube::Error::Discovery(_)) && status_of(&error) != Some(404) => {
                    return Err(error);
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(match &self.1[&key] {
            (resource, Scope::Cluster) => (Api::all_with(self.0.clone(), resource), Scope::Cluster),
            (resource, _) => (Api::namespaced_with(self.0.clone(), &reference.namespace, resource), Scope::Namespaced),
        }))
    }

    /// Gives the object's UID.
    async fn apply(&mut self, Item { reference, object, .. }: &Item) -> Result<Option<String>, String> {
        let unknown = || format!("the cluster has no such kind in {}; install its definition", reference.api_version);
        let (api, _) = self.api(reference, false).await.map_err(|error| error.to_string())?.ok_or_else(unknown)?;
        match api.patch(&reference.name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object)).await {
            Ok(applied) => Ok(applied.uid()),
            // The API server quotes a value that it cannot read.
            Err(kube::Error::Api(status)) if reference.kind == "Secret" && [400, 500].contains(&status.code) => {
                Err("it has a field or a value of the wrong type; quote the values, and encode those in data"
                    .to_owned())
            }
            Err(kube::Error::Api(status)) => Err(status.message),
            Err(error) => Err(Report(&error).to_string()),
        }
    }
}

impl Deployer {
    pub fn has_node(&self) -> bool {
        self.nodes.borrow().as_ref().is_some_and(|nodes| !nodes.is_empty())
    }

    /// Tries until it succeeds, or cannot.
    pub async fn run(self: Arc<Self>, name: String, source: Source) {
        let mut told = String::new();
        for pause in crate::pauses() {
            let outcome = match source.order {
                Order::Remove => timeout(DEADLINE, self.remove(&name)).await.map_err(Failure::from).flatten(),
                _ => self.deploy(&name, &source).await,
            };
            let Err(Failure { reason, message, is_final }) = outcome else { return };
            let report = async {
                let addon = ADDON.api(&self.client, NAMESPACE).get(&name).await?;
                crate::record(&self.client, ADDON, &addon, crate::status(&addon, Some(false), reason, &message))
                    .await?;
                self.events.tell([Subject::of(&addon).warning(reason, &message)]).await;
                kube::Result::<()>::Ok(())
            };
            let is_reported = timeout(DEADLINE, report).await.is_ok_and(|outcome| outcome.is_ok());
            if (is_final || pause > SETTLE) && std::mem::replace(&mut told, message.clone()) != message {
                warn!(addon = name, error = message, "cannot deploy an add-on");
            }
            if is_final && is_reported {
                return;
            }
            sleep(pause).await;
        }
    }

    /// The kind is defined only once there is a file, since a definition costs the control plane memory.
    async fn ensure_addon(&self, name: &str, source: &Source) -> Result<Object, Cause> {
        let (addons, text) = (ADDON.api(&self.client, NAMESPACE), json!({ "type": "string" }));
        let fields = || json!({ "spec": { "source": source.path.to_string_lossy() } });
        if ADDON.apply(&self.client, NAMESPACE, name, fields()).await.is_err() {
            crate::define(
                &self.client,
                ADDON,
                json!({ "source": text, "checksum": text }),
                &[("Source", ".spec.source")],
            )
            .await?;
            ADDON.apply(&self.client, NAMESPACE, name, fields()).await?;
        }
        Ok(addons.get(name).await?)
    }

    async fn deploy(&self, name: &str, source: &Source) -> Result<(), Failure> {
        let addon = timeout(DEADLINE, self.ensure_addon(name, source)).await??;
        if !self.has_node() && addon.data["status"]["checksum"].is_null() {
            crate::record(&self.client, ADDON, &addon, crate::status(&addon, None, "Waiting", WAITING)).await?;
        }
        self.nodes.clone().wait_for(|nodes| nodes.as_ref().is_some_and(|nodes| !nodes.is_empty())).await.map(drop)?;
        let _turn = self.turns.acquire().await?;
        timeout(DEADLINE, self.apply(name, source)).await?
    }

    async fn apply(&self, name: &str, source: &Source) -> Result<(), Failure> {
        let ((items, checksum), addon) = (load(source)?, ADDON.api(&self.client, NAMESPACE).get(name).await?);
        let done = |addon: &Object, message: &str| crate::status(addon, Some(true), "AppliedManifest", message);
        if items.iter().any(Item::asks_for_once) && addon.data["status"]["checksum"].is_string() {
            let message = "deployed once; to deploy it again, delete this Addon and touch the file";
            crate::record(&self.client, ADDON, &addon, done(&addon, message)).await?;
            return Ok(());
        }
        let (before, wanted) = (listed(&addon), BTreeSet::from_iter(items.iter().map(|item| item.reference.clone())));
        crate::record(&self.client, ADDON, &addon, json!({ "format": 1, "objects": &before | &wanted })).await?;

        let (mut kinds, mut applied, mut failure) = (Kinds(&self.client, BTreeMap::new()), BTreeSet::new(), None);
        for item @ Item { line, reference: Reference { kind, name, .. }, .. } in &items {
            match kinds.apply(item).await {
                Ok(uid) => applied.extend(uid),
                Err(problem) => {
                    _ = failure
                        .get_or_insert(format!("{}: line {line}: {kind} {name}: {problem}", source.path.display()))
                }
            }
        }
        failure.map_or(Ok(()), Err)?;
        self.prune(name, &before - &wanted, &applied).await?;

        let message = format!("applied {} objects", wanted.len());
        let mut status = done(&addon, &message);
        (status["objects"], status["checksum"]) = (json!(wanted), Value::from(&*checksum));
        crate::record(&self.client, ADDON, &addon, status).await?;
        if addon.data["status"]["checksum"] != checksum {
            info!(addon = name, "deployed an add-on");
            self.events
                .tell([
                    Subject::of(&addon).news("AppliedManifest", format!("{message}, with the checksum {checksum:.12}"))
                ])
                .await;
        }
        Ok(())
    }

    /// Spares what another file lists, and what has just been `applied` under another version or spelling.
    async fn prune(&self, name: &str, left: BTreeSet<Reference>, applied: &BTreeSet<String>) -> kube::Result<()> {
        if left.is_empty() {
            return Ok(());
        }
        sleep(SETTLE).await;
        let addons = ADDON.list(&self.client).await?;
        let is_other = |addon: &&Object| addon.namespace().as_deref() == Some(NAMESPACE) && addon.name_any() != name;
        let others = Vec::from_iter(addons.iter().filter(is_other).flat_map(listed));
        let (mut left, mut kinds) = (Vec::from_iter(left), Kinds(&self.client, BTreeMap::new()));
        left.sort_by_key(|reference| std::cmp::Reverse(reference.rank()));
        for gone in left {
            let Some((api, scope)) = kinds.api(&gone, true).await? else { continue };
            let is_same = |other: &Reference| {
                (other.group(), &other.kind, &other.name) == (gone.group(), &gone.kind, &gone.name)
                    && (scope == Scope::Cluster || other.namespace == gone.namespace)
            };
            let is_ours =
                |found: &Object| found.managed_fields().iter().any(|entry| entry.manager.as_deref() == Some(MANAGER));
            let found = api.get_opt(&gone.name).await?.filter(is_ours).and_then(|found| found.uid());
            if found.is_some_and(|uid| !applied.contains(&uid)) && !others.iter().any(is_same) {
                api.delete(&gone.name, &DeleteParams::background()).await?;
            }
        }
        Ok(())
    }

    async fn remove(&self, name: &str) -> Result<(), Failure> {
        let addons = ADDON.api(&self.client, NAMESPACE);
        let addon = match addons.get(name).await {
            Err(error) if status_of(&error) == Some(404) => return Ok(()),
            found => found?,
        };
        self.events
            .tell([Subject::of(&addon).news("DeletingManifest", "it is disabled, so its objects are deleted")])
            .await;
        self.prune(name, listed(&addon), &BTreeSet::new()).await?;
        coracle_api::delete(&addons, name).await?;
        info!(addon = name, "removed a disabled add-on");
        Ok(())
    }
}
