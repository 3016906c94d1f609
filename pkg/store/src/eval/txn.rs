//! Transactions: choose the branches, check them, then run them. Only the first two steps can fail.

use std::cmp::Ordering;

use bytes::Bytes;

use super::{Draft, RangePlan};
use crate::index::{Head, Index};
use crate::record::RowRef;
use crate::rows::Loaded;
use crate::{
    Compare, Delete, DeleteResponse, Error, LeaseId, Op, OpResponse, Operand, Put, PutResponse, Range, Relation,
    Revision, Txn, TxnResponse,
};

/// The rows that [`TxnPlan::evaluate`] may look into: those whose value is compared or kept.
pub(crate) fn rows_to_decide(index: &Index, txn: &Txn) -> Vec<RowRef> {
    let by_value = txn.compares.iter().filter(|compare| matches!(compare.operand, Operand::Value(_)));
    let mut rows: Vec<_> = by_value.flat_map(|c| index.current(&c.keys)).filter_map(|(_, head)| head.row()).collect();
    for op in txn.ops() {
        match op {
            Op::Put(put) if put.ignore_value => rows.extend(index.get(&put.key).and_then(Head::row)),
            Op::Txn(nested) => rows.extend(rows_to_decide(index, nested)),
            _ => {}
        }
    }
    rows
}

/// The operations that the comparisons chose, all of them sure to succeed.
struct Branch<'a> {
    succeeded: bool,
    steps: Vec<Step<'a>>,
}

enum Step<'a> {
    Range(&'a Range),
    Put { request: &'a Put, value: Bytes, lease: LeaseId },
    Delete(&'a Delete),
    Txn(Branch<'a>),
}

fn choose<'a>(index: &Index, txn: &'a Txn, loaded: &Loaded) -> Result<Branch<'a>, Error> {
    let succeeded = txn.compares.iter().all(|compare| holds(index, compare, loaded));
    let ops = if succeeded { &txn.success } else { &txn.failure };
    let steps = ops.iter().map(|op| match op {
        // Unlike a read on its own, one in a transaction does not take every negative revision for the current one.
        Op::Range(range) if range.revision < index.compact_revision().min(0) => Err(Error::Compacted),
        Op::Range(range) => index.readable(range.revision).map(|_| Step::Range(range)),
        Op::Put(put) => resolve(index, put, loaded),
        Op::Delete(delete) => Ok(Step::Delete(delete)),
        Op::Txn(nested) => choose(index, nested, loaded).map(Step::Txn),
    });
    Ok(Branch { succeeded, steps: steps.collect::<Result<_, _>>()? })
}

fn holds(index: &Index, compare: &Compare, loaded: &Loaded) -> bool {
    let test = |head: &Head| {
        let ordering = match &compare.operand {
            Operand::Version(version) => head.version.cmp(version),
            Operand::CreateRevision(revision) => head.create_revision.cmp(revision),
            Operand::ModRevision(revision) => head.mod_revision.cmp(revision),
            Operand::Lease(lease) => head.lease.cmp(lease),
            Operand::Value(value) => match head.row() {
                Some(row) => loaded.get(row).value.cmp(value),
                None => return false,
            },
        };
        match compare.relation {
            Relation::Equal => ordering == Ordering::Equal,
            Relation::NotEqual => ordering != Ordering::Equal,
            Relation::Greater => ordering == Ordering::Greater,
            Relation::Less => ordering == Ordering::Less,
        }
    };
    let mut heads = index.current(&compare.keys).map(|(_, head)| head);
    test(heads.next().unwrap_or(&Head::default())) && heads.all(test)
}

/// Settles the value and the lease that a put will store.
fn resolve<'a>(index: &Index, put: &'a Put, loaded: &Loaded) -> Result<Step<'a>, Error> {
    if put.lease != 0 && index.leases().get(put.lease).is_none() {
        return Err(Error::LeaseNotFound);
    }
    let existing = || index.get(&put.key).and_then(|head| Some((head.row()?, head.lease))).ok_or(Error::KeyNotFound);
    let value = if put.ignore_value { &loaded.get(existing()?.0).value } else { &put.value };
    let lease = if put.ignore_lease { existing()?.1 } else { put.lease };
    Ok(Step::Put { request: put, value: value.clone(), lease })
}

/// A transaction that has run, and whose answer still lacks its values.
pub(crate) struct TxnPlan {
    revision: Revision,
    succeeded: bool,
    ops: Vec<OpPlan>,
}

enum OpPlan {
    Range(RangePlan),
    Put { revision: Revision, prev: Option<RowRef> },
    Delete { revision: Revision, deleted: u64, prev: Vec<RowRef> },
    Txn(TxnPlan),
}

impl TxnPlan {
    /// Runs a validated transaction on the draft, which an error leaves untouched. `loaded` holds [`rows_to_decide`].
    pub fn evaluate(draft: &mut Draft, txn: &Txn, loaded: &Loaded) -> Result<Self, Error> {
        let branch = choose(draft.index(), txn, loaded)?;
        Ok(Self::run(draft, branch, draft.index().revision() + 1))
    }

    /// Every change takes the revision `next`.
    fn run(draft: &mut Draft, branch: Branch<'_>, next: Revision) -> Self {
        let ops = branch.steps.into_iter().map(|step| match step {
            Step::Range(range) => {
                let revision = if range.revision > 0 { range.revision } else { draft.index().revision() };
                OpPlan::Range(RangePlan::at(draft.index(), range, revision))
            }
            Step::Put { request, value, lease } => {
                let prev = draft.put(next, request.key.clone(), value, lease);
                OpPlan::Put { revision: next, prev: prev.filter(|_| request.prev_kv) }
            }
            Step::Delete(request) => {
                let rows = draft.delete(next, &request.keys);
                let deleted = rows.len() as u64;
                let prev = if request.prev_kv { rows } else { Vec::new() };
                OpPlan::Delete { revision: draft.index().revision(), deleted, prev }
            }
            Step::Txn(nested) => OpPlan::Txn(Self::run(draft, nested, next)),
        });
        let ops = ops.collect();
        Self { revision: draft.index().revision(), succeeded: branch.succeeded, ops }
    }

    /// The rows that [`finish`](Self::finish) needs.
    pub fn rows(&self) -> Vec<RowRef> {
        let mut rows = Vec::new();
        for op in &self.ops {
            match op {
                OpPlan::Range(range) => rows.extend(range.rows()),
                OpPlan::Put { prev, .. } => rows.extend(prev),
                OpPlan::Delete { prev, .. } => rows.extend(prev),
                OpPlan::Txn(nested) => rows.extend(nested.rows()),
            }
        }
        rows
    }

    pub fn finish(self, loaded: &Loaded) -> TxnResponse {
        let kv = |row| loaded.get(row).clone();
        let responses = self.ops.into_iter().map(|op| match op {
            OpPlan::Range(range) => OpResponse::Range(range.finish(loaded)),
            OpPlan::Put { revision, prev } => OpResponse::Put(PutResponse { revision, prev_kv: prev.map(kv) }),
            OpPlan::Delete { revision, deleted, prev } => {
                OpResponse::Delete(DeleteResponse { revision, deleted, prev_kvs: prev.into_iter().map(kv).collect() })
            }
            OpPlan::Txn(nested) => OpResponse::Txn(nested.finish(loaded)),
        });
        TxnResponse { revision: self.revision, succeeded: self.succeeded, responses: responses.collect() }
    }
}
