use std::path::PathBuf;
use std::time::Duration;

use coracle_store::{Error, KeyRange, KeyValue, Options, Put, Range, Revision, Store, Watch, WatchStream};
use rusqlite::Connection;
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio::time;
use tokio_util::sync::CancellationToken;

/// A place for a store's file.
pub struct Disk(TempDir);

impl Disk {
    pub fn new() -> Self {
        Self(tempfile::tempdir().expect("a temporary folder"))
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("state.db")
    }

    pub async fn open(&self) -> Store {
        self.open_with(Options::default()).await
    }

    pub async fn open_with(&self, options: Options) -> Store {
        Store::open_sqlite(&self.path(), options).await.expect("the store opens")
    }

    /// A connection of the test's own.
    pub fn connect(&self) -> Connection {
        Connection::open(self.path()).expect("SQLite opens")
    }

    pub fn execute(&self, sql: &str) {
        self.connect().execute_batch(sql).expect("the SQL runs");
    }

    pub fn rows(&self) -> i64 {
        self.connect()
            .query_row("SELECT count(*) FROM coracle_log", [], |row| row.get(0))
            .expect("the log can be counted")
    }
}

/// Starts upkeep, which ends when the store is closed. On a single-threaded runtime it is on when this returns.
pub async fn run(store: &Store) -> JoinHandle<Result<(), Error>> {
    let store = store.clone();
    let task = tokio::spawn(async move { store.run(CancellationToken::new()).await });
    tokio::task::yield_now().await;
    task
}

/// Moves the clock on. It cannot stay paused, as it would then race ahead whenever SQLite's threads are at work.
pub async fn skip(seconds: u64) {
    time::pause();
    time::advance(Duration::from_secs(seconds)).await;
    time::resume();
}

/// Turns a hang into a failure.
pub async fn eventually<T>(future: impl Future<Output = T>) -> T {
    time::timeout(Duration::from_secs(120), future).await.expect("it happens in the end")
}

pub fn everything() -> KeyRange {
    KeyRange::new("\0", "\0")
}

pub async fn put(store: &Store, key: &str, value: impl Into<Vec<u8>>) -> Revision {
    store.put(Put::new(key.to_owned(), value.into())).await.expect("the put succeeds").revision
}

pub async fn list(store: &Store) -> Vec<KeyValue> {
    store.range(Range::new(everything())).await.expect("the list succeeds").kvs
}

/// A stream with one watch, whose creation has been read.
pub async fn watch(store: &Store, watch: Watch) -> WatchStream {
    let mut stream = store.watch_stream();
    stream.create(watch);
    assert_eq!(stream.next().await.expect("an answer").notice, coracle_store::Notice::Created(0));
    stream
}
