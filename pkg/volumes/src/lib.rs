//! The StorageClass `local-path`: each volume is a folder on the node where its first pod runs.
//!
//! A server orders the folder, the node reports it, and only then is there a PersistentVolume. Removal goes the same way.
//!
//! Invariant: a node removes only a volume's own folder, in a folder that it has marked, and never across a mount.

mod folders;
mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use coracle_api::{Client, Controller, Kind, Mirror, Pass, Scope};
use coracle_feed::{Feed, Inbox, Reporter, Slot, Topic};
use coracle_workflow::Cause;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::plan::{Action, Claim, Class, Volume};

/// k3s's, so that the classes that its users have written keep working.
const PROVISIONER: &str = "rancher.io/local-path";
const FINALIZER: &str = "coracle.io/local-path";
const CLASS_NAME: &str = "local-path";
const CLASS: Kind = Kind::new("storage.k8s.io/v1", "StorageClass", "storageclasses");
const CLAIM: Kind = Kind::new("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
const VOLUME: Kind = Kind::new("v1", "PersistentVolume", "persistentvolumes");

const ORDERS: Topic<Orders> = Topic::new("volumes");
const OUTCOMES: Slot<Outcomes> = Slot::new("coracle.io/volumes");
/// A node works through more than this many orders of a kind in batches, since its report must fit in an annotation.
const BATCH: usize = 64;
const RETRY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Orders {
    /// `None` is the node's own choice.
    root: Option<PathBuf>,
    /// Names of folders.
    make: BTreeSet<String>,
    /// Full paths.
    remove: BTreeSet<String>,
}

/// For each order, the folder's path, or why it failed.
type Outcomes = BTreeMap<String, Result<PathBuf, String>>;

struct Provisioner {
    feed: Feed,
    root: Option<PathBuf>,
    claims: Mirror<Claim>,
    classes: Mirror<Class>,
    volumes: Mirror<Volume>,
}

impl Pass for Provisioner {
    async fn pass(&mut self, controller: &Controller) -> Result<(), Cause> {
        let (claims, volumes, client) = (self.claims.read().await, self.volumes.read().await, &controller.client);
        let classes = self.classes.read_if(!claims.is_empty()).await;
        let mut plan = plan::plan(&claims, &classes, &volumes, &controller.nodes().await);
        plan.orders.values_mut().for_each(|orders| orders.root.clone_from(&self.root));
        self.feed.publish(&ORDERS, &Orders::default(), &plan.orders);
        controller.events.tell(plan.notices).await;
        // A volume that a webhook refuses must not hold up the others.
        let mut outcome = Ok(());
        for (name, action) in plan.actions {
            outcome = outcome.and(match action {
                Action::Create(fields) => VOLUME.create(client, "", &name, fields).await,
                Action::Delete => coracle_api::delete(&VOLUME.api(client, ""), &name).await,
                Action::Release => VOLUME.set_finalizer(client, &(String::new(), name), FINALIZER, false).await,
            });
        }
        Ok(outcome?)
    }
}

/// A server's part. `root` is where every node is to keep its volumes. Runs until it is dropped.
pub async fn provision(controller: Controller, feed: Feed, root: Option<PathBuf>) -> Infallible {
    let class =
        json!({ "provisioner": PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer", "reclaimPolicy": "Delete" });
    let mark = "storageclass.kubernetes.io/is-default-class";
    let create = || async { Ok(CLASS.create_class(&controller.client, CLASS_NAME, mark, class.clone()).await?) };
    coracle_api::persist("the StorageClass", create).await;
    let provisioner = Provisioner {
        feed,
        root,
        claims: controller.mirror(CLAIM, Scope::All, Claim::of),
        classes: controller.mirror(CLASS, Scope::All, Class::of),
        volumes: controller.mirror(VOLUME, Scope::All, Volume::of),
    };
    controller.run("the volumes", provisioner).await
}

/// For a server on which this part is off. Volumes and their data stay.
pub async fn withdraw(client: &Client, feed: &Feed) -> Result<(), Cause> {
    feed.publish(&ORDERS, &Orders::default(), &BTreeMap::new());
    VOLUME.release_all(client, FINALIZER).await?;
    Ok(CLASS.withdraw(client, "", CLASS_NAME).await?)
}

/// A node's part. Runs until it is dropped.
pub async fn keep_folders(inbox: Inbox, mut reporter: Reporter, default_root: PathBuf) -> Infallible {
    let mut pages = inbox.subscribe(&ORDERS);
    let mut orders = pages.next().await;
    loop {
        let (work, root) = (orders.clone(), orders.root.clone().unwrap_or_else(|| default_root.clone()));
        let outcomes = tokio::task::spawn_blocking(move || folders::carry_out(&work, &root)).await.unwrap_or_default();
        let patience = if outcomes.values().all(Result::is_ok) { Duration::MAX } else { RETRY };
        reporter.report(&OUTCOMES, Some(outcomes).filter(|all| !all.is_empty())).await;
        pages.update_within(patience, &mut orders).await;
    }
}
