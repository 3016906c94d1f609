//! A Node's labels and taints.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::Stack;

const ROLE: &str = "node-role.kubernetes.io/";

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl Taint {
    /// A Node has at most one for a key and an effect.
    pub fn stands_for(&self, other: &Self) -> bool {
        (&self.key, &self.effect) == (&other.key, &other.effect)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    pub labels: BTreeMap<String, String>,
    pub taints: BTreeSet<Taint>,
}

pub fn is_role_label(key: &str) -> bool {
    Marks::of_roles(Stack { etcd: true, control_plane: true }, true).labels.contains_key(key)
}

impl Marks {
    /// RKE's, and Kubernetes's own label for the control plane.
    pub fn of_roles(Stack { etcd, control_plane }: Stack, is_worker: bool) -> Self {
        let labels =
            [("etcd", etcd), ("controlplane", control_plane), ("control-plane", control_plane), ("worker", is_worker)];
        let taints = [("etcd", "NoExecute", etcd), ("controlplane", "NoSchedule", control_plane)];
        let taint = |(role, effect, _): (&str, &str, bool)| Taint {
            key: format!("{ROLE}{role}"),
            value: "true".into(),
            effect: effect.into(),
        };
        Self {
            labels: labels
                .iter()
                .filter(|(_, holds)| *holds)
                .map(|(role, _)| (format!("{ROLE}{role}"), "true".into()))
                .collect(),
            taints: taints.into_iter().filter(|(.., holds)| *holds && !is_worker).map(taint).collect(),
        }
    }

    pub fn is_of_worker(&self) -> bool {
        self.labels.contains_key(&format!("{ROLE}worker"))
    }

    pub fn is_of_etcd(&self) -> bool {
        self.labels.contains_key(&format!("{ROLE}etcd"))
    }

    pub fn add_taint(&mut self, taint: Taint) {
        self.taints.retain(|known| !known.stands_for(&taint));
        self.taints.insert(taint);
    }

    /// What a Node that has these is to have. It keeps all that the file never gave it.
    pub fn plan(&self, before: &Self, wanted: &Self) -> Self {
        let (mut next, role_taints) =
            (self.clone(), Self::of_roles(Stack { etcd: true, control_plane: true }, false).taints);
        next.labels.retain(|key, _| !before.labels.contains_key(key) && !is_role_label(key));
        next.labels.extend(wanted.labels.clone());
        next.taints.retain(|taint| !before.taints.iter().chain(&role_taints).any(|ours| ours.stands_for(taint)));
        wanted.taints.iter().for_each(|taint| next.add_taint(taint.clone()));
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_left_the_file_goes_and_what_others_set_stays() {
        let with = |mut marks: Marks, key: &str| {
            marks.labels.insert(key.into(), "x".into());
            marks.add_taint(Taint { key: key.into(), value: "x".into(), effect: "NoSchedule".into() });
            marks
        };
        let before = with(Marks::of_roles(Stack { etcd: true, control_plane: true }, false), "old");
        let wanted = with(Marks::of_roles(Stack::default(), true), "new");
        let next = with(before.clone(), "theirs").plan(&before, &wanted);
        assert_eq!(next, with(wanted.clone(), "theirs"));
        assert_eq!(next.plan(&wanted, &wanted), next);
    }
}
