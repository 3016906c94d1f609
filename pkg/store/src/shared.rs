//! What the committer, the readers and the watches of one store share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use crate::index::Index;
use crate::record::RowRef;
use crate::rows::{Loaded, Rows};
use crate::sqlite::Reader;
use crate::watch::Hub;
use crate::{Error, Options};

/// How long a request waits for room in a budget.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a read starts again because a compaction overtook it.
const READ_ATTEMPTS: usize = 8;

/// A number of bytes that requests borrow, first come first served.
pub(crate) struct Budget {
    bytes: u32,
    free: Arc<Semaphore>,
}

impl Budget {
    pub fn new(bytes: u32) -> Self {
        // The upper bound is what a semaphore can count on a 32-bit machine.
        let bytes = bytes.clamp(1, 1 << 28);
        Self { bytes, free: Arc::new(Semaphore::new(bytes as usize)) }
    }

    /// A request that is larger than the budget takes all of it.
    pub async fn borrow(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).min(self.bytes);
        let permit = timeout(ADMISSION_TIMEOUT, Arc::clone(&self.free).acquire_many_owned(bytes)).await;
        permit.map_err(|_| Error::Overloaded)?.map_err(|_| Error::Stopped)
    }
}

pub(crate) struct Shared {
    pub options: Options,
    pub hub: Hub,
    pub rows: Rows,
    pub opened: Instant,
    /// Cancelled when the committer stops, for whatever reason.
    pub halted: CancellationToken,
    /// Set before `halted` if the reason is an error.
    pub failure: OnceLock<Error>,
    reads: Budget,
}

impl Shared {
    pub fn new(index: Index, reader: Reader, options: Options) -> Self {
        Self {
            hub: Hub::new(index),
            rows: Rows::new(reader, options.cache_bytes),
            opened: Instant::now(),
            halted: CancellationToken::new(),
            failure: OnceLock::new(),
            reads: Budget::new(options.read_bytes),
            options,
        }
    }

    pub fn check_running(&self) -> Result<(), Error> {
        if self.halted.is_cancelled() { Err(Error::Stopped) } else { Ok(()) }
    }

    /// A snapshot with every write that has been acknowledged. This process is the only writer, and it publishes
    /// before it acknowledges, so that is simply the last one published.
    pub fn snapshot(&self) -> Result<Arc<Index>, Error> {
        self.check_running()?;
        Ok(self.hub.snapshot())
    }

    /// Loads rows for a reader, within the read budget.
    pub async fn load(&self, rows: &[RowRef]) -> Result<Loaded, Error> {
        if rows.is_empty() {
            return Ok(Loaded::default());
        }
        let _permit = self.reads.borrow(rows.iter().fold(0, |sum, row| row.size.saturating_add(sum))).await?;
        self.rows.load(rows).await
    }

    /// Whether `error` only means that rows of `snapshot` were collected while it was being read.
    ///
    /// A compaction is published before any of its rows are deleted, so without a newer one a missing row is damage.
    pub fn was_overtaken(&self, snapshot: &Index, error: &Error) -> bool {
        matches!(error, Error::MissingRow { .. })
            && self.hub.snapshot().compact_revision() > snapshot.compact_revision()
    }

    /// Runs `read` on a snapshot, and again on a newer one if it was overtaken.
    pub async fn read<T, F>(&self, read: impl Fn(Arc<Index>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        for _ in 0..READ_ATTEMPTS {
            let snapshot = self.snapshot()?;
            match read(Arc::clone(&snapshot)).await {
                Err(error) if self.was_overtaken(&snapshot, &error) => {}
                result => return result,
            }
        }
        Err(Error::Timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_budget_makes_callers_wait_and_then_refuses_them() {
        let budget = Budget::new(100);
        let oversized = budget.borrow(5000).await.unwrap();
        assert!(matches!(budget.borrow(1).await, Err(Error::Overloaded)));
        let (waiting, ()) = tokio::join!(budget.borrow(100), async { drop(oversized) });
        assert_eq!(waiting.unwrap().num_permits(), 100);
    }
}
