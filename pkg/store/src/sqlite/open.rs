//! Locks the file, checks or creates its format, and replays its log.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension};

use super::{Reader, Writer, schema};
use crate::OpenError;
use crate::clock::Now;
use crate::columns::{COMPACT, FORMAT};
use crate::index::{Index, NEVER_COMPACTED};

/// Earlier versions can corrupt a write-ahead log that several connections use.
const MIN_SQLITE: i32 = 3_051_003;
/// A commit writes whole pages, several of them for bookkeeping, so small ones spare the disk. Any size can be opened.
const PAGE_BYTES: i64 = 1024;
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

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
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

/// Blocks until the log has been replayed.
pub(crate) fn open(path: &Path) -> Result<Opened, OpenError> {
    let path = ensure_file(path).map_err(|source| OpenError::File { path: path.to_owned(), source })?;
    let lock = lock(&path)?;
    let connection = connect(&path).map_err(|error| load_error(&path, error))?;
    let (id, index) = load(&connection, &path)?;
    let page_bytes = schema::sizes(&connection).map_err(|error| load_error(&path, error))?.page;
    let writer = Writer::new(connection, &path, page_bytes, lock);
    Ok(Opened { id: id.cast_unsigned(), index, writer, reader: Reader::new(path) })
}

pub(super) fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

fn load_error(path: &Path, source: rusqlite::Error) -> OpenError {
    match source.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => OpenError::Foreign { path: path.to_owned() },
        _ => OpenError::Load { path: path.to_owned(), source },
    }
}

/// A file that is refused is left as it was.
fn load(connection: &Connection, path: &Path) -> Result<(i64, Index), OpenError> {
    let failed = |error| load_error(path, error);
    if rusqlite::version_number() < MIN_SQLITE {
        return Err(OpenError::UnsafeSqlite { found: rusqlite::version().to_owned() });
    }
    let format = load_format(connection).map_err(failed)?;
    match format {
        None | Some(FORMAT) => {}
        Some(found) if found > FORMAT => {
            return Err(OpenError::NewerFormat { path: path.to_owned(), found, supported: FORMAT });
        }
        Some(_) => return Err(OpenError::Foreign { path: path.to_owned() }),
    }
    prepare(connection, format.is_none()).map_err(failed)?;
    replay(connection).map_err(failed)
}

fn number(connection: &Connection, sql: &str) -> rusqlite::Result<i64> {
    connection.query_row(sql, [], |row| row.get(0))
}

/// `None` for an empty database, and zero for another program's.
fn load_format(connection: &Connection) -> rusqlite::Result<Option<i64>> {
    if connection.table_exists(None, "coracle_meta")? {
        return number(connection, "SELECT format FROM coracle_meta").map(Some);
    }
    Ok((number(connection, "SELECT count(*) FROM sqlite_schema")? > 0).then_some(0))
}

fn prepare(connection: &Connection, is_new: bool) -> rusqlite::Result<()> {
    if is_new {
        // These can be chosen only before the first page is written.
        connection.execute_batch(&format!("PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL"))?;
    }
    connection.execute_batch(
        "PRAGMA synchronous = FULL;
         PRAGMA journal_mode = WAL;
         PRAGMA wal_autocheckpoint = 0;
         PRAGMA journal_size_limit = 8388608;
         PRAGMA cache_size = -1024;",
    )?;
    if is_new {
        let transaction = connection.unchecked_transaction()?;
        transaction.execute_batch(schema::CREATE)?;
        transaction.execute("INSERT INTO coracle_meta VALUES (?, ?)", [FORMAT, fastrand::i64(1..)])?;
        transaction.commit()?;
    }
    Ok(())
}

fn replay(connection: &Connection) -> rusqlite::Result<(i64, Index)> {
    let compacted =
        format!("SELECT compact_revision FROM coracle_log WHERE kind = {COMPACT} ORDER BY seq DESC LIMIT 1");
    let mut index = Index::new(number(connection, &compacted).optional()?.unwrap_or(NEVER_COMPACTED));
    for entry in connection.prepare(schema::REPLAY)?.query_map([], schema::decode_entry)? {
        index.apply(&entry?, Now::read());
    }
    Ok((number(connection, "SELECT id FROM coracle_meta")?, index))
}
