//! A server's status, for Prometheus.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::status::Status;

pub fn render(status: &Status) -> String {
    let mut registry = Registry::with_prefix("coracle");
    // Each series has at most one label.
    let mut gauge = |name: &str, help: &str, label: &'static str, series: Vec<(String, i64)>| {
        let family = Family::<Vec<(&str, String)>, Gauge>::default();
        for (text, value) in series {
            let labels = Vec::from_iter((!label.is_empty()).then(|| (label, text.replace(['"', '\\', '\n'], "_"))));
            family.get_or_create(&labels).set(value);
        }
        registry.register(name, help, family);
    };
    let one = |value: Option<i64>| Vec::from_iter(value.map(|value| (String::new(), value)));
    let (components, datastore) = (status.components.iter(), status.datastore.as_ref());
    let usage = datastore.and_then(|datastore| datastore.usage.as_ref());

    gauge("build_info", "The release", "release", status.release.iter().map(|text| (text.clone(), 1)).collect());
    gauge("ready", "Whether the server has started", "", one(Some((status.state == "ready").into())));
    gauge("api_ready", "Whether the API is ready", "", one(Some(status.api_is_ready.into())));
    let up = components.clone().map(|found| (found.name.clone(), found.pid.is_some().into()));
    gauge("component_up", "Whether it runs", "component", up.collect());
    let exits = components.map(|found| (found.name.clone(), found.exits.into()));
    gauge("component_exits", "How often it has ended since the server started", "component", exits.collect());
    gauge("datastore_up", "Whether it answers, with no alarm", "", one(datastore.map(|found| found.is_healthy.into())));
    gauge("datastore_revision", "Its newest revision", "", one(usage.map(|usage| usage.revision)));
    gauge("datastore_size_bytes", "Its size", "", one(usage.map(|usage| usage.size_bytes)));
    gauge("datastore_used_bytes", "Its size without free space", "", one(usage.map(|usage| usage.used_bytes)));
    let members = status.members.iter().map(|member| (member.node.clone(), member.is_well.into()));
    gauge("member_up", "Whether the etcd member has a leader", "node", members.collect());
    let ends = status.certificates.iter().map(|found| (found.file.display().to_string(), found.expires));
    gauge("certificate_expiry_timestamp_seconds", "When it ends", "file", ends.collect());
    let newest = status.last_snapshot.as_ref().map(|snapshot| snapshot.created);
    gauge("last_snapshot_timestamp_seconds", "When the newest on disk was taken", "", one(newest));

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}
