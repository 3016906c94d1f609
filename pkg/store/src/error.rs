//! What can go wrong. No error carries a stored value.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

/// Why a store could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot open {path}; check that its folder exists and is writable")]
    File { path: PathBuf, source: io::Error },
    #[error("the datastore at {path} is in use by another process; stop that process first")]
    Locked { path: PathBuf },
    #[error(
        "the datastore at {path} has format {found}, and this version of Coracle reads only format {supported}; \
         run the newer version that wrote it, or restore a backup from before the upgrade"
    )]
    NewerFormat { path: PathBuf, found: i64, supported: i64 },
    #[error("{path} is not a Coracle datastore; move it away or choose another data directory")]
    Foreign { path: PathBuf },
    #[error("SQLite {found} can corrupt its write-ahead log; build Coracle with its bundled SQLite")]
    UnsafeSqlite { found: String },
    #[error("cannot load the datastore at {path}; check the disk, and restore a backup if the file is damaged")]
    Load { path: PathBuf, source: rusqlite::Error },
    #[error("cannot start the datastore's thread: {0}; raise the limit on tasks")]
    Thread(io::Error),
    #[error("cannot {step} {database}: {cause}; check the address, the TLS files, and the user's password and rights")]
    Remote { database: String, step: &'static str, cause: sqlx::Error },
    #[error("{database} holds a cluster of k3s or kine, which would be ignored; name another database")]
    HoldsKine { database: String },
}

impl OpenError {
    /// Whether the file itself is at fault, and not the disk, a lock or a limit.
    pub fn is_about_contents(&self) -> bool {
        use rusqlite::ErrorCode::{DatabaseCorrupt, Unknown};
        match self {
            Self::Load { source, .. } => {
                source.sqlite_error_code().is_none_or(|code| [DatabaseCorrupt, Unknown].contains(&code))
            }
            other => matches!(other, Self::NewerFormat { .. } | Self::Foreign { .. }),
        }
    }
}

/// Why a request failed. A write that fails with `Timeout`, `Unreachable`, `Stopped` or `Write` may still have been stored.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the request names no key")]
    EmptyKey,
    #[error("the put keeps the value or lease of a key that does not exist")]
    KeyNotFound,
    #[error("the put both keeps the value and gives one")]
    ValueProvided,
    #[error("the put both keeps the lease and gives one")]
    LeaseProvided,
    #[error("the transaction has more than 128 operations; split it")]
    TooManyOps,
    #[error("the transaction changes a key twice")]
    DuplicateKey,
    #[error("the request is larger than 1.5 MiB")]
    TooLarge,
    #[error("the revision has been compacted; read a newer one")]
    Compacted,
    #[error("the revision does not exist yet")]
    FutureRevision,
    #[error("the lease does not exist or has expired")]
    LeaseNotFound,
    #[error("a lease with this ID exists")]
    LeaseExists,
    #[error("the lease's time to live is above 9,000,000,000 seconds")]
    LeaseTtlTooLarge,
    #[error("cannot write to the datastore because its disk is full; free some space")]
    NoSpace,
    #[error("the datastore is overloaded; try again later")]
    Overloaded,
    #[error("the datastore did not answer in time; check the disk, and that no other program has the file open")]
    Timeout,
    #[error("the database did not answer in time; check it, and the network")]
    Unreachable,
    /// Fatal: clients have seen revisions that would now be given out again.
    #[error(
        "{database} went back in time: this server had seen revision {known}, and the database, now at {found}, has \
         lost that history, as after a restore or a failover to a replica that was behind; \
         restart every server, and every client that watches, to go on from what it holds"
    )]
    Rewound { database: Arc<str>, known: i64, found: i64 },
    #[error("the datastore has stopped")]
    Stopped,
    #[error("row {seq} is missing from the datastore's log; restore a backup")]
    MissingRow { seq: i64 },
    #[error("cannot read from the datastore; check the disk")]
    Read(#[source] Arc<dyn std::error::Error + Send + Sync>),
    /// Fatal: what reached the disk is unknown until the store is opened again.
    #[error("cannot write to the datastore; check the disk, then start Coracle again")]
    Write(#[source] Arc<rusqlite::Error>),
}

impl Error {
    pub(crate) fn is_fatal(&self) -> bool {
        matches!(self, Self::Write(_) | Self::Rewound { .. })
    }
}
