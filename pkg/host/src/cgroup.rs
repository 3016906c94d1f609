//! Which cgroups this machine offers.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::files::{self, At, FileError};
use crate::mounts::{self, Mount};

const ROOT: &str = "/sys/fs/cgroup";
/// Processes fork while they are being moved, so one pass may not empty a cgroup.
const MOVE_PASSES: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cgroups {
    pub version: Version,
    pub controllers: BTreeSet<String>,
}

impl Cgroups {
    pub fn load() -> Result<Self, FileError> {
        let unified = fs::read_to_string(Path::new(ROOT).join("cgroup.controllers")).ok();
        Ok(Self::from_observed(unified.as_deref(), &mounts::load()?))
    }

    fn from_observed(unified: Option<&str>, mounts: &[Mount]) -> Self {
        if let Some(controllers) = unified {
            return Self {
                version: Version::V2,
                controllers: controllers.split_whitespace().map(Into::into).collect(),
            };
        }
        // A mount that was covered by a later one is still listed, but its folder is gone.
        let v1 = mounts.iter().filter(|mount| mount.kind == "cgroup" && mount.point.join("tasks").exists());
        Self { version: Version::V1, controllers: v1.flat_map(|mount| mount.options.clone()).collect() }
    }

    /// Lets new cgroups under the root have controllers.
    ///
    /// In a container the visible root is an ordinary v2 cgroup, which may not both hold processes and hand
    /// controllers down. Its processes move to a leaf. The machine's true root is exempt and is left alone.
    pub fn ensure_delegated(&self) -> Result<(), FileError> {
        let root = Path::new(ROOT);
        if self.version == Version::V1 || !root.join("cgroup.type").exists() {
            return Ok(());
        }
        let (members, leaf) = (root.join("cgroup.procs"), root.join("init"));
        for _ in 0..MOVE_PASSES {
            let pids = fs::read_to_string(&members).at("read", &members)?;
            if pids.is_empty() {
                break;
            }
            if !leaf.exists() {
                fs::create_dir(&leaf).at("create the cgroup", &leaf)?;
            }
            for pid in pids.lines() {
                // One that has just ended cannot be moved. One that stays makes the write below fail.
                let _ = fs::write(leaf.join("cgroup.procs"), pid);
            }
        }
        let control = root.join("cgroup.subtree_control");
        let request: Vec<String> = self.controllers.iter().map(|name| format!("+{name}")).collect();
        fs::write(&control, request.join(" ")).at("enable controllers in", &control)
    }
}

/// Removes the empty cgroups at and below each top-level one with this name, in every hierarchy.
pub fn remove_empty(name: &str) {
    let hierarchies = files::list(Path::new(ROOT)).unwrap_or_default();
    for hierarchy in hierarchies.iter().map(AsRef::as_ref).chain([Path::new(ROOT)]) {
        remove_tree(&hierarchy.join(name));
    }
}

fn remove_tree(cgroup: &Path) {
    for child in files::list(cgroup).unwrap_or_default().iter().filter(|child| child.is_dir()) {
        remove_tree(child);
    }
    // The kernel refuses while it is in use, which is the protection wanted.
    let _ = fs::remove_dir(cgroup);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v1_controllers_come_from_the_mounts_that_are_visible() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("tasks"), "").unwrap();
        let table = format!("c {} cgroup cpu,cpuacct 0 0\nc /covered cgroup memory 0 0\n", dir.path().display());
        let found = Cgroups::from_observed(None, &mounts::parse(table.as_bytes()));
        assert_eq!(
            (found.version, Vec::from_iter(found.controllers)),
            (Version::V1, vec!["cpu".into(), "cpuacct".into()])
        );
    }

    #[test]
    fn a_unified_root_names_its_own_controllers() {
        let found = Cgroups::from_observed(Some("cpu pids\n"), &[]);
        assert_eq!(found.version, Version::V2);
        assert!(found.controllers.contains("pids") && !found.controllers.contains("memory"));
    }
}
