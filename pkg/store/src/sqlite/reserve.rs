//! Disk space that is held back, so that a full disk still has room for the deletes and the compaction that free it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use rustix::fs::{FallocateFlags, fallocate};

/// Enough to checkpoint a write-ahead log of the usual size, and then to fill one again.
const BYTES: u64 = 16 << 20;

pub(super) struct Reserve(pub PathBuf);

impl Reserve {
    /// Sets the space aside if there is as much again, so that the disk is not left full. Writes no data.
    pub fn try_hold(&self) -> bool {
        if fs::metadata(&self.0).is_ok_and(|file| file.len() == BYTES) {
            return true;
        }
        let hold = || -> io::Result<()> {
            let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.0)?;
            fallocate(&file, FallocateFlags::empty(), 0, 2 * BYTES)?;
            file.set_len(BYTES)
        };
        match hold() {
            Ok(()) => true,
            Err(error) => {
                self.release();
                // A file system that cannot set space aside must not stay read-only for want of it.
                error.kind() == io::ErrorKind::Unsupported
            }
        }
    }

    pub fn release(&self) {
        // If it cannot be removed there is nothing else to give.
        let _ = fs::remove_file(&self.0);
    }
}
