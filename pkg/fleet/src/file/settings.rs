//! Coracle's settings, as a file gives them.

use std::collections::BTreeMap;

use coracle_config::{Passed, UP_DIR};

use super::reader::{Item, Log, Section};
use crate::model::Stack;

/// They follow from `nodes`.
#[rustfmt::skip]
const OURS: [&str; 13] = [
    "config", "server", "cluster-init", "cluster-reset", "cluster-reset-restore-path", "node-name", "with-node-id",
    "node-taint", "disable-agent", "disable-etcd", "disable-apiserver", "token-file", "agent-token-file",
];

#[derive(Default)]
pub struct Settings {
    pub passed: Vec<Passed>,
    /// The text of each file, by the setting that is to name it.
    pub files: BTreeMap<&'static str, String>,
}

impl Settings {
    pub fn add(&mut self, name: &'static str, value: impl ToString, line: usize) {
        self.passed.push(Passed::new(name, vec![value.to_string()], line).expect("it is one of Coracle's settings"));
    }

    /// The key's value is the setting's.
    pub fn copy(&mut self, section: &mut Section<'_>, key: &'static str, name: &'static str) {
        section
            .take(key)
            .iter()
            .for_each(|item| item.text().into_iter().for_each(|text| self.add(name, text, item.line())));
    }

    pub fn add_file(&mut self, name: &'static str, text: String, line: usize) {
        self.add(name, format!("{UP_DIR}/{name}"), line);
        self.files.insert(name, text);
    }

    pub fn last(&self, name: &str) -> Option<&str> {
        self.passed.iter().rfind(|passed| passed.name() == name)?.values.last().map(String::as_str)
    }

    pub fn has_external_datastore(&self) -> bool {
        self.last("datastore-endpoint").is_some()
    }

    pub fn read_own_key(&mut self, section: &mut Section<'_>) {
        for entry in section.entries("coracle") {
            let values = entry
                .items()
                .iter()
                .filter_map(Item::text)
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
                .collect();
            match Passed::new(entry.key, values, entry.line()) {
                Ok(passed) if OURS.contains(&passed.name()) => {
                    entry.fault("`coracle up` sets this from `nodes`; remove it")
                }
                Ok(passed) => self.passed.push(passed),
                Err(problem) => entry.log.fault(entry.line(), problem),
            }
        }
    }

    pub fn check(&self, log: &Log) {
        Passed::check(&self.passed).into_iter().for_each(|fault| log.fault(fault.line, fault.message));
    }

    /// For those of one node.
    pub fn check_beside(&self, shared: &Self, stack: Stack, log: &Log) {
        for passed in self.passed.iter().filter(|passed| !stack.takes(passed)) {
            log.fault(passed.line, format!("`{}` is for a role that this node lacks; move it", passed.name()));
        }
        if !self.passed.is_empty() {
            Self { passed: [&shared.passed[..], &self.passed].concat(), ..Self::default() }.check(log);
        }
    }
}

impl Stack {
    /// Whether a host with these roles gets the setting, and so any credential in it.
    pub fn takes(self, passed: &Passed) -> bool {
        match passed.name() {
            "token" => self.is_server(),
            "etcd-arg" | "etcd-expose-metrics" => self.etcd,
            "kube-controller-manager-arg" | "kube-scheduler-arg" => self.control_plane,
            _ => self.is_server() || passed.is_for_agents(),
        }
    }
}
