//! The one connection that writes.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use sqlx::{AssertSqlSafe, Connection, SqliteConnection};
use tracing::warn;

use super::open::FileLock;
use super::{json_array, schema, write_error};
use crate::Error;
use crate::record::{Entry, Seq};

/// Inserts come in a few sizes, so that they stay prepared and a batch crosses to SQLite's thread only a few times.
static INSERTS: LazyLock<[(usize, Arc<str>); 7]> =
    LazyLock::new(|| [64, 32, 16, 8, 4, 2, 1].map(|rows| (rows, schema::insert(rows).into())));

/// SQLite's own checkpoints never wait, so overlapping readers can starve them. Past this size, one does wait.
const WAL_LIMIT: u64 = 32 << 20;
/// Free pages are kept for reuse up to this number, or up to the number in use if that is larger.
const SPARE_PAGES: i64 = 2048;

#[derive(PartialEq, Eq)]
pub(crate) enum Shrink {
    Finished,
    Unfinished,
}

pub(crate) struct Writer {
    connection: SqliteConnection,
    wal: PathBuf,
    wal_limit: u64,
    lock: FileLock,
}

impl Writer {
    pub(super) fn new(connection: SqliteConnection, wal: PathBuf, lock: FileLock) -> Self {
        Self { connection, wal, wal_limit: WAL_LIMIT, lock }
    }

    /// Appends `entries` and deletes `garbage`, atomically, and syncs. Must not be cancelled.
    pub async fn commit(&mut self, entries: &[Entry], garbage: &[Seq]) -> Result<(), Error> {
        let mut statements = Vec::new();
        if !garbage.is_empty() {
            statements.push(sqlx::query(schema::REMOVE).bind(json_array(garbage)));
        }
        let mut rest = entries;
        for (rows, sql) in &*INSERTS {
            while let Some((chunk, after)) = rest.split_at_checked(*rows) {
                statements.push(chunk.iter().fold(sqlx::query(AssertSqlSafe(Arc::clone(sql))), schema::bind_entry));
                rest = after;
            }
        }
        // A single statement is a transaction by itself.
        let explicit = statements.len() > 1;
        if explicit {
            statements.insert(0, sqlx::query("BEGIN IMMEDIATE"));
            statements.push(sqlx::query("COMMIT"));
        }
        for statement in statements {
            if let Err(error) = statement.execute(&mut self.connection).await {
                if explicit {
                    self.roll_back().await?;
                }
                return Err(write_error(error));
            }
        }
        Ok(())
    }

    /// SQLite may have rolled back by itself, in which case it answers with its generic error.
    async fn roll_back(&mut self) -> Result<(), Error> {
        match sqlx::query("ROLLBACK").execute(&mut self.connection).await {
            Err(error) if super::result_code(&error) != Some(libsqlite3_sys::SQLITE_ERROR) => {
                Err(Error::Write(Arc::new(error)))
            }
            _ => Ok(()),
        }
    }

    /// Returns up to 1 MiB to the file system, if most of the file is free.
    pub async fn shrink(&mut self) -> Result<Shrink, Error> {
        let (_, pages, free) = self.pages().await?;
        if free <= SPARE_PAGES.max(pages - free) {
            return Ok(Shrink::Finished);
        }
        sqlx::query("PRAGMA incremental_vacuum(256)").execute(&mut self.connection).await.map_err(write_error)?;
        // A file that another program has rewritten may not support this.
        Ok(if self.pages().await?.1 < pages { Shrink::Unfinished } else { Shrink::Finished })
    }

    async fn pages(&mut self) -> Result<(i64, i64, i64), Error> {
        sqlx::query_as(schema::PAGES).fetch_one(&mut self.connection).await.map_err(super::read_error)
    }

    /// Empties the write-ahead log if it has outgrown its limit.
    pub async fn limit_wal(&mut self) -> Result<(), Error> {
        // The file is open, so this is answered from memory and does not block.
        let size = fs::metadata(&self.wal).map_or(0, |metadata| metadata.len());
        if size <= WAL_LIMIT {
            self.wal_limit = WAL_LIMIT;
        } else if size > self.wal_limit {
            // If another program's reader is in the way, do not wait for it again at every commit.
            self.wal_limit = size + WAL_LIMIT;
            sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)").execute(&mut self.connection).await.map_err(write_error)?;
        }
        Ok(())
    }

    pub async fn close(self) {
        if let Err(error) = self.connection.close().await {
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
        let Opened { mut writer, reader, .. } = open(&folder.path().join("db")).await.unwrap();
        sqlx::query("PRAGMA max_page_count = 30").execute(&mut writer.connection).await.unwrap();
        // Three rows take two statements, of which only the second overflows.
        assert!(matches!(writer.commit(&puts(1..=3, 40_000), &[]).await, Err(Error::NoSpace)));
        assert!(matches!(writer.commit(&puts(1..=1, 400_000), &[]).await, Err(Error::NoSpace)));
        writer.commit(&puts(1..=1, 10), &[]).await.unwrap();
        let stored = reader.fetch(&[1, 2, 3]).await.unwrap();
        assert_eq!(stored.iter().map(|(seq, kv)| (*seq, kv.value.len())).collect::<Vec<_>>(), [(1, 10)]);
    }

    #[tokio::test]
    async fn commits_are_synced_to_a_write_ahead_log_that_is_kept_small() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = open(&folder.path().join("db")).await.unwrap().writer;
        let settings = sqlx::query_as("SELECT * FROM pragma_synchronous(), pragma_journal_mode()");
        let settings: (i64, String) = settings.fetch_one(&mut writer.connection).await.unwrap();
        assert_eq!(settings, (2, "wal".to_owned()), "2 is FULL");

        writer.commit(&puts(1..=33, 1 << 20), &[]).await.unwrap();
        assert!(fs::metadata(&writer.wal).unwrap().len() > WAL_LIMIT);
        writer.limit_wal().await.unwrap();
        assert_eq!(fs::metadata(&writer.wal).unwrap().len(), 0);
    }
}
