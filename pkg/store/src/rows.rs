//! Loads the versions that the index points to, from the cache or else from the database.

use std::collections::HashMap;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio_util::task::AbortOnDropHandle;

use crate::backend::Reader;
use crate::budget::Budget;
use crate::cache::Cache;
use crate::record::{Entry, RowRef, Seq};
use crate::{Error, KeyValue, Options};

/// One statement reads at most this many rows, so that it holds up neither other readers nor checkpoints.
const ROWS_PER_STATEMENT: usize = 256;

/// The versions that one answer needs.
pub(crate) struct Loaded(HashMap<Seq, KeyValue>);

impl Loaded {
    pub fn get(&self, row: RowRef) -> &KeyValue {
        self.0.get(&row.seq).expect("a plan's rows are loaded before it is finished")
    }

    pub fn insert(&mut self, seq: Seq, kv: KeyValue) {
        self.0.insert(seq, kv);
    }
}

pub(crate) struct Rows {
    cache: Mutex<Cache>,
    /// A load of more than this is a scan, which would only push the useful entries out of the cache.
    scan_bytes: usize,
    budget: Budget,
    reader: Reader,
}

impl Rows {
    pub fn new(reader: Reader, options: &Options) -> Self {
        let (cache_bytes, budget) = (options.cache_bytes, Budget::new(options.read_bytes));
        Self { cache: Mutex::new(Cache::new(cache_bytes)), scan_bytes: cache_bytes / 16, budget, reader }
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Caches entries for the watches that are about to read them. They must be committed: the positions of a failed
    /// commit are used again.
    pub fn remember(&self, entries: &[Entry]) {
        let mut cache = self.cache();
        for entry in entries {
            if let Some(kv) = entry.key_value() {
                cache.insert(entry.seq, &kv);
            }
        }
    }

    /// For when it cannot be proved that positions still name the rows that they did.
    pub fn forget(&self) {
        self.cache().clear();
    }

    /// Loads rows within the read budget. Fails with `MissingRow` if one of them has been collected.
    pub async fn load(self: &Arc<Self>, rows: &[RowRef]) -> Result<Loaded, Error> {
        let (loaded, misses) = self.look_up(rows);
        if misses.is_empty() {
            return Ok(loaded);
        }
        // In a task, because the caller may stop being polled when its client stalls. It would then sit on a
        // connection and on its share of the budget.
        let this = Arc::clone(self);
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let _permit = this.budget.borrow(size(&misses)).await?;
            this.fetch(loaded, &misses).await
        }));
        task.await
            .unwrap_or_else(|error| error.try_into_panic().map_or(Err(Error::Stopped), |panic| resume_unwind(panic)))
    }

    /// Loads rows for the committer, which must not queue behind large reads.
    pub async fn load_at_once(&self, rows: &[RowRef]) -> Result<Loaded, Error> {
        let (loaded, misses) = self.look_up(rows);
        self.fetch(loaded, &misses).await
    }

    /// What the cache has, and the rest in log order.
    fn look_up(&self, rows: &[RowRef]) -> (Loaded, Vec<RowRef>) {
        let mut loaded = Loaded(HashMap::with_capacity(rows.len()));
        let mut misses = Vec::new();
        for row in rows {
            match self.cache().get(row.seq) {
                Some(kv) => loaded.insert(row.seq, kv),
                None => misses.push(*row),
            }
        }
        misses.sort_unstable_by_key(|row| row.seq);
        misses.dedup();
        (loaded, misses)
    }

    async fn fetch(&self, mut loaded: Loaded, rows: &[RowRef]) -> Result<Loaded, Error> {
        let is_scan = size(rows) > self.scan_bytes;
        for page in rows.chunks(ROWS_PER_STATEMENT) {
            let seqs: Vec<_> = page.iter().map(|row| row.seq).collect();
            for (seq, kv) in self.reader.fetch(&seqs).await? {
                if !is_scan {
                    self.cache().insert(seq, &kv);
                }
                loaded.insert(seq, kv);
            }
            if let Some(&seq) = seqs.iter().find(|seq| !loaded.0.contains_key(seq)) {
                return Err(Error::MissingRow { seq });
            }
        }
        Ok(loaded)
    }
}

fn size(rows: &[RowRef]) -> usize {
    rows.iter().fold(0, |sum, row| row.size.saturating_add(sum))
}
