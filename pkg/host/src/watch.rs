//! Waits for the kernel's notifications.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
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
