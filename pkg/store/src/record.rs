//! The log's records. Applying them in order yields the index.

use bytes::Bytes;

use crate::{KeyValue, LeaseId, Revision};

/// A position in the log, from 1. One revision can span several positions, and some positions take no revision.
pub(crate) type Seq = i64;

pub(crate) struct Entry {
    pub seq: Seq,
    /// The store's revision once this entry is applied.
    pub revision: Revision,
    pub record: Record,
}

pub(crate) enum Record {
    Put {
        key: Bytes,
        create_revision: Revision,
        version: i64,
        lease: LeaseId,
        /// Left empty when the log is replayed, as the index needs only the length.
        value: Bytes,
        value_len: usize,
    },
    Delete {
        key: Bytes,
    },
    /// Grants or renews a lease. `ttl` is in seconds and `expires_at` in Unix milliseconds.
    Lease {
        id: LeaseId,
        ttl: i64,
        expires_at: i64,
    },
    /// Ends a lease. The deletes of its keys come just before.
    Revoke {
        id: LeaseId,
    },
    Compact {
        to: Revision,
    },
}

impl Entry {
    /// The key that this entry changes.
    pub fn key(&self) -> Option<&Bytes> {
        match &self.record {
            Record::Put { key, .. } | Record::Delete { key } => Some(key),
            Record::Lease { .. } | Record::Revoke { .. } | Record::Compact { .. } => None,
        }
    }

    /// The version that this entry puts, unless its value was left unread.
    pub fn key_value(&self) -> Option<KeyValue> {
        let Record::Put { key, create_revision, version, lease, value, value_len } = &self.record else { return None };
        (value.len() == *value_len).then(|| KeyValue {
            key: key.clone(),
            value: value.clone(),
            create_revision: *create_revision,
            mod_revision: self.revision,
            version: *version,
            lease: *lease,
        })
    }
}

/// Where a version of a key is stored, and how many bytes its key and value have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowRef {
    pub seq: Seq,
    pub size: usize,
}
