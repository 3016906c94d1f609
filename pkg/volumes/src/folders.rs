//! Makes and removes the folders on a node.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::{fs, io};

use coracle_host::files::{self, Access, At};
use coracle_host::mounts;
use coracle_workflow::{Cause, Report};

use crate::{Orders, Outcomes};

/// Marks a folder in which this node has made volumes. It holds the format's version.
const MARK: &str = ".coracle-volumes";

pub fn carry_out(orders: &Orders, root: &Path) -> Outcomes {
    let made = orders.make.iter().map(|name| (name, make(root, name)));
    let removed = orders.remove.iter().map(|path| (path, remove(Path::new(path))));
    let explain = |error: Cause| format!("{}; see to that on the node", Report(&*error));
    made.chain(removed).map(|(order, outcome)| (order.clone(), outcome.map_err(explain))).collect()
}

fn is_volume_name(name: &str) -> bool {
    name.starts_with("pvc-") && !name.contains('/')
}

fn make(root: &Path, name: &str) -> Result<PathBuf, Cause> {
    let path = Some(root.join(name)).filter(|_| is_volume_name(name)).ok_or("that is no name for a volume")?;
    // A pod may run as any user. The root keeps the machine's own users out.
    files::ensure_dir(root, 0o700)?;
    files::ensure_file(&root.join(MARK), b"1\n", Access::PUBLIC)?;
    files::ensure_dir(&path, 0o777)?;
    Ok(path)
}

/// A pod can nest folders deeper than any stack, so they are moved up and not descended into.
fn empty(volume: &Path) -> io::Result<()> {
    let entries = |dir: &Path| {
        fs::read_dir(dir).map(|all| all.map(|entry| entry.and_then(|it| Ok((it.path(), it.file_type()?.is_dir())))))
    };
    while fs::read_dir(volume)?.next().is_some() {
        for entry in entries(volume)? {
            let (path, is_dir) = entry?;
            if !is_dir {
                fs::remove_file(path)?;
                continue;
            }
            for inner in entries(&path)? {
                match inner? {
                    (inner, true) => fs::rename(&inner, volume.join(RandomState::new().hash_one(&inner).to_string()))?,
                    (inner, false) => fs::remove_file(inner)?,
                }
            }
            fs::remove_dir(path)?;
        }
    }
    Ok(())
}

fn remove(path: &Path) -> Result<PathBuf, Cause> {
    let name = path.file_name().filter(|name| is_volume_name(&name.to_string_lossy()));
    let is_marked = |root: &&Path| root.is_absolute() && root.join(MARK).is_file();
    let Some((root, name)) = path.parent().filter(is_marked).zip(name) else {
        return Err(format!("{} is not among this node's volumes, or its disk is not mounted", path.display()).into());
    };
    let root = root.canonicalize().at("find", root)?;
    let path = root.join(name);
    if let Some(mount) = mounts::load()?.iter().find(|mount| mount.point.starts_with(&path)) {
        return Err(format!("{} is still mounted", mount.point.display()).into());
    }
    if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        empty(&path).at("empty", &path)?;
    }
    files::ensure_absent(&path)?;
    files::sync_dir(&root)?;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_volume_of_any_depth_is_removed_on_a_small_stack() {
        let disk = tempfile::tempdir().unwrap();
        let volume = make(disk.path(), "pvc-1").unwrap();
        let (deep, outer) = (volume.join("deep"), volume.join("outer"));
        fs::create_dir(&deep).unwrap();
        for _ in 0..3000 {
            fs::create_dir(&outer).and_then(|()| fs::rename(&deep, outer.join("a"))).unwrap();
            fs::rename(&outer, &deep).unwrap();
        }
        let removal = std::thread::Builder::new().stack_size(128 << 10).spawn(move || remove(&volume).unwrap());
        assert!(!removal.unwrap().join().unwrap().exists());
    }

    #[test]
    fn removal_stays_inside_the_volume() {
        let disk = tempfile::tempdir().unwrap();
        let (root, outside) = (disk.path().join("storage"), disk.path().join("pvc-outside"));
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("precious"), "").unwrap();
        let volume = make(&root, "pvc-1").unwrap();
        symlink(&outside, volume.join("link")).unwrap();
        symlink(&outside, root.join("pvc-link")).unwrap();

        for refused in [outside.clone(), root.clone(), volume.join(".."), root.join("../pvc-outside")] {
            assert!(remove(&refused).is_err(), "{}", refused.display());
        }
        assert!(make(&root, "pvc-1/../../x").is_err());
        for removed in [&volume, &volume, &root.join("pvc-link")] {
            remove(removed).unwrap();
        }
        assert!(outside.join("precious").exists());
        assert_eq!(files::list(&root).unwrap(), [root.join(MARK)]);
    }
}
