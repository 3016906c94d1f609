//! Which of the built-in parts run.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::Error;
use crate::values::Values;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Dns,
    Ingress,
    LoadBalancer,
    Volumes,
    Metrics,
    Runtimes,
    NetworkPolicy,
    Helm,
}

impl Part {
    pub const ALL: [Self; 8] = [
        Self::Dns,
        Self::Ingress,
        Self::LoadBalancer,
        Self::Volumes,
        Self::Metrics,
        Self::Runtimes,
        Self::NetworkPolicy,
        Self::Helm,
    ];
}

/// What a node must know of them before any server answers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeFeatures {
    pub serves_dns: bool,
    pub enforces_policy: bool,
    pub runs_kube_proxy: bool,
}

/// What `--disable` calls them. The first name of each is k3s's.
const NAMES: [(&str, Part); 9] = [
    ("coredns", Part::Dns),
    ("dns", Part::Dns),
    ("traefik", Part::Ingress),
    ("ingress", Part::Ingress),
    ("servicelb", Part::LoadBalancer),
    ("local-storage", Part::Volumes),
    ("metrics-server", Part::Metrics),
    ("metrics", Part::Metrics),
    ("runtimes", Part::Runtimes),
];
const SWITCHES: [(&str, Part); 2] =
    [("disable-network-policy", Part::NetworkPolicy), ("disable-helm-controller", Part::Helm)];

#[derive(Clone, Debug, PartialEq)]
pub struct Features {
    disabled: BTreeSet<Part>,
    /// Files and folders in `server/manifests`.
    pub disabled_addons: BTreeSet<String>,
    /// `None` is `storage` in each node's data dir.
    pub storage_path: Option<PathBuf>,
    pub runs_kube_proxy: bool,
}

/// `None` is an add-on of the user's. A name that is nearly a part's is taken for a slip.
fn find_part(text: &str) -> Result<Option<Part>, &'static str> {
    let is_near = |name: &str| name.len() > 3 && strsim::damerau_levenshtein(&text.to_lowercase(), name) <= 1;
    match NAMES.iter().find(|(name, _)| *name == text) {
        None if NAMES.iter().any(|(name, _)| is_near(name)) => Err(
            "choose from coredns, traefik, servicelb, local-storage, metrics-server and runtimes, or name an add-on",
        ),
        found => Ok(found.map(|(_, part)| *part)),
    }
}

impl Features {
    pub(crate) fn from_values(values: &Values) -> Result<Self, Error> {
        let named = values.list("disable", |text| find_part(text).map(|part| (part, text.to_owned())))?;
        let mut disabled: BTreeSet<Part> = named.iter().filter_map(|(part, _)| *part).collect();
        for (switch, part) in SWITCHES {
            disabled.extend(values.switch(switch)?.then_some(part));
        }
        Ok(Self {
            disabled,
            disabled_addons: named.into_iter().filter(|(part, _)| part.is_none()).map(|(_, name)| name).collect(),
            storage_path: values.path("default-local-storage-path")?,
            runs_kube_proxy: !values.switch("disable-kube-proxy")?,
        })
    }

    pub fn runs(&self, part: Part) -> bool {
        !self.disabled.contains(&part)
    }

    pub fn on_nodes(&self) -> NodeFeatures {
        let [serves_dns, enforces_policy] = [Part::Dns, Part::NetworkPolicy].map(|part| self.runs(part));
        NodeFeatures { serves_dns, enforces_policy, runs_kube_proxy: self.runs_kube_proxy }
    }

    /// The parts that are off, as k3s calls them.
    pub fn disabled_names(&self) -> impl Iterator<Item = &'static str> {
        let name = |part: &Part| NAMES.iter().chain(&SWITCHES).find(|(_, named)| named == part).map(|(name, _)| *name);
        self.disabled.iter().filter_map(name).map(|name| name.trim_start_matches("disable-"))
    }
}
