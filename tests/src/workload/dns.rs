//! Cluster DNS, as a pod sees it.

use serde_json::json;

use super::{apply, field, in_client};
use crate::{Machine, wait_until};

pub(super) const DNS_SERVER: &str = "coracle serve-dns";
const NOBODY: u32 = 65534;

pub(super) fn every_kind_of_record_is_served(machine: &dyn Machine) {
    let service = |name, spec| json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec});
    let headless = json!({"clusterIP": "None", "selector": {"app": "db"}, "ports": [{"name": "sql", "port": 8080}]});
    let alias = json!({"type": "ExternalName", "externalName": "hello.default.svc.cluster.local"});
    apply(machine, &[service("db", headless), service("alias", alias)]);

    let hello = field(machine, "service hello", ".spec.clusterIP");
    let db = field(machine, "pod db", ".status.podIP");
    let address = |address| format!("Address: {address}\n");
    let reverse = |address: &str| address.rsplit('.').chain(["in-addr.arpa"]).collect::<Vec<_>>().join(".");
    let services = "default.svc.cluster.local";
    for (kind, name, answer) in [
        ("a", format!("hello.{services}"), address(&hello)),
        ("a", format!("db.{services}"), address(&db)),
        ("a", format!("db-0.db.{services}"), address(&db)),
        ("a", format!("{}.default.pod.cluster.local", db.replace('.', "-")), address(&db)),
        ("a", format!("alias.{services}"), address(&hello)),
        ("cname", format!("alias.{services}"), format!("canonical name = hello.{services}")),
        ("srv", format!("_sql._tcp.db.{services}"), format!(" 8080 db-0.db.{services}")),
        ("ptr", reverse(&hello), format!("name = hello.{services}")),
        ("ptr", reverse(&db), format!("name = db-0.db.{services}")),
    ] {
        wait_until(&answer, || Ok(in_client(machine, &format!("nslookup -type={kind} {name}"))? + "\n"));
    }

    let denial = in_client(machine, &format!("nslookup -type=a absent.{services}")).expect_err("it has an address");
    assert!(denial.to_string().contains("NXDOMAIN"), "{denial}");
}

pub(super) fn the_dns_server_runs_as_nobody(machine: &dyn Machine) {
    assert_eq!(machine.find_one(DNS_SERVER).expect("DNS is not served").uid, NOBODY);
}
