//! Loads the versions that the index points to, from the cache or else from the database.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::cache::Cache;
use crate::record::{Entry, RowRef, Seq};
use crate::sqlite::Reader;
use crate::{Error, KeyValue};

/// One statement reads at most this many rows, so that it holds up neither other readers nor checkpoints.
const ROWS_PER_STATEMENT: usize = 256;

/// The versions that one answer needs.
#[derive(Default)]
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
    reader: Reader,
}

impl Rows {
    pub fn new(reader: Reader, cache_bytes: usize) -> Self {
        Self { cache: Mutex::new(Cache::new(cache_bytes)), scan_bytes: cache_bytes / 16, reader }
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

    /// Fails with `MissingRow` if one of the rows has been collected.
    pub async fn load(&self, rows: &[RowRef]) -> Result<Loaded, Error> {
        let mut loaded = Loaded(HashMap::with_capacity(rows.len()));
        let mut misses = Vec::new();
        let mut missed_bytes = 0;
        for page in rows.chunks(ROWS_PER_STATEMENT) {
            let mut cache = self.cache();
            for row in page {
                match cache.get(row.seq) {
                    Some(kv) => loaded.insert(row.seq, kv),
                    None => {
                        misses.push(row.seq);
                        missed_bytes += row.size;
                    }
                }
            }
        }
        misses.sort_unstable();
        misses.dedup();
        for page in misses.chunks(ROWS_PER_STATEMENT) {
            for (seq, kv) in self.reader.fetch(page).await? {
                if missed_bytes <= self.scan_bytes {
                    self.cache().insert(seq, &kv);
                }
                loaded.insert(seq, kv);
            }
            if let Some(&seq) = page.iter().find(|seq| !loaded.0.contains_key(seq)) {
                return Err(Error::MissingRow { seq });
            }
        }
        Ok(loaded)
    }
}
