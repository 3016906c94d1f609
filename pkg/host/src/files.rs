//! Files that are either whole or absent, whenever the power goes.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

/// The largest file that [`load`] reads. Settings, keys and records are all far smaller.
pub const LOAD_LIMIT: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path}")]
pub struct FileError {
    pub action: &'static str,
    pub path: PathBuf,
    pub source: io::Error,
}

/// Names the action and the path in an I/O error.
pub trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, FileError>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, FileError> {
        self.map_err(|source| FileError { action, path: path.to_owned(), source: source.into() })
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Reads a small file, if there is one.
pub fn load(path: &Path) -> Result<Option<Vec<u8>>, FileError> {
    let Some(file) = unless_missing(File::open(path)).at("read", path)? else { return Ok(None) };
    let mut contents = Vec::new();
    if file.take(LOAD_LIMIT + 1).read_to_end(&mut contents).at("read", path)? as u64 > LOAD_LIMIT {
        return Err(io::Error::other(format!("it is larger than {} MiB", LOAD_LIMIT >> 20))).at("read", path);
    }
    Ok(Some(contents))
}

/// A folder's entries in name order. A missing folder has none.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    let entries = unless_missing(fs::read_dir(dir)).at("list", dir)?.into_iter().flatten();
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>().at("list", dir)?;
    paths.sort();
    Ok(paths)
}

/// Who may use a file. An owner or group of `None` is the writer's own.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub mode: u32,
    pub owner: Option<u32>,
    pub group: Option<u32>,
}

impl Access {
    pub const PRIVATE: Self = Self { mode: 0o600, owner: None, group: None };
    pub const PUBLIC: Self = Self { mode: 0o644, ..Self::PRIVATE };

    fn holds_for(&self, file: &fs::Metadata) -> bool {
        file.mode() & 0o7777 == self.mode
            && self.owner.is_none_or(|owner| owner == file.uid())
            && self.group.is_none_or(|group| group == file.gid())
    }
}

/// Makes `path` hold `contents`, atomically and durably. A file that is already right is not written.
pub fn ensure_file(path: &Path, contents: &[u8], access: Access) -> Result<(), FileError> {
    let plain = fs::symlink_metadata(path).is_ok_and(|file| file.is_file() && access.holds_for(&file));
    if plain && load(path).is_ok_and(|found| found.as_deref() == Some(contents)) {
        return Ok(());
    }
    let dir = parent(path);
    ensure_dir(dir, 0o755)?;
    let write = || -> io::Result<()> {
        // Created for its owner alone, so a secret is never exposed before the mode is set.
        let mut draft = tempfile::Builder::new().prefix(".draft-").tempfile_in(dir)?;
        draft.as_file_mut().write_all(contents)?;
        fchown(draft.as_file(), access.owner, access.group)?;
        draft.as_file().set_permissions(Permissions::from_mode(access.mode))?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        Ok(())
    };
    write().at("write", path)?;
    sync_dir(dir)
}

/// Copies a program atomically and durably, also over one that runs.
pub fn copy_program(from: &Path, to: &Path) -> Result<(), FileError> {
    let mut source = File::open(from).at("read", from)?;
    ensure_dir(parent(to), 0o755)?;
    let mut write = || -> io::Result<()> {
        let mut draft = tempfile::Builder::new().prefix(".draft-").tempfile_in(parent(to))?;
        io::copy(&mut source, draft.as_file_mut())?;
        draft.as_file().set_permissions(Permissions::from_mode(0o755))?;
        draft.as_file().sync_all()?;
        Ok(draft.into_temp_path().persist(to)?)
    };
    write().at("write", to)?;
    sync_dir(parent(to))
}

/// Creates a folder with exactly `mode`, and its missing parents open to all. An existing folder keeps its mode.
pub fn ensure_dir(path: &Path, mode: u32) -> Result<(), FileError> {
    if path.is_dir() {
        return Ok(());
    }
    ensure_dir(parent(path), 0o755)?;
    match DirBuilder::new().mode(mode).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && path.is_dir() => return Ok(()),
        other => other.at("create the folder", path)?,
    }
    fs::set_permissions(path, Permissions::from_mode(mode)).at("set the mode of", path)?;
    sync_dir(parent(path))
}

