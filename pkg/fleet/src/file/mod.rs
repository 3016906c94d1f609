//! `cluster.yml`, in RKE's format.

mod addons;
mod nodes;
mod reader;
mod services;
mod settings;
mod strategy;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};

pub use addons::Addon;
use coracle_config::{tree, yaml};
use coracle_host::files;
use coracle_workflow::Report;
pub use nodes::Node;
pub use settings::Settings;
pub use strategy::Strategy;

use self::reader::{Item, Log, Section};
use crate::ssh::Contact;

/// RKE's, which says nothing about which cluster is meant.
pub const DEFAULT_NAME: &str = "local";

pub struct ClusterFile {
    /// What is ignored or replaced, each with its line.
    pub notices: Vec<String>,
    pub(crate) path: PathBuf,
    pub(crate) name: String,
    pub(crate) is_local: bool,
    pub(crate) nodes: Vec<Node>,
    /// The keys of a node that names none.
    pub(crate) login: Contact,
    pub(crate) bastion: Option<Contact>,
    pub(crate) settings: Settings,
    pub(crate) addons: Vec<Addon>,
    pub(crate) strategy: Strategy,
}

/// All that is wrong with a file.
#[derive(Debug, thiserror::Error)]
pub struct Faults(Vec<String>);

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0[..] {
            [only] => f.write_str(only),
            all => write!(f, "the file has {} faults, and no host was contacted:\n{}", all.len(), all.join("\n")),
        }
    }
}

impl ClusterFile {
    /// It reads the local files that this one names, and connects to nothing.
    pub fn load(path: &Path, is_local: bool) -> Result<Self, Faults> {
        let refuse = |message: String| Faults(vec![message]);
        let bytes = files::load(path).map_err(|error| refuse(Report(&error).to_string()))?;
        let absent =
            || refuse(format!("there is no file {}; create it, or name another with --config", path.display()));
        let text = yaml::decode(&bytes.or(is_local.then(Vec::new)).ok_or_else(absent)?);
        Self::parse(
            path,
            &text.ok_or_else(|| refuse(format!("{} is not UTF-8; save it as that", path.display())))?,
            is_local,
        )
    }

    fn parse(path: &Path, text: &str, is_local: bool) -> Result<Self, Faults> {
        let show = |(line, message): (usize, String)| format!("{}, line {line}: {message}", path.display());
        let tree = tree::parse(text).map_err(|fault| Faults(vec![show((fault.line, fault.message))]))?;
        let log = Log::default();
        let mut file = Self::read(path, Item::root(&log, &tree).section(), is_local);
        let faults = Vec::from_iter(log.faults.take().into_iter().map(show));
        let mut notices = Vec::from_iter(log.notices.take().into_iter().map(|(message, line)| (line, message)));
        notices.sort();
        file.notices = notices.into_iter().map(show).collect();
        if faults.is_empty() { Ok(file) } else { Err(Faults(faults)) }
    }

    fn read(path: &Path, mut top: Section<'_>, is_local: bool) -> Self {
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut settings = Settings::default();
        services::read(&mut top, &mut settings);
        settings.read_own_key(&mut top);
        settings.check(top.log);
        let login = nodes::read_keys(&mut top, folder, &Contact::default());
        let bastion = nodes::read_bastion(top.section("bastion_host"), folder, &login);
        let nodes = nodes::read(&mut top, folder, &login, &settings, is_local);
        top.ignore(
            &["docker_socket", "ignore_docker_version", "enable_cri_dockerd"],
            "Coracle runs containerd, not Docker",
        );
        top.ignore(&["system_images"], "Coracle pulls no images");
        top.ignore(&["kubernetes_version"], &format!("this is {}", coracle_bundle::Release::own()));
        top.ignore(&["prefix_path", "win_prefix_path"], "to move the data, set `data-dir` under `coracle`");
        top.ignore(&["cloud_provider"], "deploy your cloud's controller as an add-on");
        top.ignore(&["restore"], "restore a snapshot on a server, with --cluster-reset");
        top.ignore(&["rotate_certificates"], "certificates renew themselves");
        top.ignore(&["rotate_encryption_key"], "run `coracle secrets-encrypt rotate-keys` on a server");
        Self {
            notices: Vec::new(),
            path: path.to_owned(),
            name: top.parse("cluster_name", crate::ssh::user).unwrap_or(DEFAULT_NAME.into()),
            addons: addons::read(&mut top, folder),
            strategy: Strategy::read(
                top.section("upgrade_strategy"),
                nodes.iter().filter(|node| node.is_worker).count(),
            ),
            is_local,
            nodes,
            login,
            bastion,
            settings,
        }
    }

    pub(crate) fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    #[cfg(test)]
    pub(crate) fn of(text: &str) -> Self {
        Self::parse(Path::new("cluster.yml"), text, false).unwrap_or_else(|faults| panic!("{faults}"))
    }
}
