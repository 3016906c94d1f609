//! The user's ConfigMap, which Coracle only reads, and its way to each node's server.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use coracle_api::{Controller, Kind, Mirror, NodeView, Pass, Scope, Subject, typed};
use coracle_feed::{Feed, Inbox, Topic};
use coracle_host::files::{self, Access};
use coracle_workflow::{Cause, Report};
use tracing::warn;

use crate::extras::Extras;

const CHOSEN: Scope = Scope::Fields("metadata.namespace=kube-system,metadata.name=coracle-dns");
const EXTRAS: Topic<Extras> = Topic::new("dns");
const MAX_SERVERS: usize = 3;

type Data = BTreeMap<String, String>;

fn name(text: &str) -> Option<String> {
    let name = text.trim_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (name.len() <= 253 && name.split('.').all(is_label)).then_some(name)
}

fn read_hosts(text: &str, extras: &mut Extras, problems: &mut Vec<String>) {
    for (number, line) in (1..).zip(text.lines()) {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(first) = words.next() else { continue };
        match (first.parse::<IpAddr>(), words.map(name).collect::<Option<Vec<_>>>()) {
            (Ok(address), Some(names)) if !names.is_empty() => {
                names.into_iter().for_each(|name| _ = extras.hosts.entry(name).or_default().insert(address));
            }
            _ => problems.push(format!("line {number} of hosts is left out; write an address and then names")),
        }
    }
}

fn read_stubs(text: &str, extras: &mut Extras, problems: &mut Vec<String>) {
    let written = coracle_config::yaml::parse::<Option<BTreeMap<String, Vec<String>>>>(text);
    let written =
        written.map_err(|fault| problems.push(format!("stubDomains is left out: {fault}"))).unwrap_or_default();
    let server = |text: &String| text.parse().ok().or_else(|| Some(SocketAddr::new(text.parse().ok()?, 53)));
    for (domain, servers) in written.into_iter().flatten() {
        match name(&domain).zip(servers.iter().map(server).collect::<Option<Vec<_>>>()) {
            Some((domain, servers)) if (1..=MAX_SERVERS).contains(&servers.len()) => {
                _ = extras.stubs.insert(domain, servers)
            }
            _ => problems
                .push(format!("{domain} in stubDomains is left out; give a domain one to three of IP or IP:PORT")),
        }
    }
}

/// A mistake costs only its own entry.
fn plan(data: &Data, nodes: &BTreeMap<String, NodeView>) -> (Extras, Vec<String>) {
    let (mut extras, mut problems, mut names_nodes) = (Extras::default(), Vec::new(), true);
    for (key, text) in data {
        match (key.as_str(), text.trim().parse()) {
            ("hosts", _) => read_hosts(text, &mut extras, &mut problems),
            ("stubDomains", _) => read_stubs(text, &mut extras, &mut problems),
            ("nodeNames", Ok(choice)) => names_nodes = choice,
            _ => problems
                .push(format!("{key} is left out; the keys are hosts, stubDomains, and nodeNames with true or false")),
        }
    }
    for (name, node) in nodes.iter().filter(|(_, node)| names_nodes && !node.internal_ips.is_empty()) {
        extras.hosts.entry(name.clone()).or_insert_with(|| node.internal_ips.iter().copied().collect());
    }
    (extras, problems)
}

struct Publisher(Feed, Mirror<(Subject, Data)>);

impl Pass for Publisher {
    async fn pass(&mut self, controller: &Controller) -> Result<(), Cause> {
        let (subject, data) = self.1.read().await.values().next().cloned().unwrap_or_default();
        let (extras, problems) = plan(&data, &controller.nodes().await);
        self.0.publish(&EXTRAS, &extras, &BTreeMap::new());
        controller
            .events
            .tell(Vec::from_iter(problems.into_iter().map(|problem| subject.warning("Invalid", problem))))
            .await;
        Ok(())
    }
}

/// A server's part. Runs until it is dropped.
pub async fn publish_extras(controller: Controller, feed: Feed) -> Infallible {
    let map = controller.mirror(Kind::CONFIG_MAP, CHOSEN, |map| Some((Subject::of(map), typed(&map.data["data"]))));
    controller.run("the DNS settings", Publisher(feed, map)).await
}

/// A node's part: keeps the file that [`Settings::extras`](crate::Settings) names. Runs until it is dropped.
pub async fn keep_extras(inbox: Inbox, file: PathBuf) -> Infallible {
    let mut pages = inbox.subscribe(&EXTRAS);
    loop {
        let json = serde_json::json!(pages.next().await).to_string();
        if let Err(error) = files::ensure_file(&file, json.as_bytes(), Access::PUBLIC) {
            warn!(error = %Report(&error), "cannot pass on the DNS settings");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_costs_only_its_own_entry() {
        let data = [
            ("hosts", "192.0.2.1 NAS.lan. a # note\nnas.lan 192.0.2.2\n"),
            ("stubDomains", "corp: [192.0.2.3, '[2001:db8::1]:54']\nbad: [ns.corp]"),
            ("Corefile", ""),
        ];
        let node = |name: &str| {
            (name.to_owned(), NodeView { internal_ips: vec![[192, 0, 2, 9].into()], ..Default::default() })
        };
        let (extras, problems) =
            plan(&data.map(|(key, text)| (key.to_owned(), text.to_owned())).into(), &["a", "b"].map(node).into());
        assert_eq!(format!("{:?}", extras.hosts), r#"{"a": {192.0.2.1}, "b": {192.0.2.9}, "nas.lan": {192.0.2.1}}"#);
        assert_eq!(format!("{:?}", extras.stubs), r#"{"corp": [192.0.2.3:53, [2001:db8::1]:54]}"#);
        assert_eq!(problems.len(), 3, "{problems:?}");
    }
}
