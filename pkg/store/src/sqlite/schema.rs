//! The stored format. Any change to what is written here needs a new [`crate::columns::FORMAT`].

use bytes::Bytes;
use rusqlite::types::FromSqlError;
use rusqlite::{Connection, Row, Statement, params};

use crate::KeyValue;
use crate::columns::Columns;
use crate::record::Entry;

/// The value comes last, so that a replay can skip its overflow pages.
pub(super) const CREATE: &str = "
    CREATE TABLE coracle_meta (
        format INTEGER NOT NULL,
        id     INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE coracle_log (
        seq              INTEGER PRIMARY KEY,
        kind             INTEGER NOT NULL,
        revision         INTEGER NOT NULL,
        create_revision  INTEGER,
        version          INTEGER,
        lease            INTEGER,
        ttl              INTEGER,
        expires_at       INTEGER,
        compact_revision INTEGER,
        key              BLOB,
        value            BLOB
    ) STRICT;";

/// For [`insert`].
pub(super) const INSERT: &str = "INSERT INTO coracle_log VALUES (?,?,?,?,?,?,?,?,?,?,?)";

pub(super) fn insert(statement: &mut Statement<'_>, entry: &Entry) -> rusqlite::Result<usize> {
    let Columns { kind, create_revision, version, lease, ttl, expires_at, compact_revision, key, value } =
        Columns::of(&entry.record);
    let Entry { seq, revision, .. } = entry;
    statement.execute(params![
        seq,
        kind,
        revision,
        create_revision,
        version,
        lease,
        ttl,
        expires_at,
        compact_revision,
        key,
        value
    ])
}

/// The whole log without its values, for [`decode_entry`].
pub(super) const REPLAY: &str = "
    SELECT seq, kind, revision, create_revision, version, lease, ttl, expires_at, compact_revision, key, length(value)
    FROM coracle_log ORDER BY seq";

pub(super) fn decode_entry(row: &Row<'_>) -> rusqlite::Result<Entry> {
    let columns = Columns {
        kind: row.get(1)?,
        create_revision: row.get(3)?,
        version: row.get(4)?,
        lease: row.get(5)?,
        ttl: row.get(6)?,
        expires_at: row.get(7)?,
        compact_revision: row.get(8)?,
        key: row.get_ref(9)?.as_blob_or_null()?,
        value: None,
    };
    let entry = columns.into_entry(row.get(0)?, row.get(2)?, row.get(10)?);
    Ok(entry.map_err(FromSqlError::other)?)
}

/// The put at one position, for [`decode_version`].
pub(super) const FETCH: &str =
    "SELECT revision, create_revision, version, lease, key, value FROM coracle_log WHERE seq = ?";

pub(super) fn decode_version(row: &Row<'_>) -> rusqlite::Result<KeyValue> {
    Ok(KeyValue {
        mod_revision: row.get(0)?,
        create_revision: row.get(1)?,
        version: row.get(2)?,
        lease: row.get(3)?,
        key: Bytes::copy_from_slice(row.get_ref(4)?.as_blob()?),
        value: Bytes::copy_from_slice(row.get_ref(5)?.as_blob()?),
    })
}

pub(super) const REMOVE: &str = "DELETE FROM coracle_log WHERE seq = ?";

/// In bytes.
pub(super) struct Sizes {
    pub file: i64,
    pub free: i64,
    pub page: i64,
}

pub(super) fn sizes(connection: &Connection) -> rusqlite::Result<Sizes> {
    let sql = "SELECT page_count * page_size, freelist_count * page_size, page_size
               FROM pragma_page_size(), pragma_page_count(), pragma_freelist_count()";
    connection
        .prepare_cached(sql)?
        .query_row([], |row| Ok(Sizes { file: row.get(0)?, free: row.get(1)?, page: row.get(2)? }))
}
