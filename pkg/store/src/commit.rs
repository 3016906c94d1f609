//! The one task that writes, and that publishes what other servers wrote.
//!
//! Each round takes the requests that queued up during the last one, evaluates them in order on a draft, commits the
//! draft in one transaction, publishes it, and only then replies. If another server was first, it evaluates them again.
//! Expiry, compaction and collection join the same rounds. With nothing to do, the task sleeps until a request comes,
//! the next lease ends, or another server may have written.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use crate::Error;
use crate::backend::{Commit, Writer};
use crate::command::{Command, Job, Outcome, load};
use crate::eval::Draft;
use crate::index::Index;
use crate::rows::Loaded;
use crate::shared::Shared;
use crate::sqlite::{Shrink, Spare};

const BATCH_REQUESTS: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;
/// A round collects this many changes, plus twice what the last round wrote so that it outruns any write load.
const COLLECT_CHANGES: usize = 256;
/// Litter alone is worth a commit once there is this much of it.
const LITTER_ROWS: u64 = 256;
/// The pause in upkeep after a round that failed.
const UPKEEP_RETRY: Duration = Duration::from_secs(5);
/// How long a round keeps trying to reach a shared database.
const ROUND_PATIENCE: Duration = Duration::from_secs(20);

/// What the owner of the store wants of the committer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Orders {
    /// The calls to `run` in progress. Upkeep happens only while there is one.
    pub runners: usize,
    pub close: bool,
}

pub(crate) struct Committer {
    shared: Arc<Shared>,
    writer: Writer,
    jobs: mpsc::UnboundedReceiver<Job>,
    orders: watch::Receiver<Orders>,
    /// After a failure, upkeep stays out of the rounds until then, so that it neither spins nor fails others' writes.
    retry_at: Instant,
    last_entries: usize,
    /// The file may have pages to give back.
    may_shrink: bool,
}

impl Committer {
    pub fn new(
        shared: Arc<Shared>,
        writer: Writer,
        jobs: mpsc::UnboundedReceiver<Job>,
        orders: watch::Receiver<Orders>,
    ) -> Self {
        Self { shared, writer, jobs, orders, retry_at: Instant::now(), last_entries: 0, may_shrink: true }
    }

    /// Lasts until the store is closed or dropped, or a failure leaves the database's state unknown.
    pub async fn run(mut self) {
        // Also fires on a panic.
        let halt = self.shared.halted.clone().drop_guard();
        while let Some(batch) = self.next_batch().await {
            if let Err(error) = self.serve(batch).await {
                self.shared.failure.get_or_init(|| error);
                break;
            }
        }
        drop(halt);
        drop(self.jobs);
        self.shared.rows.reader().close().await;
        self.writer.close().await;
    }

    /// When upkeep is next needed and allowed, if ever.
    fn upkeep_at(&self) -> Option<Instant> {
        let (orders, index) = (*self.orders.borrow(), self.shared.hub.snapshot());
        if orders.runners == 0 || orders.close {
            None
        } else if self.may_shrink || self.has_garbage(&index) {
            Some(self.retry_at)
        } else {
            let expiry = index.leases().next_deadline().map(|(at, _)| at.max(self.writer.grace_until().unwrap_or(at)));
            expiry.into_iter().chain(self.writer.recheck_at()).min().map(|at| at.max(self.retry_at))
        }
    }

    fn has_garbage(&self, index: &Index) -> bool {
        !index.is_collected_to(index.compact_revision())
            || index.litter_count(self.writer.litter_margin()) >= LITTER_ROWS
    }

