//! Waits for the kernel's notifications.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::files::{At, FileError};

#[expect(unsafe_code, reason = "tokio has no safe way to await a pidfd or an inotify descriptor")]
pub(crate) fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, and this crate never replaces it, so it stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Notices files that arrive in a folder.
pub struct Arrivals {
    dir: PathBuf,
    inotify: Inotify,
    readiness: AsyncFd<OwnedFd>,
}

impl Arrivals {
    pub fn watch(dir: &Path) -> Result<Self, FileError> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).at("watch", dir)?;
        inotify.add_watch(dir, AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVED_TO).at("watch", dir)?;
        let readiness = inotify.as_fd().try_clone_to_owned().and_then(register).at("watch", dir)?;
        Ok(Self { dir: dir.to_owned(), inotify, readiness })
    }

    /// Waits until a file has been written and closed, or moved in. Cancelling loses nothing.
    pub async fn next(&self) -> Result<(), FileError> {
        let read = |_: &OwnedFd| self.inotify.read_events().map_err(io::Error::from);
        self.readiness.async_io(Interest::READABLE, read).await.map(drop).at("watch", &self.dir)
    }
}

/// Notices changes in a set of folders, and knows which of their files are still being written.
pub struct Changes {
    inotify: Inotify,
    readiness: AsyncFd<OwnedFd>,
    watched: HashMap<WatchDescriptor, PathBuf>,
    unclosed: BTreeSet<PathBuf>,
}

impl Changes {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        let readiness = inotify.as_fd().try_clone_to_owned().and_then(register)?;
        Ok(Self { inotify, readiness, watched: HashMap::new(), unclosed: BTreeSet::new() })
    }

    /// Watches a folder, or what a link leads to. It can be repeated.
    pub fn add(&mut self, path: &Path) -> Result<(), FileError> {
        use AddWatchFlags as Is;
        let entries = Is::IN_CREATE | Is::IN_DELETE | Is::IN_MOVE | Is::IN_DELETE_SELF | Is::IN_MOVE_SELF;
        let watch = self.inotify.add_watch(path, entries | Is::IN_MODIFY | Is::IN_CLOSE_WRITE).at("watch", path)?;
        self.watched.insert(watch, path.to_owned());
        Ok(())
    }

    /// Waits until [`Self::take`] may have something. Cancelling loses nothing.
    pub async fn wait(&self) -> io::Result<()> {
        self.readiness.readable().await.map(|mut ready| ready.clear_ready())
    }

    /// What has changed since the last call.
    pub fn take(&mut self) -> BTreeSet<PathBuf> {
        let mut touched = BTreeSet::new();
        for event in std::iter::from_fn(|| self.inotify.read_events().ok()).flatten() {
            let Some(watched) = self.watched.get(&event.wd) else {
                // The kernel's queue ran over, perhaps with a closing in it.
                self.unclosed.clear();
                continue;
            };
            let path = event.name.map_or_else(|| watched.clone(), |name| watched.join(name));
            match event.mask {
                AddWatchFlags::IN_MODIFY => _ = self.unclosed.insert(path.clone()),
                AddWatchFlags::IN_IGNORED => _ = self.watched.remove(&event.wd),
                _ => _ = self.unclosed.remove(&path),
            }
            touched.insert(path);
        }
        touched
    }

    /// As of the last [`Self::take`].
    pub fn is_being_written(&self, path: &Path) -> bool {
        self.unclosed.contains(path)
    }
}
