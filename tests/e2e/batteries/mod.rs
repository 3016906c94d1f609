//! The built-in parts. Each test is one cluster, which the checks in the other files share.

mod addons;
mod application;
mod helm;
mod ingress;
mod network;
mod policy;
mod runtimes;
mod volumes;

use anyhow::{Result, ensure};
use coracle_tests::cluster::joining;
use coracle_tests::workload::start_node;
use coracle_tests::{Host, Lan, Machine, Server, story, wait_for, wait_until};
use serde_json::{Value, json};

const MANIFESTS: &str = "/var/lib/coracle/server/manifests";
/// Those of `first` and `second`, and of the client.
const NODES: [&str; 2] = ["198.51.100.2", "198.51.100.3"];
const CLIENT: &str = "198.51.100.9";

struct Site {
    first: Host,
    second: Host,
    client: Host,
    _lan: Lan,
}

impl Site {
    fn boot() -> Self {
        let lan = Lan::boot();
        Self { first: lan.host("first", 2), second: lan.host("second", 3), client: lan.host("client", 9), _lan: lan }
    }

    fn start(&self, flags: &str) -> [Server<'_>; 2] {
        let server = Server::start(&self.first, flags);
        let agent = format!("agent {}", joining(&self.first, 2, "agent-token", &self.second));
        [server, Server::launch(&self.second, &agent).ready()]
    }

    fn curl(&self, arguments: &str) -> Result<String> {
        self.client.command(&format!("curl -sS -m 5 {arguments}")).attempt()
    }
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Waits until one field of an object has this text in it.
#[track_caller]
fn wait_for_field(api: &dyn Machine, object: &str, path: &str, wanted: &str) -> String {
    wait_until(wanted, || api.kubectl(&format!("get {object} -o jsonpath='<{{{path}}}>'")).attempt())
}

#[track_caller]
fn wait_for_event(api: &dyn Machine, name: &str, wanted: &str) {
    let events = format!("get events -A --field-selector involvedObject.name={name} -o jsonpath='{{..message}}'");
    wait_until(wanted, || api.kubectl(&events).attempt());
}

#[track_caller]
fn wait_until_gone(api: &dyn Machine, objects: &str) {
    wait_for(&format!("{objects} to go"), || {
        let left = api.kubectl(&format!("get {objects} --ignore-not-found -o name")).attempt()?;
        ensure!(left.is_empty(), "{left} is still there");
        Ok(())
    });
}

#[test]
fn a_chart_with_a_volume_an_ingress_and_an_autoscaler_runs_on_two_nodes() {
    application::run(&Site::boot());
}

#[test]
fn traffic_is_routed_balanced_and_filtered_across_two_nodes() {
    let site = Site::boot();
    let _nodes = site.start("--cluster-cidr 10.42.0.0/16,fd42::/56 --service-cidr 10.43.0.0/16,fd43::/112");
    story!(&site =>
        network::a_load_balancer_has_the_nodes_addresses,
        network::a_port_that_is_taken_is_refused,
        network::dns_follows_its_config_map,
        ingress::ports_are_open_only_while_there_is_an_ingress,
        ingress::rules_are_merged_and_restrictions_hold,
        ingress::a_certificate_is_picked_by_name_and_reloaded,
        ingress::grpc_and_websockets_pass,
        policy::the_matrix_is_as_the_policies_say,
        policy::dns_and_the_ingress_count_as_kube_system,
        policy::a_new_pod_is_never_open,
    );
}

#[test]
fn one_node_deploys_addons_and_charts_keeps_volumes_and_makes_way() {
    let host = Host::boot("node");
    let _outside = host.connect_outside();
    runtimes::install_a_wrapper(&host);
    let mut server = start_node(&host);
    story!(&host =>
        addons::a_file_is_applied_in_order_and_pruned,
        addons::a_broken_file_prunes_nothing_and_holds_up_no_other,
        helm::a_failed_upgrade_leaves_the_release,
        helm::a_chart_comes_from_a_repository_with_a_password,
        helm::a_tenants_chart_stays_in_its_namespace,
        volumes::delete_removes_only_the_volume_and_retain_nothing,
        runtimes::a_runtime_that_was_found_has_a_class,
    );
    story!(&mut server => addons::a_restart_respects_once_skip_and_disable, runtimes::settings_reach_containerd);
}

#[test]
fn addons_wait_for_a_node_whose_runtime_is_the_users() {
    let site = Site::boot();
    site.first.write(&format!("{MANIFESTS}/early.yaml"), &addons::config_map("early", "1"));
    let mut server = Server::start(&site.first, "--disable-agent --disable-kube-proxy");
    server.wait_for_log("waiting for a node");
    wait_for_field(&site.first, "-n kube-system addon early", ".status.conditions[0].reason", "Waiting");
    assert!(site.first.kubectl("get configmap early").attempt().is_err());

    runtimes::a_node_uses_another_containerd(&site);
    wait_for_field(&site.first, "configmap early", ".data.value", "1");
}
