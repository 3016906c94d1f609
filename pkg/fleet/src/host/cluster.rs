//! What a server does to the cluster for the workstation, which may have no way to the API itself.

use std::time::Duration;

use coracle_api::{Client, Kind, Object, ResourceExt, annotation, items, text, typed};
use coracle_cluster::encryption::Encryption;
use coracle_cluster::{MEMBER_FINALIZER, commands};
use coracle_config::{Layout, NodeName};
use coracle_host::command;
use coracle_pki::Kubeconfig;
use coracle_workflow::{Cause, Report, wait_for};
use serde_json::{Map, Value, json};
use tokio::process::Command;

use super::holdings::Holdings;
use crate::marks::{Marks, Taint};
use crate::model::Member;
use crate::protocol::{AddonState, Condition, Drain, Entry, FORMAT, Members, NodeReport, View};

const ADDON: Kind = Kind::new("k3s.cattle.io/v1", "Addon", "addons");
const NAMESPACE: &str = "kube-system";
const ROSTER: &str = "coracle-up";
/// A Node that someone else has cordoned stays so.
const CORDONED: &str = "coracle.io/cordoned-by-up";
const DRAINED: &str = "coracle.io/drained-by-up";
/// For what a conflict or an election may delay.
const PATIENCE: Duration = Duration::from_secs(60);

async fn connect(layout: &Layout) -> Result<Client, Cause> {
    Ok(coracle_api::connect(&Kubeconfig::load(&layout.credentials(), "admin").ok_or("it has no admin credentials")?)
        .await?)
}

async fn persist<T>(what: &'static str, attempt: impl AsyncFn() -> Result<T, Cause>) -> Result<T, Cause> {
    Ok(wait_for(what, PATIENCE, || async { attempt().await.map_err(|error| Report(&*error).to_string()) }).await?)
}

pub async fn members(layout: &Layout) -> Result<Members, Cause> {
    let seats = commands::members_if_in_sync(layout).await?;
    Ok(seats
        .iter()
        .map(|seat| (seat.name.clone(), Member { node: seat.node().to_owned(), is_learner: seat.is_learner }))
        .collect())
}

pub async fn dismiss(layout: &Layout, node: &str) -> Result<(), Cause> {
    persist("the member's removal", async || {
        let is_listed = members(layout).await?.iter().any(|(_, member)| member.node == node);
        if is_listed { commands::remove_member(layout, node).await } else { Ok(()) }
    })
    .await
}

fn marks_of(node: &Object) -> Marks {
    Marks { labels: node.labels().clone(), taints: typed(&node.data["spec"]["taints"]) }
}

fn describe_node(node: &Object) -> NodeReport {
    let ready = items(&node.data["status"]["conditions"]).find(|condition| condition["type"] == "Ready");
    NodeReport {
        condition: match ready {
            Some(ready) if ready["status"] == "True" => Condition::Ready,
            Some(ready) if text(&ready["message"]).contains("NetworkPluginNotReady") => Condition::LacksNetwork,
            _ => Condition::NotReady,
        },
        marks: marks_of(node),
        holds_member: node.finalizers().iter().any(|name| name == MEMBER_FINALIZER),
        is_cordoned_by_us: !annotation(node, CORDONED).is_empty(),
        is_drained: !annotation(node, DRAINED).is_empty() && node.data["spec"]["unschedulable"] == true,
    }
}

fn describe_addon(addon: &Object) -> AddonState {
    let (status, condition) = (&addon.data["status"], &addon.data["status"]["conditions"][0]);
    let message = text(&condition["message"]);
    match condition["status"] == "True" {
        true => {
            AddonState::Deployed((!message.starts_with("deployed once")).then(|| text(&status["checksum"]).to_owned()))
        }
        false => AddonState::Pending(message.to_owned()),
    }
}

pub async fn view(layout: &Layout) -> Result<View, Cause> {
    let client = connect(layout).await?;
    let maps = Kind::CONFIG_MAP.api(&client, NAMESPACE);
    let (nodes, addons, roster) =
        tokio::try_join!(Kind::NODE.list(&client), ADDON.list(&client), maps.get_opt(ROSTER))?;
    let entry = |(name, json): (&String, &Value)| {
        let entry = serde_json::from_str::<Entry>(text(json)).ok().filter(|entry| entry.format == FORMAT)?;
        Some((NodeName::parse(name).ok()?.to_string(), entry))
    };
    Ok(View {
        nodes: nodes.iter().map(|node| (node.name_any(), describe_node(node))).collect(),
        addons: addons.iter().map(|addon| (addon.name_any(), describe_addon(addon))).collect(),
        roster: roster.iter().filter_map(|map| map.data["data"].as_object()).flatten().filter_map(entry).collect(),
    })
}

/// `None` takes the node off the roster.
pub async fn enrol(layout: &Layout, node: &str, entry: Option<&Entry>) -> Result<(), Cause> {
    let patch = json!({ "data": { node: entry.map(serde_json::to_string).transpose()? } });
    persist("the roster", async || {
        let client = connect(layout).await?;
        Kind::CONFIG_MAP.create(&client, NAMESPACE, ROSTER, json!({})).await?;
        Ok(coracle_api::merge(&Kind::CONFIG_MAP.api(&client, NAMESPACE), ROSTER, &patch).await.map(drop)?)
    })
    .await
}

