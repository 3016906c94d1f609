//! The programs that travel behind the Coracle binary, and their unpacking.
//!
//! A bundle is a zstd-compressed tar archive followed by a trailer, appended to the executable. It unpacks into a
//! folder named after its digest, so an upgrade never touches what a running pod uses.
//!
//! Invariant: a folder under its final name is complete and came from an archive with the right digest.

mod format;
mod pack;
mod recipe;
mod release;
mod unpack;

use std::path::{Path, PathBuf};

use coracle_host::files::FileError;
pub use pack::pack;
pub use recipe::ensure_built;
pub use release::{Release, pin};
pub use unpack::Bundle;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} carries no bundle of programs: it is truncated, or is no release of Coracle; copy it again")]
    Missing(PathBuf),
    #[error("the bundle could not be built; mend what the lines above name, and run this again")]
    Unbuilt,
    #[error("the bundle in {0} is damaged: its checksum does not match; copy the file again, or run scripts/build")]
    Damaged(PathBuf),
    #[error("the bundle in {path} has format {found}, which this build cannot read; run scripts/build")]
    UnknownFormat { path: PathBuf, found: u32 },
    #[error(transparent)]
    File(#[from] FileError),
}

/// An unpacked bundle.
#[derive(Clone, Debug)]
pub struct Programs {
    root: PathBuf,
}

impl Programs {
    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn bin_dir(&self) -> PathBuf {
        self.root.join("bin")
    }

    pub fn path(&self, program: &str) -> PathBuf {
        self.bin_dir().join(program)
    }

    pub fn cni_dir(&self) -> PathBuf {
        self.root.join("cni")
    }

    pub fn pause_archive(&self) -> PathBuf {
        self.root.join("pause.tar")
    }
}
