//! What the store answers.

use std::fmt;

use bytes::Bytes;

use crate::{LeaseId, Revision};

/// One version of a key.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct KeyValue {
    pub key: Bytes,
    pub value: Bytes,
    pub create_revision: Revision,
    pub mod_revision: Revision,
    /// The number of puts since the key was last created.
    pub version: i64,
    pub lease: LeaseId,
}

/// Leaves out the value, which may be a secret.
impl fmt::Debug for KeyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyValue")
            .field("key", &self.key)
            .field("value_len", &self.value.len())
            .field("create_revision", &self.create_revision)
            .field("mod_revision", &self.mod_revision)
            .field("version", &self.version)
            .field("lease", &self.lease)
            .finish()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RangeResponse {
    /// The current revision of the snapshot that was read, also for a read of the past.
    pub revision: Revision,
    pub kvs: Vec<KeyValue>,
    /// The limit cut the result short.
    pub more: bool,
    /// The keys in the range, whatever the limit and the filters.
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PutResponse {
    pub revision: Revision,
    pub prev_kv: Option<KeyValue>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeleteResponse {
    pub revision: Revision,
    pub deleted: u64,
    pub prev_kvs: Vec<KeyValue>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OpResponse {
    Range(RangeResponse),
    Put(PutResponse),
    Delete(DeleteResponse),
    Txn(TxnResponse),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TxnResponse {
    /// The transaction's own revision if it changed anything, and the one that it saw otherwise.
    pub revision: Revision,
    pub succeeded: bool,
    pub responses: Vec<OpResponse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum PutOutcome {
    Stored,
    /// The key was not at the expected revision, and nothing changed.
    Conflict,
}

/// A lease that has just been granted or renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseResponse {
    pub revision: Revision,
    pub id: LeaseId,
    /// Seconds.
    pub ttl: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseStatus {
    /// Seconds.
    pub granted_ttl: i64,
    /// Whole seconds.
    pub remaining_ttl: i64,
    pub keys: Vec<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub revision: Revision,
    /// The oldest revision that can be read, or -1 before the first compaction.
    pub compact_revision: Revision,
    /// The number of records ever appended to the log.
    pub log_position: i64,
    pub size_bytes: i64,
    /// The size without the pages that wait to be reused.
    pub used_bytes: i64,
}
