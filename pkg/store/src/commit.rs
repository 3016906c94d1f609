//! The one task that writes.
//!
//! Each round takes the requests that queued up during the last one, evaluates them in order on a draft, commits the
//! draft in one transaction, publishes it, and only then replies. Expiry, compaction and collection join the same
//! rounds. With nothing to do, the task sleeps until a request comes or the next lease ends.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use crate::clock::Now;
use crate::eval::{Draft, TxnPlan, rows_to_decide};
use crate::index::Index;
use crate::record::{RowRef, Seq};
use crate::rows::Loaded;
use crate::shared::Shared;
use crate::sqlite::{Shrink, Writer};
use crate::{Error, LeaseId, LeaseResponse, Revision, Txn, TxnResponse};

const BATCH_REQUESTS: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;
/// A round collects this many changes, plus twice what the last round wrote so that it outruns any write load.
const COLLECT_CHANGES: usize = 256;
/// Litter alone is worth a commit once there is this much of it.
const LITTER_ROWS: u64 = 256;
/// The pause in upkeep after a round that failed.
const UPKEEP_RETRY: Duration = Duration::from_secs(5);

pub(crate) type Reply<T> = oneshot::Sender<Result<T, Error>>;

pub(crate) enum Command {
    Txn(Txn, Reply<TxnResponse>),
    Grant { id: LeaseId, ttl: i64, reply: Reply<LeaseResponse> },
    Renew(LeaseId, Reply<LeaseResponse>),
    Revoke(LeaseId, Reply<Revision>),
    Compact(Revision, Reply<Revision>),
}

pub(crate) struct Job {
    pub command: Command,
    /// The job's share of the write budget, which is what bounds the queue.
    pub permit: OwnedSemaphorePermit,
}

/// What the owner of the store wants of the committer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Orders {
    /// The calls to `run` in progress. Upkeep happens only while there is one.
    pub runners: usize,
    pub close: bool,
}

/// An evaluated command. Even a refusal waits for the commit, as it may rest on earlier commands of the round.
enum Answer {
    Txn(Result<TxnPlan, Error>, Reply<TxnResponse>),
    Lease(Result<LeaseResponse, Error>, Reply<LeaseResponse>),
    Revision(Result<Revision, Error>, Reply<Revision>),
}

impl Answer {
    fn rows(&self) -> Vec<RowRef> {
        match self {
            Self::Txn(Ok(plan), _) => plan.rows(),
            _ => Vec::new(),
        }
    }

    /// A caller that has gone away is no error.
    fn send(self, commit: Result<&Loaded, Error>) {
        match self {
            Self::Txn(plan, reply) => drop(reply.send(commit.and_then(|loaded| Ok(plan?.finish(loaded))))),
            Self::Lease(lease, reply) => drop(reply.send(commit.and(lease))),
            Self::Revision(revision, reply) => drop(reply.send(commit.and(revision))),
        }
    }
}

pub(crate) struct Committer {
    shared: Arc<Shared>,
    writer: Writer,
    jobs: mpsc::UnboundedReceiver<Job>,
    orders: watch::Receiver<Orders>,
    /// When upkeep is next needed, if ever.
    upkeep_at: Option<Instant>,
    /// After a failure, upkeep stays out of the rounds until then, so that it neither spins nor fails others' writes.
    retry_at: Instant,
    last_entries: usize,
    may_shrink: bool,
}

impl Committer {
    pub fn new(
        shared: Arc<Shared>,
        writer: Writer,
        jobs: mpsc::UnboundedReceiver<Job>,
        orders: watch::Receiver<Orders>,
    ) -> Self {
        let now = Instant::now();
        Self { shared, writer, jobs, orders, upkeep_at: Some(now), retry_at: now, last_entries: 0, may_shrink: true }
    }

    /// Lasts until the store is closed or dropped, or a write fails in a way that leaves the disk's state unknown.
    pub async fn run(mut self) {
        // Also fires on a panic.
        let halt = self.shared.halted.clone().drop_guard();
        while let Some(batch) = self.next_batch().await {
            let (started, unattended) = (Instant::now(), batch.is_empty());
            match self.round(batch).await {
                Ok(()) => {}
                Err(error @ Error::Write(_)) => {
                    self.shared.failure.get_or_init(|| error);
                    break;
                }
                Err(error) => {
                    if unattended {
                        warn!(%error, retry_in = ?UPKEEP_RETRY, "datastore upkeep failed");
                    }
                    // A stream of failing writes must not put upkeep off for ever: it may be what frees the disk.
                    if self.retry_at <= started {
                        self.retry_at = Instant::now() + UPKEEP_RETRY;
                    }
                }
            }
        }
        drop(halt);
        drop(self.jobs);
        self.shared.rows.reader().close().await;
        self.writer.close().await;
    }

    fn upkeep_allowed(&self) -> bool {
        let orders = *self.orders.borrow();
        orders.runners > 0 && !orders.close
    }

