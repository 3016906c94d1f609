//! The one connection that writes. Every call blocks, so the committer has a thread of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rusqlite::Connection;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{info, warn};

use super::checkpoint::Checkpointer;
use super::open::{FileLock, with_suffix};
use super::reserve::Reserve;
use super::schema::{self, Sizes};
use super::{read_error, write_error};
use crate::Error;
use crate::backend::{Commit, note_full};
use crate::record::{Entry, Seq};

/// The usual checkpoints never wait, so overlapping readers can starve them. Past this size, one does wait.
const WAL_LIMIT: u64 = 32 << 20;
/// Free pages are kept for reuse up to this size, or up to the size in use if that is larger.
const SPARE_BYTES: i64 = 8 << 20;
const FULL_RECHECK: Duration = Duration::from_secs(1);

#[derive(PartialEq, Eq)]
pub(crate) enum Shrink {
    Finished,
    Unfinished,
}

/// Whether free pages are kept for reuse.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spare {
    Some,
    Nothing,
}

pub(crate) struct Writer {
    reserve: Reserve,
    /// When to try for the reserve next, unless it is held.
    recheck_at: Option<Instant>,
    checkpointer: Checkpointer,
    connection: Connection,
    page_bytes: i64,
    wal: PathBuf,
    wal_limit: u64,
    lock: FileLock,
}

impl Writer {
    pub(super) fn new(connection: Connection, path: &Path, page_bytes: i64, lock: FileLock) -> Self {
        Self {
            reserve: Reserve(with_suffix(path, ".reserve")),
            recheck_at: Some(Instant::now()),
            checkpointer: Checkpointer::new(path.to_owned()),
            connection,
            page_bytes,
            wal: with_suffix(path, "-wal"),
            wal_limit: WAL_LIMIT,
            lock,
        }
    }

    /// Without the reserve, looks now and then whether there is room for it.
    pub fn begin(&mut self, is_full: &watch::Sender<bool>) -> Result<(), Error> {
        if self.recheck_at.is_some_and(|at| at <= Instant::now()) { self.keep_reserve(is_full) } else { Ok(()) }
    }

    pub fn recheck_at(&self) -> Option<Instant> {
        self.recheck_at
    }

    /// Sets the reserve aside if there is room for it. The disk counts as full for as long as there is not.
    fn keep_reserve(&mut self, is_full: &watch::Sender<bool>) -> Result<(), Error> {
        self.recheck_at = Some(Instant::now() + FULL_RECHECK);
        if *is_full.borrow() {
            // Pages that were freed leave the file only at a checkpoint.
            self.checkpoint().or_else(|error| if error.is_fatal() { Err(error) } else { Ok(()) })?;
        }
        if !self.reserve.try_hold() {
            note_full(is_full);
        } else if self.recheck_at.take().is_some() && is_full.send_if_modified(std::mem::take) {
            info!("the datastore's disk has room again, and writes resume");
        }
        Ok(())
    }

    /// When the disk turns out to be full, gives up the reserve, and has the batch evaluated again without its puts.
    pub fn commit_or_make_room(
        &mut self,
        entries: &[Entry],
        garbage: &[Seq],
        is_full: &watch::Sender<bool>,
    ) -> Result<Commit, Error> {
        match self.commit(entries, garbage) {
            Err(Error::NoSpace) if note_full(is_full) => {
                self.reserve.release();
                self.recheck_at = Some(Instant::now() + FULL_RECHECK);
                Ok(Commit::Outdated)
            }
            outcome => outcome.map(|()| Commit::Stored),
        }
    }

    /// Appends `entries` and deletes `garbage`, atomically, and syncs.
    fn commit(&mut self, entries: &[Entry], garbage: &[Seq]) -> Result<(), Error> {
        let run = |sql| self.connection.prepare_cached(sql)?.execute([]).map(drop);
        let write = || {
            run("BEGIN IMMEDIATE")?;
            let (mut remove, mut insert) =
                (self.connection.prepare_cached(schema::REMOVE)?, self.connection.prepare_cached(schema::INSERT)?);
            garbage.iter().try_for_each(|seq| remove.execute([seq]).map(drop))?;
            entries.iter().try_for_each(|entry| schema::insert(&mut insert, entry).map(drop))?;
            run("COMMIT")
        };
        let outcome = if entries.is_empty() && garbage.is_empty() { Ok(()) } else { write() };
        // After some errors SQLite has rolled back by itself.
        if !self.connection.is_autocommit() {
            run("ROLLBACK").map_err(|error| Error::Write(Arc::new(error)))?;
        }
        outcome.map_err(write_error)
    }

