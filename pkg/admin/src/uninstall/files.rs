//! Which files an uninstall removes.

use std::path::{Path, PathBuf};

use coracle_backup::{Shelves, Snapshot};
use coracle_bundle::Bundle;
use coracle_config::{CONFIG_DIR, KUBELET_DIR, Layout, SnapshotSettings};
use coracle_host::files::{self, FileError};
use coracle_host::mounts;
use coracle_workflow::Cause;

/// Made by a node's programs, and removed only if nothing else has come to use them. Inner ones come first.
const SHARED_FOLDERS: [&str; 11] = [
    "/var/lib/cni/results",
    "/var/lib/cni",
    "/run/containerd/runc",
    "/run/containerd/s",
    "/run/containerd",
    "/run/netns",
    "/etc/cni/net.d",
    "/etc/cni",
    "/opt/cni/bin",
    "/opt/cni",
    "/run/cni",
];

#[derive(Default)]
pub struct Removal {
    /// Each goes with all that is in it, but for what is kept or mounted there.
    pub trees: Vec<PathBuf>,
    pub kept: Vec<PathBuf>,
    /// These go if they are empty by then.
    folders: Vec<PathBuf>,
    mark: Option<PathBuf>,
}

/// Shows that a data dir was Coracle's, for as long as an uninstall has left something in it.
fn mark(layout: &Layout) -> PathBuf {
    layout.root().join(".coracle")
}

/// A folder that merely has an `agent` or a `server` in it is not.
pub fn is_data_dir(layout: &Layout) -> bool {
    let signs = [layout.bootstrapped_mark(), layout.databases().join("coracle.db"), layout.etcd().join("member.json")];
    signs.into_iter().chain([layout.agent().join("node-password"), mark(layout)]).any(|sign| sign.exists())
}

fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

fn has_files(dir: &Path) -> bool {
    files::list(dir).is_ok_and(|entries| !entries.is_empty())
}

/// The largest parts of `tree` that hold nothing of `spared`.
fn split(tree: &Path, spared: &[PathBuf]) -> Result<Vec<PathBuf>, FileError> {
    if spared.iter().any(|path| path == tree) {
        Ok(Vec::new())
    } else if spared.iter().any(|path| path.starts_with(tree)) && !tree.is_symlink() {
        Ok(files::list(tree)?.iter().map(|inner| split(inner, spared)).collect::<Result<Vec<_>, _>>()?.concat())
    } else {
        Ok(vec![tree.to_owned()])
    }
}

impl Removal {
    /// The data dir may be a folder that others use too, so only Coracle's own names in it are touched.
    pub fn add_data_dir(&mut self, layout: &Layout, snapshots: &SnapshotSettings, purge: bool) -> Result<(), Cause> {
        let (layout, shelf) = (Layout::new(resolved(layout.root())), resolved(&snapshots.dir));
        let is_ours =
            |path: &PathBuf| Bundle::is_unpacked_folder(path) || path.ends_with(".lock") || path.ends_with(".draft");
        self.trees.extend(files::list(&layout.bundles())?.into_iter().filter(is_ours));
        self.trees.extend([layout.logs(), layout.processes(), layout.upgrade(), layout.agent(), layout.server()]);
        let (saved, is_elsewhere) = (Shelves::new(snapshots).list_on_disk()?, !shelf.starts_with(layout.server()));
        if purge {
            // Others may keep their files in that folder too.
            let is_own = |name: &String| {
                name.rsplit_once('-').is_some_and(|(series, _)| series.ends_with(&format!("-{}", snapshots.node)))
            };
            let own = saved.into_iter().map(|listed| listed.name).filter(is_own).map(|name| shelf.join(name));
            self.trees
                .extend(own.filter(|path| is_elsewhere && Snapshot::open(path).is_ok()).chain([layout.storage()]));
        } else {
            // A snapshot is useless without its token.
            self.kept.extend((!saved.is_empty() || is_elsewhere || snapshots.s3.is_some()).then(|| layout.token()));
            self.kept.extend([shelf, layout.storage(), layout.manifests()].into_iter().filter(|dir| has_files(dir)));
        }
        self.folders.extend([layout.storage(), layout.bundles(), layout.root().to_owned()]);
        self.mark = Some(mark(&layout));
        Ok(())
    }

    pub fn add_node(&mut self) -> Result<(), FileError> {
        let kubelet = resolved(Path::new(KUBELET_DIR));
        let is_ours = |path: &PathBuf| {
            path.file_name().is_some_and(|name| {
                ["coracle-", "cni-loopback-"].iter().any(|start| name.to_string_lossy().starts_with(start))
            })
        };
        self.trees.extend(files::list(Path::new(SHARED_FOLDERS[0]))?.into_iter().filter(is_ours));
        self.trees.extend(["/var/log/pods", "/var/log/containers"].map(|dir| resolved(Path::new(dir))));
        // It may be a disk of its own, which is emptied.
        self.trees.extend(files::list(&kubelet)?);
        self.folders.extend(SHARED_FOLDERS.map(PathBuf::from).into_iter().chain([kubelet]));
        Ok(())
    }

    /// The settings files are the user's own work.
    pub fn add_settings(&mut self, purge: bool) {
        let dir = resolved(Path::new(CONFIG_DIR));
        self.trees.push(dir.join("node"));
        let own = ["config.yaml", "config.yaml.d", "registries.yaml"].map(|name| dir.join(name));
        if purge {
            self.trees.extend(own)
        } else {
            self.kept.extend(own)
        }
        self.folders.extend([dir.join("services"), dir]);
    }

    /// Leaves out what is not there, and keeps every mount at or below a tree, but those that `going` covers.
    pub fn settle(&mut self, going: &[PathBuf]) -> Result<(), FileError> {
        let is_inside = |point: &Path, roots: &[PathBuf]| roots.iter().any(|root| point.starts_with(root));
        let points = mounts::load()?.into_iter().map(|mount| mount.point);
        self.kept.extend(points.filter(|point| is_inside(point, &self.trees) && !is_inside(point, going)));
        [&mut self.trees, &mut self.kept]
            .into_iter()
            .for_each(|all| all.retain(|path| path.symlink_metadata().is_ok()));
        self.kept.sort();
        self.kept.dedup();
        Ok(())
    }

    pub fn run(&mut self) -> Result<(), FileError> {
        self.settle(&[])?;
        self.mark.iter().try_for_each(|mark| files::ensure_file(mark, b"", files::Access::PUBLIC))?;
        for tree in &self.trees {
            split(tree, &self.kept)?.iter().try_for_each(|part| files::ensure_absent(part))?;
        }
        let is_cleared = |mark: &&PathBuf| self.kept.iter().all(|path| !path.starts_with(mark.with_file_name("")));
        self.mark.iter().filter(is_cleared).try_for_each(|mark| files::ensure_absent(mark))?;
        // It fails for one that is in use.
        self.folders.iter().for_each(|dir| _ = std::fs::remove_dir(dir));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_spared_stays_with_the_folders_above_it() {
        let dir = tempfile::tempdir().unwrap();
        let at = |path: &str| dir.path().join(path);
        ["a/b/kept/inner", "a/b/gone", "a/bb"].iter().for_each(|path| std::fs::create_dir_all(at(path)).unwrap());
        assert_eq!(split(&at("a"), &[at("a/b/kept")]).unwrap(), [at("a/b/gone"), at("a/bb")]);
        assert_eq!(split(&at("a"), &[at("ab")]).unwrap(), [at("a")]);
    }
}
