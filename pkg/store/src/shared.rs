//! What the committer, the readers and the watches of one store share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::backend::Reader;
use crate::budget::Budget;
use crate::command::{Command, Job, Reply};
use crate::index::Index;
use crate::rows::Rows;
use crate::watch::Hub;
use crate::{Error, Options};

/// How often a read starts again because a compaction overtook it.
const READ_ATTEMPTS: usize = 8;
/// How long a queued write waits for its commit. A memory card can stall for many seconds.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// The reads that may wait to hear of other servers' writes.
const MAX_BARRIERS: u32 = 32_768;
/// What a queued request, and each part of a transaction, costs beyond its keys and values.
pub(crate) const QUEUE_OVERHEAD: usize = 256;

pub(crate) struct Shared {
    pub options: Options,
    pub hub: Hub,
    pub rows: Arc<Rows>,
    pub opened: Instant,
    /// Cancelled when the committer stops, for whatever reason.
    pub halted: CancellationToken,
    /// Set before `halted` if the reason is an error.
    pub failure: OnceLock<Error>,
    pub is_full: watch::Sender<bool>,
    pub is_cut_off: watch::Sender<bool>,
    jobs: mpsc::UnboundedSender<Job>,
    queue: Budget,
    barriers: Budget,
}

impl Shared {
    pub fn new(index: Index, reader: Reader, jobs: mpsc::UnboundedSender<Job>, options: Options) -> Self {
        Self {
            hub: Hub::new(index),
            rows: Arc::new(Rows::new(reader, &options)),
            opened: Instant::now(),
            halted: CancellationToken::new(),
            failure: OnceLock::new(),
            is_full: watch::Sender::new(false),
            is_cut_off: watch::Sender::new(false),
            jobs,
            queue: Budget::new(options.write_queue_bytes),
            barriers: Budget::new(MAX_BARRIERS),
            options,
        }
    }

    pub fn check_running(&self) -> Result<(), Error> {
        if self.halted.is_cancelled() { Err(Error::Stopped) } else { Ok(()) }
    }

    pub async fn submit<T>(&self, bytes: usize, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, Error> {
        self.enqueue(self.queue.borrow(bytes + QUEUE_OVERHEAD).await?, command).await
    }

    async fn enqueue<T>(
        &self,
        permit: OwnedSemaphorePermit,
        command: impl FnOnce(Reply<T>) -> Command,
    ) -> Result<T, Error> {
        let ((reply, answer), deadline) = (oneshot::channel(), Instant::now() + COMMIT_TIMEOUT);
        self.jobs.send(Job { command: command(reply), permit, deadline }).map_err(|_| Error::Stopped)?;
        timeout_at(deadline, answer).await.map_err(|_| Error::Timeout)?.map_err(|_| Error::Stopped)?
    }

    /// A snapshot with every write that has been acknowledged.
    ///
    /// A server publishes before it acknowledges, so with one writer that is the last snapshot published. With several,
    /// the committer has to ask the database, and it asks only after this has joined its queue.
    pub async fn snapshot(&self) -> Result<Arc<Index>, Error> {
        self.check_running()?;
        if let Reader::Remote(_) = self.rows.reader() {
            // `Overloaded` would end a watch for good, and so many can pile up only during an outage.
            let permit = self.barriers.borrow(1).await.map_err(|_| Error::Unreachable)?;
            self.enqueue(permit, Command::Barrier).await?;
        }
        Ok(self.hub.snapshot())
    }

    /// Whether `error` only means that rows of `snapshot` were collected while it was being read.
    ///
    /// A compaction is committed before any of its rows are deleted, so without a newer one a missing row is damage.
    pub async fn was_overtaken(&self, snapshot: &Index, error: &Error) -> Result<bool, Error> {
        Ok(matches!(error, Error::MissingRow { .. })
            && self.snapshot().await?.compact_revision() > snapshot.compact_revision())
    }

    /// Runs `read` on a snapshot, and again on a newer one if it was overtaken.
    pub async fn read<T, F>(&self, read: impl Fn(Arc<Index>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.snapshot().await?;
        self.read_known(read).await
    }

    /// Like [`read`](Self::read), for a revision that this server is known to have.
    pub async fn read_known<T, F>(&self, read: impl Fn(Arc<Index>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        for _ in 0..READ_ATTEMPTS {
            self.check_running()?;
            let snapshot = self.hub.snapshot();
            match read(Arc::clone(&snapshot)).await {
                Err(error) if self.was_overtaken(&snapshot, &error).await? => {}
                result => return result,
            }
        }
        Err(Error::Timeout)
    }
}