    /// Returns up to 1 MiB to the file system, if most of the file is free.
    pub fn shrink(&mut self, spare: Spare) -> Result<Shrink, Error> {
        let Sizes { file, free, page } = schema::sizes(&self.connection).map_err(read_error)?;
        if free <= if spare == Spare::Some { SPARE_BYTES.max(file - free) } else { 0 } {
            return Ok(Shrink::Finished);
        }
        // It frees a page for each row that is read.
        self.connection.pragma(None, "incremental_vacuum", (1 << 20) / page, |_| Ok(())).map_err(write_error)?;
        // A file that another program has rewritten may not support this.
        Ok(if schema::sizes(&self.connection).map_err(read_error)?.file < file {
            Shrink::Unfinished
        } else {
            Shrink::Finished
        })
    }

    /// Has the write-ahead log copied when that is due, and empties it if it has outgrown its limit even so.
    pub fn limit_wal(&mut self) -> Result<(), Error> {
        self.checkpointer.after_commit(&self.connection, self.page_bytes);
        // The file is open, so this is answered from memory and does not block.
        let size = fs::metadata(&self.wal).map_or(0, |metadata| metadata.len());
        if size <= WAL_LIMIT {
            self.wal_limit = WAL_LIMIT;
        } else if size > self.wal_limit {
            // If another program's reader is in the way, do not wait for it again at every commit.
            self.wal_limit = size + WAL_LIMIT;
            self.checkpoint()?;
        }
        Ok(())
    }

    pub fn checkpoint(&mut self) -> Result<(), Error> {
        self.checkpointer.wait();
        self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(())).map_err(write_error)
    }

    pub fn close(mut self) {
        self.checkpointer.wait();
        if let Err((_, error)) = self.connection.close() {
            warn!(%error, "cannot close the datastore cleanly; it recovers at the next start");
        }
        drop(self.lock);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Record;
    use crate::sqlite::{Opened, open};

    fn puts(seqs: std::ops::RangeInclusive<Seq>, value_len: usize) -> Vec<Entry> {
        let record = || {
            let value = vec![1; value_len].into();
            Record::Put { key: "k".into(), create_revision: 2, version: 1, lease: 0, value, value_len }
        };
        seqs.map(|seq| Entry { seq, revision: seq + 1, record: record() }).collect()
    }

    #[tokio::test]
    async fn a_commit_that_does_not_fit_stores_nothing_and_is_not_fatal() {
        let folder = tempfile::tempdir().unwrap();
        let Opened { mut writer, reader, .. } = open(&folder.path().join("db")).unwrap();
        let pages = 120_000 / schema::sizes(&writer.connection).unwrap().page;
        writer.connection.pragma_update(None, "max_page_count", pages).unwrap();
        // Only the last of the three rows overflows.
        assert!(matches!(writer.commit(&puts(1..=3, 40_000), &[]), Err(Error::NoSpace)));
        assert!(matches!(writer.commit(&puts(1..=1, 400_000), &[]), Err(Error::NoSpace)));
        writer.commit(&puts(1..=1, 10), &[]).unwrap();
        let stored = reader.fetch(&[1, 2, 3]).await.unwrap();
        assert_eq!(stored.iter().map(|(seq, kv)| (*seq, kv.value.len())).collect::<Vec<_>>(), [(1, 10)]);
    }

    #[test]
    fn commits_are_synced_to_a_write_ahead_log_that_is_kept_small() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = open(&folder.path().join("db")).unwrap().writer;
        let settings = "SELECT * FROM pragma_synchronous(), pragma_journal_mode()";
        let settings: (i64, String) = writer.connection.query_row(settings, [], |row| row.try_into()).unwrap();
        assert_eq!(settings, (2, "wal".to_owned()), "2 is FULL");

        writer.commit(&puts(1..=33, 1 << 20), &[]).unwrap();
        assert!(fs::metadata(&writer.wal).unwrap().len() > WAL_LIMIT);
        writer.limit_wal().unwrap();
        assert_eq!(fs::metadata(&writer.wal).unwrap().len(), 0);

        for seq in 34..134 {
            writer.commit(&puts(seq..=seq, 1 << 20), &[]).unwrap();
            writer.limit_wal().unwrap();
            assert!(fs::metadata(&writer.wal).unwrap().len() < 20 << 20, "the log is not being reused");
        }
    }
}
