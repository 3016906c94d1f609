//! The checks that need no stored data, in etcd's order.

use std::collections::BTreeSet;

use crate::{Error, KeyRange, MAX_REQUEST_BYTES, Op, Put, Range, Txn};

const MAX_OPS: usize = 128;

pub(crate) fn validate_range(range: &Range) -> Result<(), Error> {
    require_key(&range.keys.start)
}

pub(crate) fn validate_txn(txn: &Txn) -> Result<(), Error> {
    validate_shape(txn, MAX_OPS)?;
    for branch in [&txn.success, &txn.failure] {
        // A lone operation has nothing to overlap with.
        if !matches!(branch[..], [Op::Range(_) | Op::Put(_) | Op::Delete(_)]) {
            Writes::of(branch)?;
        }
    }
    if !txn.is_read_only() && txn.size(0) > MAX_REQUEST_BYTES {
        return Err(Error::TooLarge);
    }
    Ok(())
}

fn require_key(key: &[u8]) -> Result<(), Error> {
    if key.is_empty() { Err(Error::EmptyKey) } else { Ok(()) }
}

/// Each level spends the length of its longest list from `allowance`, which also bounds the nesting.
fn validate_shape(txn: &Txn, allowance: usize) -> Result<(), Error> {
    let longest = txn.compares.len().max(txn.success.len()).max(txn.failure.len());
    let allowance = allowance.checked_sub(longest).ok_or(Error::TooManyOps)?;
    txn.compares.iter().try_for_each(|compare| require_key(&compare.keys.start))?;
    txn.ops().try_for_each(|op| match op {
        Op::Range(range) => validate_range(range),
        Op::Put(put) => validate_put(put),
        Op::Delete(delete) => require_key(&delete.keys.start),
        Op::Txn(nested) => validate_shape(nested, allowance),
    })
}

fn validate_put(put: &Put) -> Result<(), Error> {
    require_key(&put.key)?;
    if put.ignore_value && !put.value.is_empty() {
        return Err(Error::ValueProvided);
    }
    if put.ignore_lease && put.lease != 0 {
        return Err(Error::LeaseProvided);
    }
    Ok(())
}

/// What a list of operations may write, whichever way its nested transactions go.
#[derive(Default)]
struct Writes<'a> {
    puts: BTreeSet<&'a [u8]>,
    deletes: Vec<&'a KeyRange>,
}

impl<'a> Writes<'a> {
    /// Refuses the overlaps that etcd refuses. Like etcd it misses two: a delete without an upper bound, and a nested
    /// delete that follows a nested put. Those change a key twice in one revision, which the index supports.
    fn of(ops: &'a [Op]) -> Result<Self, Error> {
        let mut writes = Self::default();
        for op in ops {
            if let Op::Delete(delete) = op
                && delete.keys.end[..] != [0]
            {
                writes.deletes.push(&delete.keys);
            }
        }
        for op in ops {
            if let Op::Txn(nested) = op {
                let (success, failure) = (Self::of(&nested.success)?, Self::of(&nested.failure)?);
                success.puts.union(&failure.puts).try_for_each(|key| writes.put(key))?;
                writes.deletes.extend(success.deletes.into_iter().chain(failure.deletes));
            }
        }
        for op in ops {
            if let Op::Put(put) = op {
                writes.put(&put.key)?;
            }
        }
        Ok(writes)
    }

    fn put(&mut self, key: &'a [u8]) -> Result<(), Error> {
        let alone = self.puts.insert(key) && !self.deletes.iter().any(|range| range.contains(key));
        if alone { Ok(()) } else { Err(Error::DuplicateKey) }
    }
}
