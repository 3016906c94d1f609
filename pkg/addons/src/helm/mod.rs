//! k3s's HelmChart and HelmChartConfig, run by the bundled Helm. Each chart has a task of its own.

mod account;
mod jail;
mod plan;
mod release;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use coracle_api::{Client, Controller, Key, Kind, Mirror, Object, Pass, ResourceExt, Scope};
use coracle_workflow::Cause;
pub use jail::Helm;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use self::release::Releaser;

const CHART: Kind = Kind::new("helm.cattle.io/v1", "HelmChart", "helmcharts");
const CONFIG: Kind = Kind::new("helm.cattle.io/v1", "HelmChartConfig", "helmchartconfigs");
const FINALIZER: &str = "coracle.io/helm-release";
/// Each takes some 100 MB while it runs.
const HELMS_AT_ONCE: usize = 2;

async fn define(client: &Client) -> Result<(), Cause> {
    let (open, reference) = (
        json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true }),
        json!({ "name": { "type": "string" } }),
    );
    let keys = json!({ "type": "array", "items": { "type": "string" } });
    let secret = json!({ "name": { "type": "string" }, "keys": keys, "ignoreUpdates": { "type": "boolean" } });
    let mut properties = json!({
        "values": open, "valuesContent": { "type": "string" },
        "valuesSecrets": { "type": "array", "items": { "type": "object", "properties": secret } },
        "failurePolicy": { "type": "string", "enum": ["abort", "reinstall", "retry"] },
    });
    crate::define(client, CONFIG, properties.clone(), &[]).await?;
    // Those that concern k3s's job are accepted, and have no effect.
    for (schema, names) in [
        (
            json!({ "type": "string" }),
            "chart chartContent repo version targetNamespace repoCA timeout serverSide helmVersion jobImage",
        ),
        (
            json!({ "type": "boolean" }),
            "createNamespace authPassCredentials insecureSkipTLSVerify plainHTTP takeOwnership forceConflicts bootstrap",
        ),
        (json!({ "type": "object", "properties": reference }), "authSecret dockerRegistrySecret repoCAConfigMap"),
        (json!({ "type": "object", "additionalProperties": { "x-kubernetes-preserve-unknown-fields": true } }), "set"),
        (json!({ "type": "string", "enum": ["secret"] }), "driver"),
        (json!({ "type": "integer" }), "backOffLimit"),
        (open, "podSecurityContext securityContext"),
    ] {
        names.split(' ').for_each(|name| properties[name] = schema.clone());
    }
    crate::define(client, CHART, properties, &[("Chart", ".spec.chart"), ("Version", ".spec.version")]).await
}

/// What says that a chart or its config has changed, and the Secrets whose values it takes.
#[derive(Clone, Default, PartialEq)]
struct Revision {
    version: String,
    secrets: Vec<String>,
}

fn version(object: &Object) -> String {
    format!("{:?} {:?}", object.metadata.uid, object.metadata.generation)
}

fn followed_secrets(spec: &Value) -> impl Iterator<Item = &str> {
    let followed = coracle_api::items(&spec["valuesSecrets"]).filter(|entry| entry["ignoreUpdates"] != true);
    followed.filter_map(|entry| entry["name"].as_str())
}

fn revision(object: &Object) -> Option<Revision> {
    Some(Revision {
        version: version(object),
        secrets: followed_secrets(&object.data["spec"]).map(str::to_owned).collect(),
    })
}

struct Dispatcher {
    releaser: Arc<Releaser>,
    charts: Mirror<Revision>,
    configs: Mirror<Revision>,
    secrets: Mirror<String>,
    tasks: BTreeMap<Key, (watch::Sender<String>, AbortOnDropHandle<()>)>,
}

impl Pass for Dispatcher {
    async fn pass(&mut self, controller: &Controller) -> Result<(), Cause> {
        let charts = self.charts.read().await;
        let configs = self.configs.read_if(!charts.is_empty()).await;
        let secrets =
            self.secrets.read_if(charts.values().chain(configs.values()).any(|it| !it.secrets.is_empty())).await;
        self.tasks.retain(|key, _| charts.contains_key(key));
        // A chart's hooks need a node.
        let has_node = !charts.is_empty() && !controller.nodes().await.is_empty();
        for (key, chart) in charts.iter().filter(|_| has_node) {
            let show = |revision: &Revision| {
                let versions = revision.secrets.iter().map(|name| secrets.get(&(key.0.clone(), name.clone())));
                format!("{} {:?}", revision.version, Vec::from_iter(versions))
            };
            let state: String = [chart].into_iter().chain(configs.get(key)).map(show).collect();
            let (wake, _) = self.tasks.entry(key.clone()).or_insert_with(|| {
                let (wake, changes) = watch::channel(state.clone());
                (wake, AbortOnDropHandle::new(tokio::spawn(self.releaser.clone().run(key.clone(), changes))))
            });
            wake.send_if_modified(|known| std::mem::replace(known, state) != *known);
        }
        Ok(())
    }
}

/// `server` tells this one from the others. Dropping it kills the Helms that run, and the next start repeats their work.
pub async fn install_charts(controller: Controller, helm: Helm, server: String) -> Infallible {
    let (client, events) = (controller.client.clone(), controller.events.clone());
    coracle_api::persist("Helm's kinds", || async {
        helm.clear()?;
        define(&client).await
    })
    .await;
    let dispatcher = Dispatcher {
        releaser: Releaser {
            client,
            events,
            helm,
            server,
            turns: Semaphore::new(HELMS_AT_ONCE),
            tenants_turn: Semaphore::new(1),
        }
        .into(),
        charts: controller.mirror(CHART, Scope::All, revision),
        configs: controller.mirror(CONFIG, Scope::All, revision),
        secrets: controller.mirror(Kind::SECRET, Scope::Metadata, ResourceExt::resource_version),
        tasks: BTreeMap::new(),
    };
    controller.run("the HelmCharts", dispatcher).await
}

/// For a server on which this part is off. The charts and their releases stay.
pub async fn withdraw(client: &Client) -> Result<(), Cause> {
    Ok(CHART.release_all(client, FINALIZER).await?)
}