/// Makes `link` a symbolic link to `target`, in place of whatever file was there.
pub fn ensure_link(link: &Path, target: &Path) -> Result<(), FileError> {
    if fs::read_link(link).is_ok_and(|found| found == target) {
        return Ok(());
    }
    ensure_dir(parent(link), 0o755)?;
    ensure_absent(link)?;
    std::os::unix::fs::symlink(target, link).at("create the link", link)
}

/// Removes a file, or a folder with all that is in it. Links are not followed.
pub fn ensure_absent(path: &Path) -> Result<(), FileError> {
    let is_dir = fs::symlink_metadata(path).is_ok_and(|found| found.is_dir());
    unless_missing(if is_dir { fs::remove_dir_all(path) } else { fs::remove_file(path) }).at("remove", path)?;
    Ok(())
}

/// Durably.
pub fn rename(from: &Path, to: &Path) -> Result<(), FileError> {
    fs::rename(from, to).at("put in place", to)?;
    sync_dir(parent(to)).and(sync_dir(parent(from)))
}

/// Swaps two files or folders in one durable step.
pub fn exchange(one: &Path, other: &Path) -> Result<(), FileError> {
    renameat2(AT_FDCWD, one, AT_FDCWD, other, RenameFlags::RENAME_EXCHANGE).at("put in place", other)?;
    sync_dir(parent(other)).and(sync_dir(parent(one)))
}

pub fn sync_dir(dir: &Path) -> Result<(), FileError> {
    File::open(dir).and_then(|dir| dir.sync_all()).at("sync", dir)
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// An exclusive lock on a folder. It ends with its process, however that ends.
#[derive(Debug)]
pub struct DirLock {
    _held: File,
}

impl DirLock {
    /// `None` means that someone else holds the lock. It writes nothing. Whoever can read a folder can lock it this
    /// way, so it is for private ones.
    pub fn try_take(dir: &Path) -> Result<Option<Self>, FileError> {
        let file = File::open(dir).at("open", dir)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { _held: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).at("lock", dir),
        }
    }

    /// Blocks for as long as someone else holds the lock. It uses a private file, so it suits a folder that all can read.
    pub fn take_public(dir: &Path) -> Result<Self, FileError> {
        let file = File::options().append(true).create(true).mode(0o600).open(dir.join(".lock")).at("lock", dir)?;
        file.lock().at("lock", dir)?;
        Ok(Self { _held: file })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_rewritten_only_when_its_contents_or_mode_differ() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a/b/key");
        let write = |contents: &[u8], access| {
            ensure_file(&path, contents, access).unwrap();
            fs::metadata(&path).unwrap()
        };
        let first = write(b"one", Access::PRIVATE);
        assert_eq!(first.mode() & 0o777, 0o600);
        assert_eq!(write(b"one", Access::PRIVATE).ino(), first.ino());
        assert_eq!(write(b"one", Access::PUBLIC).mode() & 0o777, 0o644);
        write(b"two", Access::PUBLIC);
        assert_eq!(load(&path).unwrap().unwrap(), b"two");
        assert_eq!(list(path.parent().unwrap()).unwrap(), [path]);
    }

    #[test]
    fn writing_replaces_a_link_and_spares_its_target() {
        let dir = tempfile::tempdir().unwrap();
        let (link, target) = (dir.path().join("link"), dir.path().join("target"));
        fs::write(&target, "theirs").unwrap();
        ensure_link(&link, &target).unwrap();
        ensure_file(&link, b"ours", Access::PRIVATE).unwrap();
        assert_eq!(fs::read(&target).unwrap(), b"theirs");
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert!(load(Path::new("/dev/zero")).unwrap_err().source.to_string().contains("larger than"));
    }

    #[test]
    fn a_lock_excludes_others_until_it_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let held = DirLock::try_take(dir.path()).unwrap().unwrap();
        assert!(DirLock::try_take(dir.path()).unwrap().is_none());
        drop(held);
        // A child that another test has just forked shares the descriptor until it execs.
        assert!((0..1_000_000).any(|_| DirLock::try_take(dir.path()).unwrap().is_some()));
    }
}