    /// Waits for work. An empty batch means that upkeep is due, or that another server may have written.
    async fn next_batch(&mut self) -> Option<Vec<Job>> {
        let first = loop {
            let upkeep_at = self.upkeep_at();
            tokio::select! {
                biased;
                Ok(()) = self.orders.changed() => if self.orders.borrow().close {
                    self.jobs.close();
                },
                job = self.jobs.recv() => break job?,
                () = async { sleep_until(upkeep_at.unwrap_or_else(Instant::now)).await }, if upkeep_at.is_some() => {
                    return Some(Vec::new());
                }
                () = self.writer.stirred() => return Some(Vec::new()),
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

    /// Answers every job. Fails only if the store must stop.
    async fn serve(&mut self, mut batch: Vec<Job>) -> Result<(), Error> {
        // Their callers have been told of a timeout, and would not expect a write long after it.
        batch.retain(|job| job.deadline > Instant::now());
        let (started, (writes, others)) =
            (Instant::now(), batch.into_iter().partition::<Vec<_>, _>(|job| job.command.is_write()));
        // Only callers are worth waiting for a database that is down.
        let is_awaited = !self.orders.borrow().close && writes.len() + others.len() > 0;
        let deadline = started + if is_awaited { ROUND_PATIENCE } else { Duration::ZERO };
        let has_round = !writes.is_empty() || self.upkeep_at().is_some_and(|at| at <= started);
        // A round that succeeded has shown that the snapshot was the newest, which is all that a barrier asks.
        let is_current = has_round && self.serve_writes(writes, started, deadline).await?;
        let followed = if is_current { Ok(()) } else { self.writer.follow(&self.shared, deadline).await };
        for job in others {
            match job.command {
                Command::Barrier(reply) => drop(reply.send(followed.clone())),
                Command::Defragment(reply) => drop(reply.send(self.defragment())),
                _ => unreachable!("the rest are writes"),
            }
        }
        followed.err().filter(Error::is_fatal).map_or(Ok(()), Err)
    }

    /// Whether the round succeeded.
    async fn serve_writes(&mut self, writes: Vec<Job>, started: Instant, deadline: Instant) -> Result<bool, Error> {
        let (orders, unattended) = (*self.orders.borrow(), writes.is_empty());
        let upkeep = orders.runners > 0 && !orders.close && started >= self.retry_at;
        let outcome = match self.round(&writes, upkeep, deadline).await {
            Ok((outcomes, loaded)) => {
                let is_alone = writes.len() <= 1;
                let answer = move || {
                    writes.into_iter().zip(outcomes).for_each(|(job, outcome)| job.command.answer(outcome, &loaded))
                };
                // Waking many callers one by one from here would hold up the next round.
                if is_alone {
                    answer()
                } else {
                    drop(tokio::spawn(async move { answer() }))
                }
                self.tidy(upkeep)
            }
            Err(error) => {
                writes.into_iter().for_each(|job| job.command.fail(error.clone()));
                Err(error)
            }
        };
        match outcome {
            Ok(()) => Ok(true),
            Err(error) if error.is_fatal() => Err(error),
            Err(error) => {
                // An unreachable database is reported once, where it is noticed.
                if unattended && !matches!(error, Error::Unreachable) {
                    warn!(%error, retry_in = ?UPKEEP_RETRY, "datastore upkeep failed");
                }
                // A stream of failing writes must not put upkeep off for ever: it may be what frees the disk.
                if self.retry_at <= started {
                    self.retry_at = Instant::now() + UPKEEP_RETRY;
                }
                Ok(false)
            }
        }
    }

    /// Stores and publishes what `writes` come to, and returns that with the rows which their answers need.
    async fn round(
        &mut self,
        writes: &[Job],
        upkeep: bool,
        deadline: Instant,
    ) -> Result<(Vec<Outcome>, Loaded), Error> {
        for attempt in 0.. {
            if attempt > 1 && Instant::now() >= deadline {
                break;
            }
            self.writer.begin(&self.shared, deadline).await?;
            let mut draft = Draft::new(&self.shared.hub.snapshot(), self.writer.now());
            // Collection comes first, so that it acts only on compactions that readers already know of.
            let mut garbage = Vec::new();
            if upkeep {
                if self.has_garbage(draft.index()) {
                    garbage = draft.collect(COLLECT_CHANGES + 2 * self.last_entries, self.writer.litter_margin());
                }
                if self.writer.grace_until().is_none_or(|until| until <= Instant::now()) {
                    draft.expire_leases();
                }
            }
            let mut outcomes = Vec::with_capacity(writes.len());
            for job in writes {
                outcomes.push(job.command.evaluate(&self.shared, &mut draft).await);
            }
            let compacted = if upkeep { draft.enforce_history_budget(&self.shared.options) } else { None };

            // Load first: once the write is stored it must be answered, and a replaced row can be collected. A row that
            // is missing may only mean that the draft is outdated, which a commit of nothing finds out.
            let loaded = load(&self.shared, &draft, outcomes.iter().flat_map(Outcome::rows).collect()).await;
            let (index, entries) = draft.into_parts();
            let (appended, deleted) = if loaded.is_ok() { (&entries[..], &garbage[..]) } else { (&[][..], &[][..]) };
            if self.writer.commit(&self.shared, appended, deleted, deadline).await? == Commit::Outdated {
                continue;
            }
            let loaded = loaded?;
            self.last_entries = entries.len();
            self.may_shrink |= !garbage.is_empty();
            self.shared.rows.remember(&entries);
            self.shared.hub.publish(index, &entries);
            if let Some(revision) = compacted {
                info!(revision, "compacted the datastore early, as its history outgrew the budget");
            }
            return Ok((outcomes, loaded));
        }
        Err(Error::Unreachable)
    }

    /// Keeps a SQLite file and its write-ahead log small. A database server does that for itself.
    fn tidy(&mut self, upkeep: bool) -> Result<(), Error> {
        let may_shrink = upkeep && self.may_shrink && !self.has_garbage(&self.shared.hub.snapshot());
        let Writer::Sqlite(writer) = &mut self.writer else {
            self.may_shrink = false;
            return Ok(());
        };
        if may_shrink {
            let spare = if *self.shared.is_full.borrow() { Spare::Nothing } else { Spare::Some };
            self.may_shrink = writer.shrink(spare)? == Shrink::Unfinished;
        }
        writer.limit_wal()
    }

    fn defragment(&mut self) -> Result<(), Error> {
        let Writer::Sqlite(writer) = &mut self.writer else { return Ok(()) };
        while writer.shrink(Spare::Nothing)? == Shrink::Unfinished {}
        writer.checkpoint()
    }
}
