//! Which cluster the hosts belong to.

use crate::protocol::Report;

/// The cluster's ID, if there is a cluster. `known` is that of the kubeconfig. Each error is a host that is refused.
pub fn plan_cluster(name: &str, known: Option<&str>, hosts: &[(&str, &Report)]) -> Result<Option<String>, Vec<String>> {
    let ids = Vec::from_iter(hosts.iter().filter_map(|(_, report)| Some(&*report.record.as_ref()?.cluster)));
    let cluster = known.or(ids.iter().rev().copied().max_by_key(|id| ids.iter().filter(|other| *other == id).count()));
    let leave = "take it out of the file, or run `coracle uninstall` on it";
    let refusal = |(host, report): &(&str, &Report)| {
        let problem = match &report.record {
            None if report.is_occupied => {
                format!("belongs to another cluster, which `coracle up` did not make; {leave}")
            }
            Some(record) if record.cluster_name != name => {
                format!(
                    "belongs to another cluster, named {}; correct `cluster_name`, {leave}",
                    record.cluster_name.escape_debug()
                )
            }
            Some(record)
                if Some(&*record.cluster) != cluster || !record.cluster.chars().all(|c| c.is_ascii_hexdigit()) =>
            {
                let other = if known.is_some() { "the kubeconfig beside the file" } else { "the other hosts" };
                format!("belongs to another cluster than {other}; {leave}")
            }
            Some(record) if record.node != *host => {
                format!(
                    "is the node {}, which cannot be renamed; take it out of the file, run `coracle up`, and add it again",
                    record.node.escape_debug()
                )
            }
            _ => return None,
        };
        Some(format!("{host} {problem}"))
    };
    let refusals = Vec::from_iter(hosts.iter().filter_map(refusal));
    if refusals.is_empty() { Ok(cluster.map(str::to_owned)) } else { Err(refusals) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each word is a host: `-` is bare, `*` was installed by hand, and the rest are IDs.
    fn check(known: Option<&str>, hosts: &str) -> Result<Option<String>, String> {
        let report = |(n, word): (usize, &str)| {
            let record = json!({ "format": 1, "cluster": word, "cluster_name": "local", "node": n.to_string(), "stack": crate::model::Stack::default() });
            let mut report = json!({ "record": (!"-*".contains(word)).then_some(record), "is_occupied": word != "-", "digest": "", "files": {} });
            report["release"] = json!(coracle_bundle::Release::own());
            for flag in ["is_running", "is_ready", "is_upgrading", "lacks_init", "is_seeded", "is_in_sync"] {
                report[flag] = json!(false);
            }
            (n.to_string(), serde_json::from_value::<Report>(report).unwrap())
        };
        let all = Vec::from_iter(hosts.split(' ').enumerate().map(report));
        let outcome = plan_cluster("local", known, &Vec::from_iter(all.iter().map(|(name, report)| (&**name, report))));
        outcome.map_err(|refusals| refusals.iter().map(|refusal| &refusal[..1]).collect())
    }

    #[test]
    fn the_kubeconfig_or_else_most_hosts_say_which_cluster_is_meant() {
        assert_eq!([check(None, "- -"), check(None, "a - a")], [Ok(None), Ok(Some("a".into()))]);
        assert_eq!(
            [check(None, "b a a"), check(Some("b"), "b a a"), check(None, "a *")],
            ["0", "12", "1"].map(|hosts| Err(hosts.into()))
        );
    }
}
