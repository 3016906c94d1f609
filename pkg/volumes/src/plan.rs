//! Decides what is next for each claim and volume.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use coracle_api::{Key, NodeView, Notice, Object, ResourceExt, Subject, Table, annotation, items, text};
use serde_json::{Value, json};

use crate::{BATCH, FINALIZER, OUTCOMES, Orders, PROVISIONER};

const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// The annotation in which k3s's provisioner, too, names a volume's node.
const NODE: &str = "local.path.provisioner/selected-node";
const HOST_LABEL: &str = "kubernetes.io/hostname";
const MAX_FILE_NAME: usize = 255;

/// One that waits for a volume of ours.
#[derive(Clone, Default, PartialEq)]
pub struct Claim {
    subject: Subject,
    uid: String,
    node: String,
    spec: Value,
}

impl Claim {
    pub fn of(claim: &Object) -> Option<Self> {
        let (spec, node) = (&claim.data["spec"], annotation(claim, "volume.kubernetes.io/selected-node").to_owned());
        let is_ours = annotation(claim, "volume.kubernetes.io/storage-provisioner") == PROVISIONER;
        let is_waiting = text(&spec["volumeName"]).is_empty() && claim.metadata.deletion_timestamp.is_none();
        (is_ours && is_waiting).then_some(Self {
            subject: Subject::of(claim),
            uid: claim.uid()?,
            node,
            spec: spec.clone(),
        })
    }

    fn objection(&self) -> Option<&'static str> {
        let is_shared = items(&self.spec["accessModes"]).any(|mode| !text(mode).starts_with("ReadWriteOnce"));
        let objections = [
            (is_shared, "a local volume is on one node; ask for ReadWriteOnce"),
            (self.spec["volumeMode"] == "Block", "a local volume is a folder; ask for the mode Filesystem"),
            (!self.spec["selector"].is_null(), "a new volume matches no selector; remove it"),
            (!self.spec["dataSourceRef"].is_null(), "a local volume starts empty; remove the data source"),
            (self.node.is_empty(), "no node was chosen; give the class the volumeBindingMode WaitForFirstConsumer"),
        ];
        objections.into_iter().find(|(applies, _)| *applies).map(|(_, objection)| objection)
    }

    fn render_volume(&self, (namespace, name): &Key, class: &Class, node: &NodeView, path: &Path) -> Value {
        let on_node = json!({ "key": HOST_LABEL, "operator": "In", "values": [node.labels.get(HOST_LABEL)] });
        json!({
            "metadata": { "annotations": { PROVISIONED_BY: PROVISIONER, NODE: self.node }, "finalizers": [FINALIZER] },
            "spec": {
                "accessModes": self.spec["accessModes"],
                "capacity": { "storage": self.spec["resources"]["requests"]["storage"] },
                "claimRef": { "apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name, "uid": self.uid },
                "storageClassName": self.spec["storageClassName"],
                "persistentVolumeReclaimPolicy": class.reclaim_policy,
                "local": { "path": path },
                "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [on_node] }] } },
            },
        })
    }
}

#[derive(Clone, PartialEq)]
pub struct Class {
    reclaim_policy: String,
}

