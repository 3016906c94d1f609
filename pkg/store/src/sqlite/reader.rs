//! The connections that read. Each read is its own short transaction, so none waits on a client.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::open::connect;
use super::{blocking, read_error, schema};
use crate::record::Seq;
use crate::{Error, KeyValue};

const CONNECTIONS: u32 = 2;
const TURN_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Reader {
    pool: Arc<Pool>,
    turns: Arc<Semaphore>,
}

struct Pool {
    path: PathBuf,
    idle: Mutex<Vec<Connection>>,
}

impl Pool {
    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read<T>(&self, read: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> rusqlite::Result<T> {
        let open = || {
            let connection = connect(&self.path)?;
            connection.execute_batch("PRAGMA query_only = ON; PRAGMA cache_size = -256").map(|()| connection)
        };
        let kept = self.idle().pop();
        let mut connection = kept.map_or_else(open, Ok)?;
        let value = read(&*connection.transaction()?)?;
        self.idle().push(connection);
        Ok(value)
    }
}

impl Reader {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { pool: Pool { path, idle: Mutex::default() }.into(), turns: Semaphore::new(CONNECTIONS as usize).into() }
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = timeout(TURN_TIMEOUT, Arc::clone(&self.turns).acquire_owned()).await;
        let (turn, pool) = (turn.map_err(|_| Error::Timeout)?.map_err(|_| Error::Stopped)?, Arc::clone(&self.pool));
        blocking(move || {
            let _turn = turn;
            pool.read(read).map_err(read_error)
        })
        .await
    }

    /// The versions at those of `seqs` that are still stored.
    pub async fn fetch(&self, seqs: &[Seq]) -> Result<Vec<(Seq, KeyValue)>, Error> {
        let seqs = seqs.to_vec();
        self.read(move |connection| {
            let mut statement = connection.prepare_cached(schema::FETCH)?;
            let fetch =
                |seq| statement.query_row([seq], |row| Ok((seq, schema::decode_version(row)?))).optional().transpose();
            seqs.into_iter().filter_map(fetch).collect()
        })
        .await
    }

    /// The size of the database, and how much of it is in use, in bytes.
    pub async fn sizes(&self) -> Result<(i64, i64), Error> {
        self.read(schema::sizes).await.map(|sizes| (sizes.file, sizes.file - sizes.free))
    }

    /// Waits for the reads in progress.
    pub async fn close(&self) {
        let _all_turns = self.turns.acquire_many(CONNECTIONS).await;
        self.turns.close();
        self.pool.idle().clear();
    }
}
