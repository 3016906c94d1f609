//! Locks the file, checks or creates its format, and replays its log.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::TryStreamExt;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection, SqliteConnection};

use super::{Reader, Writer, result_code, schema};
use crate::OpenError;
use crate::clock::Now;
use crate::index::{Index, NEVER_COMPACTED};

/// Earlier versions can corrupt a write-ahead log that several connections use.
const MIN_SQLITE: [u32; 3] = [3, 51, 3];
/// Only another program, such as a backup, can make us wait.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Opened {
    pub id: u64,
    pub index: Index,
    pub writer: Writer,
    pub reader: Reader,
}

/// A lock on a file of its own, because closing any descriptor of the database would drop SQLite's locks on it.
pub(super) struct FileLock(File);

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that was just forked still shares the descriptor.
        let _ = self.0.unlock();
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Creates the file if it is missing, and returns its real path. SQLite gives its own files the same mode.
fn ensure_file(path: &Path) -> io::Result<PathBuf> {
    let created = match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
        result => result.map(|_| true)?,
    };
    let path = path.canonicalize()?;
    if let Some(folder) = path.parent().filter(|_| created) {
        File::open(folder)?.sync_all()?;
    }
    Ok(path)
}

fn lock(database: &Path) -> Result<FileLock, OpenError> {
    let path = with_suffix(database, ".lock");
    let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path);
    let file = file.map_err(|source| OpenError::File { path: path.clone(), source })?;
    match file.try_lock() {
        Ok(()) => Ok(FileLock(file)),
        Err(TryLockError::WouldBlock) => Err(OpenError::Locked { path: database.to_owned() }),
        Err(TryLockError::Error(source)) => Err(OpenError::File { path, source }),
    }
}

pub(crate) async fn open(path: &Path) -> Result<Opened, OpenError> {
    let path = ensure_file(path).map_err(|source| OpenError::File { path: path.to_owned(), source })?;
    let lock = lock(&path)?;
    let options = SqliteConnectOptions::new().filename(&path).busy_timeout(BUSY_TIMEOUT).disable_statement_logging();
    let mut connection = options.connect().await.map_err(|error| load_error(&path, error))?;
    match load(&mut connection, &path).await {
        Ok((id, index)) => {
            let writer = Writer::new(connection, with_suffix(&path, "-wal"), lock);
            Ok(Opened { id, index, writer, reader: Reader::new(options) })
        }
        Err(error) => {
            // Close before the lock goes. The first error is the one worth reporting.
            let _ = connection.close().await;
            Err(error)
        }
    }
}

fn load_error(path: &Path, source: sqlx::Error) -> OpenError {
    match result_code(&source) {
        Some(libsqlite3_sys::SQLITE_NOTADB) => OpenError::Foreign { path: path.to_owned() },
        _ => OpenError::Load { path: path.to_owned(), source },
    }
}

/// A file that is refused is left as it was.
async fn load(connection: &mut SqliteConnection, path: &Path) -> Result<(u64, Index), OpenError> {
    let failed = |error| load_error(path, error);
    let version: String =
        sqlx::query_scalar("SELECT sqlite_version()").fetch_one(&mut *connection).await.map_err(failed)?;
    if version.split('.').map(|part| part.parse().unwrap_or(0)).lt(MIN_SQLITE) {
        return Err(OpenError::UnsafeSqlite { found: version });
    }
    let format = load_format(connection).await.map_err(failed)?;
    match format {
        None | Some(schema::FORMAT) => {}
        Some(found) if found > schema::FORMAT => {
            return Err(OpenError::NewerFormat { path: path.to_owned(), found, supported: schema::FORMAT });
        }
        Some(_) => return Err(OpenError::Foreign { path: path.to_owned() }),
    }
    prepare(connection, format.is_none()).await.map_err(failed)?;
    replay(connection).await.map_err(failed)
}

/// `None` for an empty database, and zero for another program's.
async fn load_format(connection: &mut SqliteConnection) -> sqlx::Result<Option<i64>> {
    let names: Vec<String> = sqlx::query_scalar("SELECT name FROM sqlite_schema").fetch_all(&mut *connection).await?;
    if names.iter().any(|name| name == "coracle_meta") {
        return sqlx::query_scalar("SELECT format FROM coracle_meta").fetch_one(connection).await.map(Some);
    }
    Ok((!names.is_empty()).then_some(0))
}

async fn prepare(connection: &mut SqliteConnection, is_new: bool) -> sqlx::Result<()> {
    if is_new {
        // This can be chosen only before the first page is written.
        sqlx::raw_sql("PRAGMA auto_vacuum = INCREMENTAL").execute(&mut *connection).await?;
    }
    let settings = "
        PRAGMA synchronous = FULL;
        PRAGMA journal_mode = WAL;
        PRAGMA journal_size_limit = 8388608;
        PRAGMA cache_size = -1024;";
    sqlx::raw_sql(settings).execute(&mut *connection).await?;
    if is_new {
        let mut transaction = connection.begin().await?;
        sqlx::raw_sql(schema::CREATE).execute(&mut *transaction).await?;
        let meta = sqlx::query("INSERT INTO coracle_meta VALUES (?, ?)").bind(schema::FORMAT).bind(fastrand::i64(1..));
        meta.execute(&mut *transaction).await?;
        transaction.commit().await?;
    }
    Ok(())
}

async fn replay(connection: &mut SqliteConnection) -> sqlx::Result<(u64, Index)> {
    let id = sqlx::query_scalar("SELECT id FROM coracle_meta").fetch_one(&mut *connection).await?;
    let compacted =
        sqlx::query_scalar("SELECT compact_revision FROM coracle_log WHERE kind = ? ORDER BY seq DESC LIMIT 1")
            .bind(schema::COMPACT)
            .fetch_optional(&mut *connection)
            .await?;
    let mut index = Index::new(compacted.unwrap_or(NEVER_COMPACTED));
    let mut rows = sqlx::query(schema::REPLAY).fetch(connection);
    while let Some(row) = rows.try_next().await? {
        index.apply(&schema::decode_entry(&row)?, Now::read());
    }
    Ok((id, index))
}
