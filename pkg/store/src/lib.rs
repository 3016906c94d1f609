//! A key-value store with etcd's semantics: an ordered log in SQL, and an index of it in memory.
//!
//! Invariant: nothing is acknowledged, read or watched before it is on disk, and every answer comes from one
//! immutable snapshot of the index. This crate knows nothing of gRPC or of the shapes of Kubernetes's requests.

mod backend;
mod budget;
mod cache;
mod clock;
mod columns;
mod command;
mod commit;
mod dsn;
mod error;
mod eval;
mod index;
mod key_range;
mod options;
mod record;
mod remote;
mod request;
mod response;
mod rows;
mod scan;
mod shared;
mod sqlite;
mod store;
mod watch;

pub use dsn::{Dsn, DsnError, TlsFiles};
pub use error::{Error, OpenError};
pub use key_range::KeyRange;
pub use options::Options;
pub use request::{
    Compare, Delete, MAX_REQUEST_BYTES, Op, Operand, Put, Range, Relation, RevisionBounds, SortOrder, SortTarget, Txn,
};
pub use response::{
    DeleteResponse, KeyValue, LeaseResponse, LeaseStatus, OpResponse, PutOutcome, PutResponse, RangeResponse, Status,
    TxnResponse,
};
pub use scan::{Chunk, Scan};
pub use store::Store;
pub use watch::{Event, EventKind, Notice, Refusal, Watch, WatchId, WatchResponse, WatchStream};

/// Counts the changes to the store. An empty store is at revision 1.
pub type Revision = i64;

/// Names a lease. Zero stands for no lease.
pub type LeaseId = i64;
