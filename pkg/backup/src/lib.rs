//! Snapshots: their format, taking and loading them through etcd's API, and keeping them on disk and in S3.
//!
//! Invariant: a file under a snapshot's name is whole and synced, and nothing is loaded from one before all of it has
//! been checked. A snapshot holds keys and values alone, so it fits any datastore.

mod format;
mod s3;
mod schedule;
mod shelf;
mod transfer;

use std::path::PathBuf;

use coracle_host::files::FileError;
pub use format::{Header, Snapshot};
pub use schedule::keep_taking;
pub use shelf::{Fetched, Listed, Shelves};
pub use transfer::{Source, dump, load};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not a Coracle snapshot; name one that `coracle snapshot save` made")]
    Foreign(PathBuf),
    #[error("the snapshot {0} is cut short or damaged; nothing was changed. Use another copy, or an older snapshot")]
    Damaged(PathBuf),
    #[error("the snapshot {0} has a newer format than this release reads; run the release that wrote it")]
    NewerFormat(PathBuf),
    #[error("there is no snapshot `{0}`; `coracle snapshot ls` lists them")]
    NotFound(String),
    #[error("cannot {step} {place}: {reason}; check the S3 server's address, the bucket, the keys and the clock")]
    S3 { step: &'static str, place: String, reason: String },
    #[error(transparent)]
    Datastore(#[from] coracle_etcd::Error),
    #[error(transparent)]
    File(#[from] FileError),
}
