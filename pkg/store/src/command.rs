//! What callers ask of the committer, and how each request is evaluated and answered.

use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;

use crate::eval::{Draft, TxnPlan, rows_to_decide};
use crate::record::RowRef;
use crate::rows::Loaded;
use crate::shared::Shared;
use crate::{Error, LeaseId, LeaseResponse, Op, Revision, Txn, TxnResponse};

pub(crate) type Reply<T> = oneshot::Sender<Result<T, Error>>;

pub(crate) enum Command {
    Txn(Txn, Reply<TxnResponse>),
    Grant {
        id: LeaseId,
        ttl: i64,
        reply: Reply<LeaseResponse>,
    },
    Renew(LeaseId, Reply<LeaseResponse>),
    Revoke(LeaseId, Reply<Revision>),
    Compact(Revision, Reply<Revision>),
    Jump(Revision, Reply<Revision>),
    /// Answered once all that other servers had committed when it was queued is published.
    Barrier(Reply<()>),
    /// Answered once the file has no free pages left.
    Defragment(Reply<()>),
}

pub(crate) struct Job {
    pub command: Command,
    /// The job's share of the write budget, which is what bounds the queue.
    pub permit: OwnedSemaphorePermit,
    /// When its caller stops waiting.
    pub deadline: Instant,
}

/// What a command comes to on one draft. Even a refusal waits for the commit, as it may rest on earlier commands.
pub(crate) enum Outcome {
    Txn(TxnPlan),
    Lease(LeaseResponse),
    Revision(Revision),
    Refused(Error),
}

impl Outcome {
    pub fn rows(&self) -> Vec<RowRef> {
        match self {
            Self::Txn(plan) => plan.rows(),
            _ => Vec::new(),
        }
    }
}

/// Whether a transaction could take more room. The marker is exempt: the API server writes it before it compacts.
fn may_grow(txn: &Txn, marker: Option<&[u8]>) -> bool {
    txn.ops().any(|op| match op {
        Op::Put(put) => Some(&put.key[..]) != marker,
        Op::Txn(nested) => may_grow(nested, marker),
        Op::Range(_) | Op::Delete(_) => false,
    })
}

impl Command {
    pub fn is_write(&self) -> bool {
        !matches!(self, Self::Barrier(_) | Self::Defragment(_))
    }

    /// It can be called again on another draft.
    pub async fn evaluate(&self, shared: &Shared, draft: &mut Draft) -> Outcome {
        let is_full = *shared.is_full.borrow();
        let outcome = match self {
            Self::Txn(txn, _) if is_full && may_grow(txn, shared.options.compaction_marker.as_deref()) => {
                Err(Error::NoSpace)
            }
            Self::Grant { .. } if is_full => Err(Error::NoSpace),
            Self::Txn(txn, _) => {
                let loaded = load(shared, draft, rows_to_decide(draft.index(), txn)).await;
                loaded.and_then(|loaded| TxnPlan::evaluate(draft, txn, &loaded)).map(Outcome::Txn)
            }
            Self::Grant { id, ttl, .. } => draft.grant(*id, *ttl).map(Outcome::Lease),
            Self::Renew(id, _) => draft.renew(*id).map(Outcome::Lease),
            Self::Revoke(id, _) => draft.revoke(*id).map(Outcome::Revision),
            Self::Compact(to, _) => draft.compact(*to).map(Outcome::Revision),
            Self::Jump(to, _) => draft.jump(*to).map(Outcome::Revision),
            Self::Barrier(_) | Self::Defragment(_) => Ok(Outcome::Revision(draft.index().revision())),
        };
        outcome.unwrap_or_else(Outcome::Refused)
    }

    /// A caller that has gone away is no error.
    pub fn answer(self, outcome: Outcome, loaded: &Loaded) {
        match (self, outcome) {
            (command, Outcome::Refused(error)) => command.fail(error),
            (Self::Txn(_, reply), Outcome::Txn(plan)) => drop(reply.send(Ok(plan.finish(loaded)))),
            (Self::Grant { reply, .. } | Self::Renew(_, reply), Outcome::Lease(lease)) => drop(reply.send(Ok(lease))),
            (Self::Revoke(_, reply) | Self::Compact(_, reply) | Self::Jump(_, reply), Outcome::Revision(revision)) => {
                drop(reply.send(Ok(revision)))
            }
            _ => unreachable!("a write is answered with its own outcome"),
        }
    }

    pub fn fail(self, error: Error) {
        match self {
            Self::Txn(_, reply) => drop(reply.send(Err(error))),
            Self::Grant { reply, .. } | Self::Renew(_, reply) => drop(reply.send(Err(error))),
            Self::Revoke(_, reply) | Self::Compact(_, reply) | Self::Jump(_, reply) => drop(reply.send(Err(error))),
            Self::Barrier(reply) | Self::Defragment(reply) => drop(reply.send(Err(error))),
        }
    }
}

/// Loads rows, some of which may exist only in the draft.
pub(crate) async fn load(shared: &Shared, draft: &Draft, mut rows: Vec<RowRef>) -> Result<Loaded, Error> {
    let mut unwritten = Vec::new();
    rows.retain(|row| draft.unwritten(row.seq).map(|kv| unwritten.push((row.seq, kv))).is_none());
    let mut loaded = shared.rows.load_at_once(&rows).await?;
    for (seq, kv) in unwritten {
        loaded.insert(seq, kv);
    }
    Ok(loaded)
}