    /// Waits for work. An empty batch means that upkeep is due.
    async fn next_batch(&mut self) -> Option<Vec<Job>> {
        let first = loop {
            let upkeep_at = self.upkeep_at.filter(|_| self.upkeep_allowed()).map(|at| at.max(self.retry_at));
            tokio::select! {
                biased;
                Ok(()) = self.orders.changed() => if self.orders.borrow().close {
                    self.jobs.close();
                },
                job = self.jobs.recv() => break job?,
                () = async { sleep_until(upkeep_at.unwrap_or_else(Instant::now)).await }, if upkeep_at.is_some() => {
                    return Some(Vec::new());
                }
            }
        };
        let mut bytes = first.permit.num_permits();
        let mut batch = vec![first];
        while batch.len() < BATCH_REQUESTS
            && bytes < BATCH_BYTES
            && let Ok(job) = self.jobs.try_recv()
        {
            bytes += job.permit.num_permits();
            batch.push(job);
        }
        Some(batch)
    }

    async fn round(&mut self, batch: Vec<Job>) -> Result<(), Error> {
        let now = Now::read();
        let mut draft = Draft::new(&self.shared.hub.snapshot(), now);
        let upkeep = self.upkeep_allowed() && now.instant >= self.retry_at;
        // Collection comes first, so that it acts only on compactions that readers already know of.
        let mut garbage = Vec::new();
        if upkeep {
            if has_garbage(draft.index()) {
                garbage = draft.collect(COLLECT_CHANGES + 2 * self.last_entries);
            }
            draft.expire_leases();
        }
        let mut answers = Vec::with_capacity(batch.len());
        let mut permits = Vec::with_capacity(batch.len());
        for Job { command, permit } in batch {
            answers.push(Self::evaluate(&self.shared, &mut draft, command).await);
            permits.push(permit);
        }
        let compacted = if upkeep { draft.enforce_history_budget(&self.shared.options) } else { None };

        let rows = answers.iter().flat_map(Answer::rows).collect();
        let commit = self.commit(draft, rows, &garbage).await;
        for answer in answers {
            answer.send(commit.as_ref().map_err(Error::clone));
        }
        drop(permits);
        commit?;
        if let Some(revision) = compacted {
            info!(revision, "compacted the datastore early, as its history outgrew the budget");
        }

        let index = self.shared.hub.snapshot();
        self.may_shrink |= !garbage.is_empty();
        let urgent = !upkeep || self.may_shrink || has_garbage(&index);
        self.upkeep_at = if urgent { Some(now.instant) } else { index.leases().next_deadline().map(|(at, _)| at) };
        if upkeep && self.may_shrink && !has_garbage(&index) {
            self.may_shrink = self.writer.shrink().await? == Shrink::Unfinished;
        }
        self.writer.limit_wal().await
    }

    async fn evaluate(shared: &Shared, draft: &mut Draft, command: Command) -> Answer {
        match command {
            Command::Txn(txn, reply) => {
                let loaded = load(shared, draft, rows_to_decide(draft.index(), &txn)).await;
                Answer::Txn(loaded.and_then(|loaded| TxnPlan::evaluate(draft, &txn, &loaded)), reply)
            }
            Command::Grant { id, ttl, reply } => Answer::Lease(draft.grant(id, ttl), reply),
            Command::Renew(id, reply) => Answer::Lease(draft.renew(id), reply),
            Command::Revoke(id, reply) => Answer::Revision(draft.revoke(id), reply),
            Command::Compact(to, reply) => Answer::Revision(draft.compact(to), reply),
        }
    }

    /// Stores and publishes the draft, and returns the `rows` that the answers need.
    async fn commit(&mut self, draft: Draft, rows: Vec<RowRef>, garbage: &[Seq]) -> Result<Loaded, Error> {
        // Load first: once the write is stored it must be answered, and a replaced row can be collected.
        let loaded = load(&self.shared, &draft, rows).await?;
        let (index, entries) = draft.into_parts();
        self.writer.commit(&entries, garbage).await?;
        self.last_entries = entries.len();
        self.shared.rows.remember(&entries);
        self.shared.hub.publish(index, &entries);
        Ok(loaded)
    }
}

fn has_garbage(index: &Index) -> bool {
    !index.is_collected_to(index.compact_revision()) || index.litter_count() >= LITTER_ROWS
}

/// Loads rows, some of which may exist only in the draft.
async fn load(shared: &Shared, draft: &Draft, mut rows: Vec<RowRef>) -> Result<Loaded, Error> {
    let mut unwritten = Vec::new();
    rows.retain(|row| draft.unwritten(row.seq).map(|kv| unwritten.push((row.seq, kv))).is_none());
    let mut loaded = shared.rows.load_at_once(&rows).await?;
    for (seq, kv) in unwritten {
        loaded.insert(seq, kv);
    }
    Ok(loaded)
}
