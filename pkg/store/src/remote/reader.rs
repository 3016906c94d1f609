//! The connections that read values.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use super::connection::Connection;
use super::{Retry, Target};
use crate::record::Seq;
use crate::{Error, KeyValue};

const CONNECTIONS: usize = 4;
/// How long a read waits for a connection, or for a database that is down.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Reader {
    target: Arc<Target>,
    idle: Mutex<Vec<Connection>>,
    turns: Semaphore,
}

impl Reader {
    pub(super) fn new(target: Arc<Target>) -> Self {
        Self { target, idle: Mutex::default(), turns: Semaphore::new(CONNECTIONS) }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A connection goes back only after a success, so none is ever reused in mid-statement.
    async fn read<T>(
        &self,
        read: impl for<'c> Fn(&'c mut Connection) -> BoxFuture<'c, sqlx::Result<T>>,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + PATIENCE;
        let _turn = timeout_at(deadline, self.turns.acquire())
            .await
            .map_err(|_| Error::Unreachable)?
            .map_err(|_| Error::Stopped)?;
        let mut retry = Retry::until(deadline);
        loop {
            let kept = self.idle().pop();
            let attempt = async {
                let mut connection = if let Some(kept) = kept { kept } else { Connection::open(&self.target).await? };
                Ok((read(&mut connection).await?, connection))
            };
            match attempt.await {
                Ok((value, connection)) => {
                    self.idle().push(connection);
                    return Ok(value);
                }
                Err(error @ (sqlx::Error::Decode(_) | sqlx::Error::ColumnDecode { .. })) => {
                    return Err(Error::Read(Arc::new(error)));
                }
                Err(error) => debug!(%error, "cannot read from the database"),
            }
            // What broke one has probably broken all.
            self.idle().clear();
            if !retry.again().await {
                return Err(Error::Unreachable);
            }
        }
    }

    pub async fn fetch(&self, seqs: &[Seq]) -> Result<Vec<(Seq, KeyValue)>, Error> {
        let rows = self.read(|connection| {
            let seqs = seqs.to_vec();
            async move { connection.fetch(&seqs).await }.boxed()
        });
        Ok(rows.await?.iter().filter_map(|row| Some((row.entry.seq, row.entry.key_value()?))).collect())
    }

    pub async fn sizes(&self) -> Result<(i64, i64), Error> {
        self.read(|connection| connection.sizes().boxed()).await
    }

    pub async fn defragment(&self) -> Result<(), Error> {
        self.read(|connection| connection.defragment().boxed()).await
    }

    pub async fn close(&self) {
        self.turns.close();
        let idle = std::mem::take(&mut *self.idle());
        for connection in idle {
            connection.close().await;
        }
    }
}
