//! The handle through which a store is used.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::backend::{Opened, Reader, Writer};
use crate::clock::Now;
use crate::command::Command;
use crate::commit::{Committer, Orders};
use crate::dsn::{Dsn, Location};
use crate::eval::{Draft, RangePlan, TxnPlan, rows_to_decide, validate_range, validate_txn};
use crate::index::Index;
use crate::shared::{QUEUE_OVERHEAD, Shared};
use crate::{
    Compare, Delete, DeleteResponse, Error, KeyRange, KeyValue, LeaseId, LeaseResponse, LeaseStatus, Op, OpResponse,
    OpenError, Operand, Options, Put, PutOutcome, PutResponse, Range, RangeResponse, Relation, Revision, Scan, Status,
    Txn, TxnResponse, WatchStream, remote, sqlite,
};

/// How long [`Store::collected`] waits.
const COLLECTION_TIMEOUT: Duration = Duration::from_secs(300);

/// An open store. Clones share it.
///
/// Reads are linearizable, and a write is on disk when its call returns. Cancelling a write does not undo it: once
/// queued, it is either stored whole or not at all.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    id: u64,
    shared: Arc<Shared>,
    orders: watch::Sender<Orders>,
    committer: TaskTracker,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.orders.send_modify(|orders| orders.close = true);
    }
}