impl Class {
    pub fn of(class: &Object) -> Option<Self> {
        Some(Self { reclaim_policy: text(&class.data["reclaimPolicy"]).to_owned() })
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Volume {
    subject: Subject,
    node: String,
    path: String,
    is_bound: bool,
    /// Its claim is gone, and its policy is Delete.
    is_waste: bool,
    is_deleted: bool,
}

impl Volume {
    pub fn of(volume: &Object) -> Option<Self> {
        let (spec, phase) = (&volume.data["spec"], &volume.data["status"]["phase"]);
        (annotation(volume, PROVISIONED_BY) == PROVISIONER).then(|| Self {
            subject: Subject::of(volume),
            node: annotation(volume, NODE).to_owned(),
            path: text(&spec["local"]["path"]).to_owned(),
            is_bound: phase == "Bound",
            is_waste: phase == "Released" && spec["persistentVolumeReclaimPolicy"] == "Delete",
            is_deleted: volume.metadata.deletion_timestamp.is_some(),
        })
    }
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Create(Value),
    Delete,
    /// Let a deleted volume go.
    Release,
}

#[derive(Default)]
pub struct Plan {
    /// By node.
    pub orders: BTreeMap<String, Orders>,
    /// By volume.
    pub actions: BTreeMap<String, Action>,
    pub notices: Vec<Notice>,
}

fn order(batch: &mut BTreeSet<String>, item: &str) {
    if batch.len() < BATCH {
        batch.insert(item.to_owned());
    }
}

pub fn plan(
    claims: &Table<Claim>,
    classes: &Table<Class>,
    volumes: &Table<Volume>,
    nodes: &BTreeMap<String, NodeView>,
) -> Plan {
    let mut plan = Plan::default();
    for (key, claim) in claims {
        let name = format!("pvc-{}", claim.uid);
        let class = classes.get(&(String::new(), text(&claim.spec["storageClassName"]).to_owned()));
        if let Some(objection) = claim.objection() {
            plan.notices.push(claim.subject.warning("ProvisioningFailed", objection));
        } else if let Some((class, node)) = class.zip(nodes.get(&claim.node))
            && !volumes.contains_key(&(String::new(), name.clone()))
        {
            let folder: String = format!("{name}_{}_{}", key.0, key.1).chars().take(MAX_FILE_NAME).collect();
            order(&mut plan.orders.entry(claim.node.clone()).or_default().make, &folder);
            match OUTCOMES.read(node).unwrap_or_default().remove(&folder) {
                Some(Ok(path)) => {
                    _ = plan.actions.insert(name, Action::Create(claim.render_volume(key, class, node, &path)))
                }
                Some(Err(problem)) => plan.notices.push(claim.subject.warning("ProvisioningFailed", problem)),
                None => {}
            }
        }
    }
    for ((_, name), volume) in volumes.iter().filter(|(_, it)| it.is_waste || (it.is_deleted && !it.is_bound)) {
        let folder = Path::new(&volume.path).file_name().unwrap_or_default().to_string_lossy();
        let outcome = match nodes.get(&volume.node) {
            _ if !volume.is_waste => Some(Ok(())),
            _ if !folder.starts_with(&format!("{name}_")) => {
                Some(Err("its path is not that of its own folder; remove the data, and delete the volume".to_owned()))
            }
            None => Some(Err("its node is gone; delete the volume, unless the node will return".to_owned())),
            Some(node) => {
                order(&mut plan.orders.entry(volume.node.clone()).or_default().remove, &volume.path);
                OUTCOMES.read(node).unwrap_or_default().remove(&volume.path).map(|outcome| outcome.map(drop))
            }
        };
        match outcome {
            Some(_) if volume.is_deleted => _ = plan.actions.insert(name.clone(), Action::Release),
            Some(Ok(())) => _ = plan.actions.insert(name.clone(), Action::Delete),
            Some(Err(problem)) => plan.notices.push(volume.subject.warning("VolumeFailedDelete", problem)),
            None => {}
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: &str = "/data/pvc-1_ns_db";

    fn check(claim: Option<Claim>, volume: Option<Volume>, report: Value) -> Plan {
        let annotations = [("coracle.io/volumes".to_owned(), report.to_string())].into();
        plan(
            &claim.into_iter().map(|claim| (("ns".into(), "db".into()), claim)).collect(),
            &[((String::new(), "keep".into()), Class { reclaim_policy: "Retain".into() })].into(),
            &volume.into_iter().map(|volume| ((String::new(), "pvc-1".into()), volume)).collect(),
            &[("a".to_owned(), NodeView { annotations, ..Default::default() })].into(),
        )
    }

    fn claim(mode: &str) -> Option<Claim> {
        let spec = json!({ "storageClassName": "keep", "accessModes": [mode] });
        Some(Claim { uid: "1".into(), node: "a".into(), spec, ..Default::default() })
    }

    fn waste(path: &str) -> Volume {
        Volume { node: "a".into(), path: path.into(), is_waste: true, ..Default::default() }
    }

    #[test]
    fn a_volume_is_created_only_after_its_folder() {
        let ordered = check(claim("ReadWriteOnce"), None, json!({}));
        assert!(ordered.orders["a"].make.contains("pvc-1_ns_db") && ordered.actions.is_empty());
        let made = check(claim("ReadWriteOnce"), None, json!({ "pvc-1_ns_db": { "Ok": PATH } }));
        let Action::Create(volume) = &made.actions["pvc-1"] else { panic!() };
        assert!(volume["spec"]["local"]["path"] == PATH && volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain");
        let refused = check(claim("ReadWriteMany"), None, json!({}));
        assert!(refused.orders.is_empty() && refused.notices.len() == 1);
    }

    #[test]
    fn a_volume_goes_only_after_its_folder() {
        let deleted = Volume { is_deleted: true, ..waste(PATH) };
        let ordered = check(None, Some(deleted.clone()), json!({}));
        assert!(ordered.orders["a"].remove.contains(PATH) && ordered.actions.is_empty());
        let removed = json!({ PATH: { "Ok": PATH } });
        assert_eq!(check(None, Some(waste(PATH)), removed.clone()).actions["pvc-1"], Action::Delete);
        assert_eq!(check(None, Some(deleted), removed).actions["pvc-1"], Action::Release);
    }

    #[test]
    fn no_folder_is_removed_for_a_retained_volume_or_for_another() {
        let retained = check(None, Some(Volume { is_deleted: true, is_waste: false, ..waste(PATH) }), json!({}));
        assert!(retained.orders.is_empty() && retained.actions["pvc-1"] == Action::Release);
        for path in ["/data/pvc-2_ns_db", "/data", "/data/pvc-1_ns_db/..", ""] {
            let plan = check(None, Some(waste(path)), json!({}));
            assert!(plan.orders.is_empty() && plan.actions.is_empty() && plan.notices.len() == 1, "{path}");
        }
    }
}
