//! The end-to-end tests. docs/testing.md says how to run them.

#![cfg(test)]

mod agents;
mod backups;
mod bad_input;
mod batteries;
mod bootstrap;
mod diagnosis;
mod etcd;
mod fleet;
mod guards;
mod harness;
mod identity;
mod installer;
mod joining;
mod node;
mod security;
mod shared_datastore;
mod upgrade;
mod vm;

use std::collections::BTreeSet;

use coracle_tests::{Host, install};

/// In the home of a user without root.
const TLS: &str = ".coracle/server/tls";
const KUBECONFIG: &str = ".kube/coracle.yaml";
/// A control plane that costs little.
const BARE: &str = "--disable-agent --disable-scheduler --disable-controller-manager";

fn host_with_coracle() -> Host {
    let host = Host::boot("node");
    install(&host);
    host
}

/// Compares two long listings, and shows only how they differ.
#[track_caller]
fn assert_same_lines(before: &str, after: &str) {
    let [before, after] = [before, after].map(|text| BTreeSet::from_iter(text.lines()));
    assert!(before == after, "gone: {:#?}\nnew: {:#?}", &before - &after, &after - &before);
}