/// Sends the merge patch that `plan` makes of the Node as it is, if there is one.
async fn change(layout: &Layout, name: &str, plan: impl Fn(&Object) -> Value) -> Result<(), Cause> {
    persist("the Node", async || {
        let nodes = Kind::NODE.api(&connect(layout).await?, "");
        let Some(node) = nodes.get_opt(name).await? else { return Ok(()) };
        let mut patch = plan(&node);
        patch["metadata"]["resourceVersion"] = json!(node.resource_version());
        Ok(coracle_api::merge(&nodes, name, &patch).await.map(drop)?)
    })
    .await
}

pub async fn drain(held: &Holdings, name: &str, how: Drain) -> Result<(), Cause> {
    let (layout, name) = (&held.layout, NodeName::parse(name)?.to_string());
    change(layout, &name, |node| match node.data["spec"]["unschedulable"] == true {
        true => json!({}),
        false => json!({ "metadata": { "annotations": { CORDONED: "true", DRAINED: null } }, "spec": { "unschedulable": true } }),
    })
    .await?;
    let mut kubectl = Command::new(&held.program);
    kubectl.args(["kubectl", "--kubeconfig"]).arg(layout.credentials().join("admin.kubeconfig"));
    // It would otherwise leave one in root's home.
    let cache = tempfile::tempdir_in("/run")?;
    kubectl.arg("--cache-dir").arg(cache.path()).args(["drain", &name, "--ignore-daemonsets"]).args([
        format!("--force={}", how.evicts_unowned),
        format!("--delete-emptydir-data={}", how.deletes_local_data),
        format!("--grace-period={}", how.grace_seconds),
        format!("--timeout={}s", how.seconds),
    ]);
    // No kubelet will confirm that the pods have gone.
    if view(layout).await?.nodes.get(&name).is_some_and(|node| node.condition == Condition::NotReady) {
        kubectl.arg("--skip-wait-for-delete-timeout=1");
    }
    let outcome = command::run_with(&mut kubectl, "", Duration::from_secs(how.seconds.into()) + PATIENCE).await;
    let last_line = |error: command::CommandError| error.to_string().lines().last().unwrap_or_default().to_owned();
    outcome.map_err(|error| {
        format!("{}; it stays cordoned. Move its pods, or change `node_drain_input`", last_line(error))
    })?;
    change(layout, &name, |_| json!({ "metadata": { "annotations": { DRAINED: "true" } } })).await
}

fn plan_uncordon(node: &Object) -> Value {
    let is_cordoned = annotation(node, CORDONED).is_empty() && node.data["spec"]["unschedulable"] == true;
    json!({ "metadata": { "annotations": { CORDONED: null, DRAINED: null } }, "spec": { "unschedulable": is_cordoned.then_some(true) } })
}

pub async fn uncordon(layout: &Layout, name: &str) -> Result<(), Cause> {
    change(layout, name, plan_uncordon).await
}

fn plan_marks(node: &Object, before: &Marks, wanted: &Marks) -> Value {
    let (now, mut patch) = (marks_of(node), plan_uncordon(node));
    let next = now.plan(before, wanted);
    let labels: Map<_, _> =
        now.labels.keys().chain(next.labels.keys()).map(|key| (key.clone(), json!(next.labels.get(key)))).collect();
    // One that stays keeps the time at which it was added.
    let as_it_is = |taint: &Taint| {
        items(&node.data["spec"]["taints"])
            .find(|found| typed::<Taint>(found) == *taint)
            .cloned()
            .unwrap_or(json!(taint))
    };
    let finalizers = node.finalizers().iter().filter(|name| *name != MEMBER_FINALIZER || wanted.is_of_etcd());
    (patch["metadata"]["labels"], patch["metadata"]["finalizers"]) = (json!(labels), json!(Vec::from_iter(finalizers)));
    patch["spec"]["taints"] = next.taints.iter().map(as_it_is).collect();
    patch
}

/// A server that has gone would hold up every change of the Secrets' keys.
async fn forget_server(layout: &Layout, name: &str) -> Result<(), Cause> {
    if !layout.encryption_settings().exists() {
        return Ok(());
    }
    persist("the list of servers", async || Encryption::connect(layout).await?.forget(name).await).await
}

pub async fn mark(layout: &Layout, name: &str, before: &Marks, entry: &Entry, is_server: bool) -> Result<(), Cause> {
    if !is_server {
        forget_server(layout, name).await?;
    }
    change(layout, name, |node| plan_marks(node, before, &entry.marks)).await?;
    enrol(layout, name, Some(entry)).await
}

pub async fn forget(layout: &Layout, name: &str) -> Result<(), Cause> {
    forget_server(layout, name).await?;
    persist("the Node to go", async || {
        let nodes = Kind::NODE.api(&connect(layout).await?, "");
        coracle_api::delete(&nodes, name).await?;
        nodes.get_opt(name).await?.map_or(Ok(()), |_| Err("a finalizer holds it".into()))
    })
    .await?;
    enrol(layout, name, None).await
}
