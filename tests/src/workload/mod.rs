//! One node's life on a machine with no network: applications, restarts, and removal.

mod dns;
mod lifecycle;
mod removal;
mod streams;

use anyhow::Result;
pub use removal::killall_leaves_nothing;
use serde_json::{Value, json};

use crate::{IMAGE, Machine, Server, install, install_example_image, pod, story, wait_for, wait_until};

pub const HOST_PORT: u16 = 8081;
/// How every answer of `examples/hello.yaml` begins.
pub const GREETING: &str = "Hello from hello-";

/// Installs Coracle and the example image, and starts a node with no flags.
pub fn start_node(machine: &dyn Machine) -> Server<'_> {
    install(machine);
    install_example_image(machine);
    Server::start(machine, "")
}

/// The whole story, for a server from [`start_node`]. It ends with the node removed.
pub fn run(server: &mut Server) {
    let machine = server.machine;
    assert_eq!(machine.run("ip route show default; ip -6 route show default"), "", "the machine has a network");
    run_applications(machine);
    story!(server =>
        lifecycle::archives_are_imported_once_and_pinned,
        lifecycle::a_second_server_is_refused,
        lifecycle::killed_components_come_back,
        lifecycle::pods_outlive_a_stopped_server,
        lifecycle::pods_outlive_a_killed_server,
        killall_leaves_nothing,
    );
}

/// The part of the story in which the server keeps running.
pub fn run_applications(machine: &dyn Machine) {
    story!(machine =>
        the_example_is_served_by_name,
        a_host_port_answers,
        a_pod_calls_the_api_as_its_service_account,
        dns::every_kind_of_record_is_served,
        dns::the_dns_server_runs_as_nobody,
        streams::exec_carries_input_output_and_status,
        streams::logs_show_what_a_container_printed,
        streams::attach_reaches_the_main_process,
        streams::cp_copies_both_ways,
        streams::port_forward_reaches_a_service,
        streams::a_watch_sees_a_change,
        crictl_and_ctr_see_the_containers,
    );
}

/// Retries, since a new namespace admits no pod until it has its service account.
#[track_caller]
pub fn apply(machine: &dyn Machine, objects: &[Value]) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    wait_for("the objects to be accepted", || machine.kubectl("apply -f -").input(&list).attempt());
}

#[track_caller]
pub fn wait_until_ready(machine: &dyn Machine, app: &str) {
    let wait = format!("wait --for condition=Ready --timeout 10s pod -l app={app}");
    wait_for(&format!("the pod of {app} to be ready"), || machine.kubectl(&wait).attempt());
}

/// One field of an object, as in `field(machine, "pod client", ".status.podIP")`.
#[track_caller]
pub fn field(machine: &dyn Machine, object: &str, path: &str) -> String {
    let value = machine.kubectl(&format!("get {object} -o jsonpath='{{{path}}}'")).run();
    assert!(!value.is_empty(), "{object} has no {path}");
    value
}

/// Runs a command in the pod `client`.
pub fn in_client(machine: &dyn Machine, command: &str) -> Result<String> {
    machine.kubectl(&format!("exec client -- {command}")).attempt()
}

pub fn fetch_from_client(machine: &dyn Machine, url: &str) -> Result<String> {
    in_client(machine, &format!("timeout 5 wget -q -O - {url}"))
}

/// Also leaves the pod `client`, which has kubectl under `/programs`, and the pod `db`, which has [`HOST_PORT`].
pub fn the_example_is_served_by_name(machine: &dyn Machine) {
    machine.kubectl("apply -f -").input(include_str!("../../../examples/hello.yaml")).run();

    let mut client = pod("client", "exec sleep 86400");
    let programs = machine.run("echo /var/lib/coracle/bin/*/bin");
    client["spec"]["volumes"] = json!([{"name": "programs", "hostPath": {"path": programs, "type": "Directory"}}]);
    client["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "programs", "mountPath": "/programs"}]);

    let mut db = pod("db", "echo 'Hello from db' >/tmp/index.html; exec httpd -f -p 8080 -h /tmp");
    db["spec"]["hostname"] = json!("db-0");
    db["spec"]["subdomain"] = json!("db");
    db["spec"]["containers"][0]["ports"] = json!([{"containerPort": 8080, "hostPort": HOST_PORT}]);

    apply(machine, &[client, db]);
    for app in ["hello", "client", "db"] {
        wait_until_ready(machine, app);
    }
    wait_until(GREETING, || fetch_from_client(machine, "http://hello"));
}

pub fn a_host_port_answers(machine: &dyn Machine) {
    let node = field(machine, "pod db", ".status.hostIP");
    wait_until("Hello from db", || machine.command(&format!("curl -sS -m 5 {node}:{HOST_PORT}")).attempt());
}

fn a_pod_calls_the_api_as_its_service_account(machine: &dyn Machine) {
    let address = field(machine, "service kubernetes", ".spec.clusterIP");
    assert_eq!(in_client(machine, "sh -c 'echo $KUBERNETES_SERVICE_HOST'").ok(), Some(address));
    wait_until("system:serviceaccount:default:default", || in_client(machine, "/programs/kubectl auth whoami"));

    let list = || in_client(machine, "/programs/kubectl get services -o name");
    let refusal = list().expect_err("a service account without a role may list Services").to_string();
    assert!(refusal.contains("Forbidden"), "{refusal}");
    machine.kubectl("create role reader --verb list --resource services").run();
    machine.kubectl("create rolebinding reader --role reader --serviceaccount default:default").run();
    wait_until("service/hello", list);
}

fn crictl_and_ctr_see_the_containers(machine: &dyn Machine) {
    let id = container_id(machine, "client");
    assert_eq!(machine.run("coracle crictl ps --quiet --name client"), id);
    let listed = machine.run("coracle ctr --namespace k8s.io containers list");
    assert!(listed.lines().any(|line| line.contains(&id) && line.contains(IMAGE)), "{id} is not among:\n{listed}");
}

fn container_id(machine: &dyn Machine, pod: &str) -> String {
    field(machine, &format!("pod {pod}"), ".status.containerStatuses[0].containerID").replace("containerd://", "")
}
