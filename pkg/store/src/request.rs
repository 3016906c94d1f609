//! What a client can ask. Types that can hold a value have no `Debug`, so that none reaches a log.

use bytes::Bytes;

use crate::{KeyRange, LeaseId, Revision};

/// The most bytes of keys and values in a request that writes.
pub const MAX_REQUEST_BYTES: usize = 1536 << 10;

/// Reads the keys of a range.
#[derive(Clone, Debug, Default)]
pub struct Range {
    pub keys: KeyRange,
    /// Zero or less reads the current revision.
    pub revision: Revision,
    /// Zero is no limit.
    pub limit: usize,
    pub sort_target: SortTarget,
    pub sort_order: SortOrder,
    pub keys_only: bool,
    pub count_only: bool,
    pub mod_revisions: RevisionBounds,
    pub create_revisions: RevisionBounds,
}

impl Range {
    pub fn new(keys: KeyRange) -> Self {
        Self { keys, ..Self::default() }
    }

    /// Whether the whole range must be seen before the limit can be applied.
    pub fn is_sorted(&self) -> bool {
        match self.sort_order {
            SortOrder::None => false,
            SortOrder::Ascend => self.sort_target != SortTarget::Key,
            SortOrder::Descend => true,
        }
    }

    pub fn is_filtered(&self) -> bool {
        self.mod_revisions != RevisionBounds::default() || self.create_revisions != RevisionBounds::default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SortTarget {
    #[default]
    Key,
    Version,
    CreateRevision,
    ModRevision,
    Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SortOrder {
    /// Ascending, but as in etcd only among the first keys, one more than the limit.
    #[default]
    None,
    Ascend,
    Descend,
}

/// Inclusive bounds, each of which is absent when zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RevisionBounds {
    pub min: Revision,
    pub max: Revision,
}

impl RevisionBounds {
    pub(crate) fn admit(self, revision: Revision) -> bool {
        revision >= self.min && (self.max == 0 || revision <= self.max)
    }
}

#[derive(Clone, Default)]
pub struct Put {
    pub key: Bytes,
    pub value: Bytes,
    pub lease: LeaseId,
    /// Return what the put replaced.
    pub prev_kv: bool,
    /// Keep the key's value.
    pub ignore_value: bool,
    /// Keep the key's lease.
    pub ignore_lease: bool,
}

impl Put {
    pub fn new(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self { key: key.into(), value: value.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Delete {
    pub keys: KeyRange,
    /// Return what was deleted.
    pub prev_kv: bool,
}

/// Holds if every key in `keys` stands in `relation` to `operand`.
///
/// If there is no such key, numbers compare as zero and a comparison of values fails.
#[derive(Clone)]
pub struct Compare {
    pub keys: KeyRange,
    pub relation: Relation,
    pub operand: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Equal,
    NotEqual,
    Greater,
    Less,
}

#[derive(Clone)]
pub enum Operand {
    Version(i64),
    CreateRevision(Revision),
    ModRevision(Revision),
    Lease(LeaseId),
    Value(Bytes),
}

#[derive(Clone)]
pub enum Op {
    Range(Range),
    Put(Put),
    Delete(Delete),
    Txn(Txn),
}

/// Runs `success` if all of `compares` hold and `failure` otherwise, atomically and in at most one revision.
///
/// Nested comparisons too see the store as it was before. Operations see the ones before them.
#[derive(Clone, Default)]
pub struct Txn {
    pub compares: Vec<Compare>,
    pub success: Vec<Op>,
    pub failure: Vec<Op>,
}

impl Txn {
    /// The operations of both branches, without those nested in them.
    pub(crate) fn ops(&self) -> impl Iterator<Item = &Op> {
        self.success.iter().chain(&self.failure)
    }

    pub fn is_read_only(&self) -> bool {
        self.ops().all(|op| matches!(op, Op::Range(_)))
    }

    /// The checks that need no stored data.
    pub fn validate(&self) -> Result<(), crate::Error> {
        crate::eval::validate_txn(self)
    }

    /// The bytes of all keys and values, plus `overhead` for each comparison and operation.
    pub(crate) fn size(&self, overhead: usize) -> usize {
        let compares = self.compares.iter().map(|compare| match &compare.operand {
            Operand::Value(value) => compare.keys.size() + value.len(),
            _ => compare.keys.size(),
        });
        let ops = self.ops().map(|op| match op {
            Op::Range(range) => range.keys.size(),
            Op::Put(put) => put.key.len() + put.value.len(),
            Op::Delete(delete) => delete.keys.size(),
            Op::Txn(txn) => txn.size(overhead),
        });
        compares.chain(ops).map(|size| size + overhead).sum()
    }
}

impl From<Op> for Txn {
    fn from(op: Op) -> Self {
        Self { success: vec![op], ..Self::default() }
    }
}
