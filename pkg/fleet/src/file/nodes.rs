//! The machines, and how to log in to them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use coracle_config::{NodeName, Taint, certificate_name, key_and_value};

use super::Settings;
use super::reader::{Item, Section, nearest};
use crate::marks::{self, Marks};
use crate::model::Stack;
use crate::ssh::{self, Contact, Key};

const ROLES: [&str; 3] = ["etcd", "controlplane", "worker"];
/// Each has a connection for the whole run.
const MAX_NODES: usize = 1000;

pub struct Node {
    pub name: String,
    pub contact: Contact,
    pub internal_address: Option<String>,
    pub stack: Stack,
    pub is_worker: bool,
    pub marks: Marks,
    /// Its own, beside the cluster's.
    pub settings: Settings,
}

impl Node {
    /// Where the other nodes reach it.
    pub fn cluster_address(&self) -> &str {
        self.internal_address.as_ref().unwrap_or(&self.contact.address)
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.cluster_address().parse().ok().filter(|ip: &IpAddr| !ip.is_loopback())
    }
}

/// `~` is the user's home, and a relative path starts at the file's folder.
pub fn local_path(folder: &Path, text: &str) -> PathBuf {
    let path = text
        .strip_prefix("~/")
        .zip(std::env::home_dir())
        .map_or_else(|| folder.join(text), |(rest, home)| home.join(rest));
    std::path::absolute(&path).unwrap_or(path)
}

