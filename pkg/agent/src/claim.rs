//! Records that the node on this machine is ours, so that we neither start over another's pods nor take them down.

use std::fs;
use std::path::{Path, PathBuf};

use coracle_bundle::Programs;
use coracle_config::{KUBELET_DIR, Layout, RUN_DIR};
use coracle_host::files::{self, Access, FileError};
use coracle_host::mounts;
use coracle_host::process::Process;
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
fn marker_path() -> PathBuf {
    Path::new(KUBELET_DIR).join(".coracle")
}

/// The name that the mount table has for a path.
pub fn resolved(path: impl AsRef<Path>) -> PathBuf {
    fs::canonicalize(&path).unwrap_or_else(|_| path.as_ref().to_owned())
}

pub fn load() -> Result<Option<Claim>, FileError> {
    Ok(files::load(&claim_path())?.and_then(|json| serde_json::from_slice(&json).ok()))
}

pub fn check(layout: &Layout) -> Result<(), Error> {
    if let Some(other) = load()?.filter(|claim| claim.data_dir != resolved(layout.root())) {
        return Err(Error::OtherDataDir(other.data_dir));
    }
    if marker_path().exists() || files::list(&Path::new(KUBELET_DIR).join("pods"))?.is_empty() {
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
    let json = serde_json::to_vec(&claim).map_err(|error| FileError {
        action: "write",
        path: claim_path(),
        source: error.into(),
    })?;
    files::ensure_file(&claim_path(), &json, Access::PRIVATE)?;
    files::ensure_file(&marker_path(), b"", Access::PUBLIC)
}
