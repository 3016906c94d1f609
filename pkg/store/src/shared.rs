//! What the committer, the readers and the watches of one store share.

use std::sync::{Arc, OnceLock};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::index::Index;
use crate::rows::Rows;
use crate::sqlite::Reader;
use crate::watch::Hub;
use crate::{Error, Options};

/// How often a read starts again because a compaction overtook it.
const READ_ATTEMPTS: usize = 8;

pub(crate) struct Shared {
    pub options: Options,
    pub hub: Hub,
    pub rows: Arc<Rows>,
    pub opened: Instant,
    /// Cancelled when the committer stops, for whatever reason.
    pub halted: CancellationToken,
    /// Set before `halted` if the reason is an error.
    pub failure: OnceLock<Error>,
}

impl Shared {
    pub fn new(index: Index, reader: Reader, options: Options) -> Self {
        Self {
            hub: Hub::new(index),
            rows: Arc::new(Rows::new(reader, &options)),
            opened: Instant::now(),
            halted: CancellationToken::new(),
            failure: OnceLock::new(),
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