fn read_key(
    section: &mut Section<'_>,
    [inline, path]: [&'static str; 2],
    folder: &Path,
    is_used: bool,
    has_outer: bool,
) -> Option<Key> {
    let (inline, path) = (section.text(inline), section.take(path));
    if inline.is_some() || !is_used {
        return inline.filter(|_| is_used).map(Key::Text);
    }
    let path = path?;
    // `rke config` writes this for everyone, and ssh tries it by itself.
    path.text().filter(|text| *text != "~/.ssh/id_rsa" || (has_outer && local_path(folder, text).is_file()))?;
    path.parse(|text| ssh::key_file(local_path(folder, text))).map(Key::File)
}

/// What is not given comes from `outer`.
pub fn read_keys(section: &mut Section<'_>, folder: &Path, outer: &Contact) -> Contact {
    let uses_agent = section.switch("ssh_agent_auth").unwrap_or(false) || outer.uses_agent;
    let key = read_key(section, ["ssh_key", "ssh_key_path"], folder, !uses_agent, outer.key.is_some());
    let certificate = read_key(section, ["ssh_cert", "ssh_cert_path"], folder, true, false);
    Contact {
        key: key.or(outer.key.clone()).filter(|_| !uses_agent),
        certificate: certificate.or(outer.certificate.clone()),
        uses_agent,
        ..Contact::default()
    }
}

/// The address is empty if it is missing or wrong.
fn read_contact(section: &mut Section<'_>, folder: &Path, outer: &Contact, address: Option<&Item<'_>>) -> Contact {
    let port = |text: &str| text.parse().ok().filter(|&port| port != 0).ok_or("write a number from 1 to 65535");
    Contact {
        address: address.and_then(|item| item.parse(ssh::address)).unwrap_or_default(),
        port: section.parse("port", port),
        user: section.parse("user", ssh::user),
        ..read_keys(section, folder, outer)
    }
}

pub fn read_bastion(mut section: Section<'_>, folder: &Path, outer: &Contact) -> Option<Contact> {
    section.ignore(&["ignore_proxy_env_vars"], "SSH uses no HTTP proxy");
    let address = section.take("address");
    let contact = read_contact(&mut section, folder, outer, address.as_ref());
    if address.is_none() && contact.user.is_some() {
        section.log.fault(section.line, "the bastion has no `address`; add one");
    }
    address.map(|_| contact)
}

fn read_roles(section: &mut Section<'_>) -> [bool; 3] {
    let role = |text: &str| {
        ROLES.iter().position(|role| *role == text).ok_or_else(|| match nearest(text, ROLES) {
            Some(meant) => format!("there is no role `{}`; did you mean `{meant}`?", text.escape_debug()),
            None => {
                format!("there is no role `{}`; write a list of etcd, controlplane and worker", text.escape_debug())
            }
        })
    };
    let items = section.items("role");
    if items.is_empty() {
        section.log.fault(section.line, "this node has no `role`; give it some of etcd, controlplane and worker");
    }
    let given = Vec::from_iter(items.iter().filter_map(|item| item.parse(role)));
    [0, 1, 2].map(|role| given.contains(&role))
}

fn read_marks(section: &mut Section<'_>, mut marks: Marks) -> Marks {
    for label in section.entries("labels") {
        let check = |value: &str| match key_and_value(&format!("{}={value}", label.key))? {
            (key, _) if marks::is_role_label(key) && !marks.labels.contains_key(key) => {
                Err("this label follows `role`; remove it")
            }
            _ => Ok(value.to_owned()),
        };
        if let Some(value) = label.parse(check) {
            marks.labels.insert(label.key.to_owned(), value);
        }
    }
    for item in section.items("taints") {
        let mut fields = item.section();
        let [key, value, effect] = ["key", "value", "effect"].map(|name| fields.text(name).unwrap_or_default());
        fields.ignore(&["timeAdded", "time_added"], "Kubernetes sets it");
        match Taint::parse(&format!("{key}={value}:{effect}")) {
            Ok(_) => marks.add_taint(marks::Taint { key, value, effect }),
            Err(_) => item.fault(
                "give a `key` and a `value` as for a label, and the `effect` NoSchedule, PreferNoSchedule or NoExecute",
            ),
        }
    }
    marks
}

fn read_node(mut section: Section<'_>, folder: &Path, outer: &Contact) -> Node {
    let (address, line) = (section.take("address"), section.line);
    if address.is_none() {
        section.log.fault(line, "this node has no `address`; add one");
    }
    let contact = read_contact(&mut section, folder, outer, address.as_ref());
    let name = match section.take("hostname_override") {
        Some(item) => item.parse(NodeName::parse),
        None if contact.address.is_empty() => None,
        None => NodeName::parse(&contact.address)
            .map_err(|_| section.log.fault(line, "this node's address cannot be its name; add `hostname_override`"))
            .ok(),
    };
    let [etcd, control_plane, is_worker] = read_roles(&mut section);
    let (stack, mut settings) = (Stack { etcd, control_plane }, Settings::default());
    settings.read_own_key(&mut section);
    section.ignore(&["docker_socket"], "Coracle runs containerd, not Docker");
    section.ignore(&["nodeName"], "it is Rancher's; `hostname_override` names a node");
    Node {
        name: name.map(|name| name.to_string()).unwrap_or_default(),
        internal_address: section.parse("internal_address", certificate_name),
        marks: read_marks(&mut section, Marks::of_roles(stack, is_worker)),
        contact,
        stack,
        is_worker,
        settings,
    }
}

fn this_machine(has_etcd: bool) -> Node {
    let stack = Stack { etcd: has_etcd, control_plane: true };
    Node {
        name: coracle_host::kernel::hostname().to_lowercase(),
        contact: Contact { address: "127.0.0.1".into(), ..Contact::default() },
        internal_address: None,
        stack,
        is_worker: true,
        marks: Marks::of_roles(stack, true),
        settings: Settings::default(),
    }
}

pub fn read(top: &mut Section<'_>, folder: &Path, outer: &Contact, shared: &Settings, is_local: bool) -> Vec<Node> {
    let (log, list) = (top.log, top.take("nodes"));
    let (line, items) = list.map_or((1, Vec::new()), |list| (list.line(), list.items()));
    if is_local && items.is_empty() {
        return vec![this_machine(!shared.has_external_datastore())];
    }
    let (mut nodes, mut seen) = (Vec::new(), BTreeMap::new());
    for item in &items {
        let node = read_node(item.section(), folder, outer);
        // Machines behind one address have a port each, and an internal address.
        let ssh = node.contact.port.filter(|&port| port != 22).map(|port| format!(":{port}")).unwrap_or_default();
        let own = [
            ("address", node.contact.address.clone() + &ssh),
            ("name", node.name.clone()),
            ("internal address", node.cluster_address().to_owned()),
        ];
        let clashes = own
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .filter_map(|key| Some((key.0, seen.insert(key, item.line())?)));
        if let Some((what, first)) = Vec::from_iter(clashes).first() {
            log.fault(
                item.line(),
                format!("this node has the same {what} as the one at line {first}; list each machine once"),
            );
        }
        if node.stack.etcd && shared.has_external_datastore() {
            log.fault(item.line(), "the datastore is external, so no node can have the role etcd; remove one of them");
        }
        node.settings.check_beside(shared, node.stack, log);
        nodes.push(node);
    }
    let problems = [
        (nodes.is_empty(), "there are no `nodes`; list the machines, each with its `address` and `role`"),
        (
            !nodes.is_empty() && !shared.has_external_datastore() && !nodes.iter().any(|node| node.stack.etcd),
            "no node has the role etcd; give it to one, three or five",
        ),
        (
            !nodes.is_empty() && !nodes.iter().any(|node| node.stack.control_plane),
            "no node has the role controlplane; give it to at least one",
        ),
        (is_local && nodes.len() > 1, "--local is for one node; remove the others, or that flag"),
        (nodes.len() > MAX_NODES, "there are over 1000 nodes; join the others with `coracle agent`"),
    ];
    problems.iter().filter(|(holds, _)| *holds).for_each(|(_, problem)| log.fault(line, problem));
    let members = nodes.iter().filter(|node| node.stack.etcd).count();
    if members > 0 && members % 2 == 0 {
        log.notice(line, format!("{members} etcd hosts outlive no more failures than {} do", members - 1));
    }
    nodes
}
