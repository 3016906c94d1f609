//! Deploys what users declare: the files in `server/manifests`, and HelmCharts.
//!
//! Invariant: a failure deletes nothing. An object goes only once the whole of its file has been applied without it, and
//! a release only with its HelmChart.

pub mod helm;
pub mod manifests;

use std::time::Duration;

use coracle_api::{Client, Kind, Object, items};
use coracle_workflow::Cause;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

const DEFINITION: Kind = Kind::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");
const CONDITION: &str = "Deployed";
const MAX_MESSAGE: usize = 2000;

/// The pauses between attempts. Most first failures are a race with another file.
fn pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(Duration::from_secs(1)), |last| Some((*last * 2).min(Duration::from_secs(120))))
}

/// Defines a kind whose `spec` has these properties, and whose status has our condition.
async fn define(client: &Client, kind: Kind, properties: Value, columns: &[(&str, &str)]) -> Result<(), Cause> {
    let (group, version) = kind.api_version.split_once('/').ok_or("a kind of ours has a group")?;
    let open = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    let schema = json!({ "type": "object", "properties": { "spec": { "type": "object", "properties": properties }, "status": open } });
    let own = [(CONDITION, ".status.conditions[0].status"), ("Message", ".status.conditions[0].message")];
    let columns =
        columns.iter().chain(&own).map(|(name, path)| json!({ "name": name, "type": "string", "jsonPath": path }));
    let spec = json!({
        "group": group, "scope": "Namespaced", "names": { "kind": kind.name, "plural": kind.plural },
        "versions": [{
            "name": version, "served": true, "storage": true, "subresources": { "status": {} },
            "schema": { "openAPIV3Schema": schema }, "additionalPrinterColumns": Value::from_iter(columns),
        }],
    });
    Ok(DEFINITION.apply(client, "", &format!("{}.{group}", kind.plural), json!({ "spec": spec })).await?)
}

/// A status with our condition. `is_deployed` is `None` while that is open.
fn status(object: &Object, is_deployed: Option<bool>, reason: &str, message: &str) -> Value {
    let state = is_deployed.map_or("Unknown", |is_deployed| if is_deployed { "True" } else { "False" });
    let same =
        items(&object.data["status"]["conditions"]).find(|old| old["type"] == CONDITION && old["status"] == state);
    let since = same.map_or_else(|| json!(Time(Timestamp::now())), |old| old["lastTransitionTime"].clone());
    let message = &message[..message.floor_char_boundary(MAX_MESSAGE)];
    json!({ "conditions": [{ "type": CONDITION, "status": state, "reason": reason, "message": message, "lastTransitionTime": since }] })
}

/// Merges `status` into an object's.
async fn record(client: &Client, kind: Kind, object: &Object, status: Value) -> kube::Result<Object> {
    let ((namespace, name), patch) = (coracle_api::key(object), Patch::Merge(json!({ "status": status })));
    kind.api(client, &namespace).patch_status(&name, &PatchParams::default(), &patch).await
}
