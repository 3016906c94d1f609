//! Copies the write-ahead log into the file, beside the commits instead of between them.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use rusqlite::Connection;
use tracing::debug;

use super::open::connect;

/// A copy begins when this much of the log is waiting for one.
const DUE_BYTES: i64 = 4 << 20;
/// With this much, commits wait for it.
const OVERDUE_BYTES: i64 = 16 << 20;

pub(super) struct Checkpointer {
    path: PathBuf,
    copying: Option<JoinHandle<()>>,
}

/// A failure loses nothing, since the log stays, and the next commit leads to another try.
fn copy(connection: &Connection) {
    if let Err(error) = connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(())) {
        debug!(%error, "cannot copy the write-ahead log");
    }
}

fn waiting_pages(connection: &Connection) -> rusqlite::Result<i64> {
    let mut progress = connection.prepare_cached("PRAGMA wal_checkpoint(NOOP)")?;
    progress.query_row([], |row| Ok(row.get::<_, i64>(1)? - row.get::<_, i64>(2)?))
}

impl Checkpointer {
    pub fn new(path: PathBuf) -> Self {
        Self { path, copying: None }
    }

    /// `writer` must be in no transaction.
    pub fn after_commit(&mut self, writer: &Connection, page_bytes: i64) {
        let waiting = waiting_pages(writer).unwrap_or(0) * page_bytes;
        match &self.copying {
            None if waiting >= DUE_BYTES => {
                let path = self.path.clone();
                let work = move || connect(&path).iter().for_each(copy);
                match thread::Builder::new().name("checkpoint".to_owned()).spawn(work) {
                    Ok(thread) => self.copying = Some(thread),
                    Err(_) => copy(writer),
                }
            }
            // The log starts again from its beginning only once all of it is copied, so the writer does the last bit.
            Some(thread) if thread.is_finished() || waiting >= OVERDUE_BYTES => {
                self.wait();
                copy(writer);
            }
            _ => {}
        }
    }

    pub fn wait(&mut self) {
        // A panic has already been reported.
        let _ = self.copying.take().map(JoinHandle::join);
    }
}