impl Store {
    /// Opens the store at `dsn`, creating what is missing. A SQLite file gets mode 0600.
    ///
    /// Opening appends nothing to the log, and nothing expires or is collected before [`run`](Self::run).
    pub async fn open(dsn: &Dsn, options: Options) -> Result<Self, OpenError> {
        let Opened { id, index, writer, reader } = match dsn.0.clone() {
            Location::Remote(target) => remote::open(&target, &options).await?,
            Location::Sqlite(path) => {
                let sqlite::Opened { id, index, writer, reader } =
                    sqlite::blocking(move || sqlite::open(&path)).await?;
                Opened { id, index, writer: Writer::Sqlite(writer.into()), reader: Reader::Sqlite(reader) }
            }
        };
        let (jobs, job_receiver) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared::new(index, reader, jobs, options));
        let (orders, order_receiver) = watch::channel(Orders::default());
        let committer = TaskTracker::new();
        let commit =
            committer.track_future(Committer::new(Arc::clone(&shared), writer, job_receiver, order_receiver).run());
        if dsn.file().is_some() {
            // SQLite blocks. On a thread of its own, a commit also never waits behind the tasks of its callers.
            let (runtime, thread) = (Handle::current(), thread::Builder::new().name("committer".to_owned()));
            thread.spawn(move || runtime.block_on(commit)).map_err(OpenError::Thread)?;
        } else {
            tokio::spawn(commit);
        }
        committer.close();
        Ok(Self(Arc::new(Inner { id, shared, orders, committer })))
    }

    pub async fn open_sqlite(path: &Path, options: Options) -> Result<Self, OpenError> {
        Self::open(&Dsn::sqlite(path.to_owned()), options).await
    }

    /// Expires leases, collects compacted rows and keeps the history within its budget, until `stop` or `close`.
    ///
    /// Returns an error if the store has failed. It then refuses all requests, and must be closed and opened again.
    pub async fn run(&self, stop: CancellationToken) -> Result<(), Error> {
        struct Runner<'a>(&'a watch::Sender<Orders>);
        impl Drop for Runner<'_> {
            fn drop(&mut self) {
                self.0.send_modify(|orders| orders.runners -= 1);
            }
        }

        let Inner { shared, orders, .. } = &*self.0;
        orders.send_modify(|orders| orders.runners += 1);
        let _runner = Runner(orders);
        stop.run_until_cancelled(shared.halted.cancelled()).await;
        match shared.failure.get() {
            Some(error) => Err(error.clone()),
            None if orders.borrow().close => Ok(()),
            None => shared.check_running(),
        }
    }

    /// Commits the queued writes, ends all watches, closes the file and releases its lock. It can be repeated, and
    /// goes on in the background if it is cancelled.
    pub async fn close(&self) {
        self.0.orders.send_modify(|orders| orders.close = true);
        self.0.committer.wait().await;
    }

    /// A random, positive number chosen when the store was created.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The newest revision that this server knows of.
    pub fn revision(&self) -> Revision {
        self.0.shared.hub.snapshot().revision()
    }

    /// Waits until this server knows of every write that any server has acknowledged. Reads do this by themselves.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.0.shared.snapshot().await.map(drop)
    }

    /// Waits until a shared database has been out of reach for some seconds. Cancelling it loses nothing.
    pub async fn cut_off(&self) {
        // The sender lives as long as the store.
        let _ = self.0.shared.is_cut_off.subscribe().wait_for(|is_cut_off| *is_cut_off).await;
    }

    pub fn is_cut_off(&self) -> bool {
        *self.0.shared.is_cut_off.borrow()
    }

    /// Whether the disk has filled up, so that only reads, deletes and compaction are served. It ends by itself.
    pub fn is_full(&self) -> bool {
        *self.0.shared.is_full.borrow()
    }

    /// Gives the database's unused space back. On SQLite, writes wait meanwhile.
    pub async fn defragment(&self) -> Result<(), Error> {
        match self.0.shared.rows.reader() {
            Reader::Sqlite(_) => self.0.shared.submit(0, Command::Defragment).await,
            Reader::Remote(reader) => reader.defragment().await,
        }
    }

    pub async fn status(&self) -> Result<Status, Error> {
        let index = self.0.shared.snapshot().await?;
        let (size_bytes, used_bytes) = self.0.shared.rows.reader().sizes().await?;
        let (revision, compact_revision) = (index.revision(), index.compact_revision());
        Ok(Status { revision, compact_revision, log_position: index.seq(), size_bytes, used_bytes })
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<KeyValue>, Error> {
        Ok(self.range(Range::new(KeyRange::single(Bytes::copy_from_slice(key)))).await?.kvs.pop())
    }

    /// Stores `value` if the key was last changed at `expected_mod_revision`. Zero expects that it does not exist.
    pub async fn put_if(&self, key: &[u8], expected_mod_revision: Revision, value: Bytes) -> Result<PutOutcome, Error> {
        let key = Bytes::copy_from_slice(key);
        let operand = Operand::ModRevision(expected_mod_revision);
        let compares = vec![Compare { keys: KeyRange::single(key.clone()), relation: Relation::Equal, operand }];
        let response = self.txn(Txn { compares, ..Op::Put(Put::new(key, value)).into() }).await?;
        Ok(if response.succeeded { PutOutcome::Stored } else { PutOutcome::Conflict })
    }

    pub async fn range(&self, request: Range) -> Result<RangeResponse, Error> {
        validate_range(&request)?;
        let (shared, request) = (&self.0.shared, &request);
        let read = |index: Arc<Index>| async move {
            let plan = RangePlan::new(&index, request)?;
            let loaded = shared.rows.load(&plan.rows().collect::<Vec<_>>()).await?;
            Ok(plan.finish(&loaded))
        };
        shared.read(read).await
    }

    /// Starts reading a range in chunks. The request's order and revision filters do not apply.
    pub async fn scan(&self, request: Range) -> Result<Scan, Error> {
        validate_range(&request)?;
        Scan::new(Arc::clone(&self.0.shared), request).await
    }

    pub async fn put(&self, request: Put) -> Result<PutResponse, Error> {
        match self.txn(Op::Put(request).into()).await?.responses.pop() {
            Some(OpResponse::Put(response)) => Ok(response),
            _ => unreachable!("a put is answered as a put"),
        }
    }

    pub async fn delete(&self, request: Delete) -> Result<DeleteResponse, Error> {
        match self.txn(Op::Delete(request).into()).await?.responses.pop() {
            Some(OpResponse::Delete(response)) => Ok(response),
            _ => unreachable!("a delete is answered as a delete"),
        }
    }

    pub async fn txn(&self, txn: Txn) -> Result<TxnResponse, Error> {
        validate_txn(&txn)?;
        if !txn.is_read_only() {
            return self.0.shared.submit(txn.size(QUEUE_OVERHEAD), |reply| Command::Txn(txn, reply)).await;
        }
        let (shared, txn) = (&self.0.shared, &txn);
        let read = |index: Arc<Index>| async move {
            let compared = shared.rows.load(&rows_to_decide(&index, txn)).await?;
            let plan = TxnPlan::evaluate(&mut Draft::new(&index, Now::read()), txn, &compared)?;
            let loaded = shared.rows.load(&plan.rows()).await?;
            Ok(plan.finish(&loaded))
        };
        shared.read(read).await
    }

    /// Makes the revisions below `to` unreadable, and returns the current revision. Their rows go in the background.
    pub async fn compact(&self, to: Revision) -> Result<Revision, Error> {
        self.0.shared.submit(0, |reply| Command::Compact(to, reply)).await
    }

    /// Moves on to `revision`, which must lie ahead, and compacts all before it.
    pub async fn jump_to(&self, revision: Revision) -> Result<Revision, Error> {
        self.0.shared.submit(0, |reply| Command::Jump(revision, reply)).await
    }

    /// Waits until the rows that a compaction to `revision` made obsolete are deleted, which takes [`run`](Self::run).
    pub async fn collected(&self, revision: Revision) -> Result<(), Error> {
        let mut snapshots = self.0.shared.hub.subscribe();
        let collected = async { snapshots.wait_for(|index| index.is_collected_to(revision)).await.ok().map(drop) };
        let collected = timeout(COLLECTION_TIMEOUT, self.0.shared.halted.run_until_cancelled(collected)).await;
        collected.map_err(|_| Error::Timeout)?.flatten().ok_or(Error::Stopped)
    }

    /// Grants a lease of `ttl` seconds, two at least. An `id` of zero lets the store choose.
    pub async fn grant_lease(&self, id: LeaseId, ttl: i64) -> Result<LeaseResponse, Error> {
        let id = if id == 0 { fastrand::i64(1..) } else { id };
        self.0.shared.submit(0, |reply| Command::Grant { id, ttl, reply }).await
    }

    pub async fn renew_lease(&self, id: LeaseId) -> Result<LeaseResponse, Error> {
        self.0.shared.submit(0, |reply| Command::Renew(id, reply)).await
    }

    /// Ends a lease and deletes its keys in one revision. Returns the current revision.
    pub async fn revoke_lease(&self, id: LeaseId) -> Result<Revision, Error> {
        self.0.shared.submit(0, |reply| Command::Revoke(id, reply)).await
    }

    pub async fn lease(&self, id: LeaseId, with_keys: bool) -> Result<Option<LeaseStatus>, Error> {
        let index = self.0.shared.snapshot().await?;
        Ok(index.leases().get(id).map(|lease| {
            let remaining = lease.deadline.saturating_duration_since(Instant::now()).as_secs();
            let keys = index.leases().keys(id).take_while(|_| with_keys).map(|key| Bytes::copy_from_slice(key));
            LeaseStatus { granted_ttl: lease.ttl, remaining_ttl: remaining.cast_signed(), keys: keys.collect() }
        }))
    }

    /// All leases, the one that ends soonest first.
    pub async fn leases(&self) -> Result<Vec<LeaseId>, Error> {
        Ok(self.0.shared.snapshot().await?.leases().deadlines().map(|(_, id)| id).collect())
    }

    /// Opens a stream that has no watches yet.
    pub fn watch_stream(&self) -> WatchStream {
        WatchStream::new(Arc::clone(&self.0.shared))
    }
}
