//! Records that the node on this machine is ours, so that we neither start over another's pods nor take them down.

use std::fs;
use std::path::{Path, PathBuf};

use coracle_bundle::Programs;
use coracle_config::{KUBELET_DIR, Layout, RUN_DIR};
use coracle_host::files::{self, Access, At, FileError};
use coracle_host::mounts;
use coracle_host::process::Process;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;

const FORMAT: u32 = 1;

/// It lasts as long as what it describes: until the machine restarts, or `kill_all` has run.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    format: u32,
    pub data_dir: PathBuf,
    pub server: Option<Process>,
    pub runc: PathBuf,
    /// If it was not, then a mount there is one that the kubelet made.
    pub kubelet_dir_was_mounted: bool,
}

fn claim_path() -> PathBuf {
    Path::new(RUN_DIR).join("node.json")
}

/// The kubelet's folder outlasts a restart of the machine, so it is marked separately.
#[derive(Serialize, Deserialize)]
struct Mark {
    format: u32,
    data_dir: PathBuf,
    /// The pods' folders when the node was taken down. Any others were then made by somebody else's kubelet.
    left: Option<Vec<PathBuf>>,
}

fn mark_path() -> PathBuf {
    Path::new(KUBELET_DIR).join(".coracle")
}

fn pod_folders() -> Result<Vec<PathBuf>, FileError> {
    files::list(&Path::new(KUBELET_DIR).join("pods"))
}

fn load_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, FileError> {
    Ok(files::load(path)?.and_then(|json| serde_json::from_slice(&json).ok()))
}

fn save_json(path: &Path, value: &impl Serialize) -> Result<(), FileError> {
    files::ensure_file(path, &serde_json::to_vec(value).at("write", path)?, Access::PRIVATE)
}

/// Whether a kubelet of ours, with this data dir, may clear away the folders of pods that it does not know.
fn are_ours(pods: &[PathBuf], mark: Option<Mark>, data_dir: &Path) -> bool {
    // The pods of a data dir that is gone have nobody to come back for them.
    let is_ours = |mark: &Mark| mark.data_dir == data_dir || !mark.data_dir.exists();
    let covers = |mark: Mark| mark.left.is_none_or(|left| pods.iter().all(|pod| left.contains(pod)));
    pods.is_empty() || mark.filter(is_ours).is_some_and(covers)
}

/// The name that the mount table has for a path.
pub fn resolved(path: impl AsRef<Path>) -> PathBuf {
    fs::canonicalize(&path).unwrap_or_else(|_| path.as_ref().to_owned())
}

pub fn load() -> Result<Option<Claim>, FileError> {
    load_json(&claim_path())
}

/// The data dir of the node that last ran on this machine.
pub fn last_data_dir() -> Option<PathBuf> {
    Some(load_json::<Mark>(&mark_path()).ok()??.data_dir)
}

/// Whether the kubelet's folder, and the pods in it, are those of the node with this data dir.
pub fn owns_kubelet_dir(layout: &Layout) -> bool {
    last_data_dir() == Some(resolved(layout.root())) && check(layout).is_ok()
}

pub fn check(layout: &Layout) -> Result<(), Error> {
    if let Some(other) = load()?.filter(|claim| claim.data_dir != resolved(layout.root())) {
        return Err(Error::OtherDataDir(other.data_dir));
    }
    if are_ours(&pod_folders()?, load_json(&mark_path())?, &resolved(layout.root())) {
        return Ok(());
    }
    Err(Error::ForeignPods)
}

pub fn ensure(layout: &Layout, programs: &Programs) -> Result<(), FileError> {
    let kubelet_dir = resolved(KUBELET_DIR);
    let is_mounted = mounts::load()?.iter().any(|mount| mount.point == kubelet_dir);
    let claim = Claim {
        format: FORMAT,
        data_dir: resolved(layout.root()),
        server: Process::find(std::process::id()),
        runc: programs.path("runc"),
        kubelet_dir_was_mounted: load()?.map_or(is_mounted, |earlier| earlier.kubelet_dir_was_mounted),
    };
    save_json(&claim_path(), &claim)?;
    save_json(&mark_path(), &Mark { format: FORMAT, data_dir: claim.data_dir, left: None })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Neighbour {
    None,
    /// Another node has started on this machine since ours stopped.
    Node,
}

/// Notes which pods' folders the node leaves behind. With `Neighbour::Node`, none of them are still its own.
pub fn release(claim: &Claim, neighbour: Neighbour) -> Result<(), FileError> {
    let left = if neighbour == Neighbour::None { pod_folders()? } else { Vec::new() };
    save_json(&mark_path(), &Mark { format: FORMAT, data_dir: claim.data_dir.clone(), left: Some(left) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pod_folders_are_ours_only_if_nobody_else_can_have_made_them() {
        let check = |pods: &[&str], mark: Option<(&str, Option<&[&str]>)>| {
            let paths = |names: &[&str]| names.iter().map(PathBuf::from).collect::<Vec<_>>();
            let mark = mark.map(|(dir, left)| Mark { format: FORMAT, data_dir: dir.into(), left: left.map(paths) });
            are_ours(&paths(pods), mark, Path::new("/proc"))
        };
        assert!(check(&[], None) && !check(&["a"], None));
        assert!(check(&["a"], Some(("/proc", None))) && check(&["a"], Some(("/proc", Some(&["a", "b"])))));
        assert!(!check(&["a", "c"], Some(("/proc", Some(&["a", "b"])))));
        assert!(!check(&["a"], Some(("/sys", None))) && check(&["a"], Some(("/proc/gone", None))));
    }
}
