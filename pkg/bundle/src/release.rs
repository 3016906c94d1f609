//! The versions of Coracle and of what it bundles, read from the same pins that the bundle is built from.

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) const PINS: [&str; 3] = [
    include_str!("../../../cmd/kube/go.mod"),
    include_str!("../../../cmd/kube/runc/go.mod"),
    include_str!("../../../cmd/kube/helm/go.mod"),
];

/// The version of a Go module in the bundle, with its `v`.
pub fn pin(module: &str) -> Option<&'static str> {
    let words: Vec<&str> = PINS.iter().flat_map(|file| file.split_whitespace()).collect();
    words.windows(2).find(|pair| pair[0] == module && pair[1].starts_with('v')).map(|pair| pair[1])
}

/// It is written `v0.1.0 (Kubernetes v1.37.3)`. Every release reads that from every other's `--version`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Release {
    coracle: [u32; 3],
    kubernetes: [u32; 3],
}

fn numbers(version: &str) -> Option<[u32; 3]> {
    let core = version.strip_prefix('v')?.split(['-', '+']).next()?;
    core.split('.').map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

impl Release {
    pub fn own() -> Self {
        let both = numbers(concat!("v", env!("CARGO_PKG_VERSION"))).zip(pin("k8s.io/kubernetes").and_then(numbers));
        let (coracle, kubernetes) = both.expect("the manifests give both versions");
        Self { coracle, kubernetes }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (coracle, kubernetes) = text.strip_suffix(')')?.split_once(" (Kubernetes ")?;
        Some(Self { coracle: numbers(coracle)?, kubernetes: numbers(kubernetes)? })
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.coracle > other.coracle || self.kubernetes > other.kubernetes
    }

    /// The error gives the cause and the remedy.
    pub fn check_step_to(&self, next: &Self) -> Result<(), String> {
        let [major, minor, _] = self.kubernetes;
        if self.is_newer_than(next) {
            Err(format!(
                "{next} is older than {self}; to go back, install it afresh and restore a snapshot of its time"
            ))
        } else if next.kubernetes[..2] > [major, minor + 1][..] {
            Err(format!(
                "{next} is too far from {self}; upgrade to a release with Kubernetes {major}.{} first",
                minor + 1
            ))
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [coracle, kubernetes] = [self.coracle, self.kubernetes].map(|[a, b, c]| format!("v{a}.{b}.{c}"));
        write!(f, "{coracle} (Kubernetes {kubernetes})")
    }
}

impl From<Release> for String {
    fn from(release: Release) -> Self {
        release.to_string()
    }
}

impl TryFrom<String> for Release {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("it names no release")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_goes_forward_by_at_most_one_minor_version_of_kubernetes() {
        let release = |coracle, kubernetes| Release::parse(&format!("v{coracle} (Kubernetes v{kubernetes})")).unwrap();
        let allows =
            |coracle, kubernetes| release("0.2.0", "1.37.3").check_step_to(&release(coracle, kubernetes)).is_ok();
        assert!(allows("0.2.0", "1.37.3") && allows("0.10.0", "1.37.10") && allows("0.3.0-rc.1", "1.38.0"));
        assert!(!allows("0.3.0", "1.39.0") && !allows("0.3.0", "2.0.0"));
        assert!(!allows("0.1.9", "1.37.3") && !allows("0.3.0", "1.37.2"));
        assert_eq!(Release::parse(&Release::own().to_string()), Some(Release::own()));
    }
}
