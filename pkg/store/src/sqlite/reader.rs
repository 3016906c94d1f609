//! The connections that read. Each statement is its own short transaction, so none waits on a client.

use std::time::Duration;

use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};

use super::{json_array, read_error, schema};
use crate::record::Seq;
use crate::{Error, KeyValue};

const CONNECTIONS: u32 = 2;
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Reader(SqlitePool);

impl Reader {
    pub(super) fn new(options: SqliteConnectOptions) -> Self {
        // Without a lifetime or an idle timeout, the pool runs no timer.
        let pool = SqlitePoolOptions::new()
            .max_connections(CONNECTIONS)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            .test_before_acquire(false)
            .max_lifetime(None)
            .idle_timeout(None);
        Self(pool.connect_lazy_with(options.pragma("query_only", "ON").pragma("cache_size", "-256")))
    }

    /// The versions at those of `seqs` that are still stored.
    pub async fn fetch(&self, seqs: &[Seq]) -> Result<Vec<(Seq, KeyValue)>, Error> {
        let query = sqlx::query(schema::FETCH).bind(json_array(seqs)).try_map(|row| schema::decode_version(&row));
        query.fetch_all(&self.0).await.map_err(read_error)
    }

    /// The size of the database, and how much of it is in use, in bytes.
    pub async fn sizes(&self) -> Result<(i64, i64), Error> {
        let (page_size, pages, free): (i64, i64, i64) =
            sqlx::query_as(schema::PAGES).fetch_one(&self.0).await.map_err(read_error)?;
        Ok((pages * page_size, (pages - free) * page_size))
    }

    pub async fn close(&self) {
        self.0.close().await;
    }
}
