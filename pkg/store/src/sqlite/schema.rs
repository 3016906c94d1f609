//! The stored format. Any change to what is written here needs a new [`FORMAT`].

use bytes::Bytes;
use sqlx::query::Query;
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{Row, Sqlite};

use crate::KeyValue;
use crate::record::{Entry, Record, Seq};

pub(super) const FORMAT: i64 = 1;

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

const PUT: i64 = 1;
const DELETE: i64 = 2;
const LEASE: i64 = 3;
const REVOKE: i64 = 4;
pub(super) const COMPACT: i64 = 5;

pub(super) type Statement<'q> = Query<'q, Sqlite, SqliteArguments>;

/// The statement that appends `rows` entries, each to be bound with [`bind_entry`].
pub(super) fn insert(rows: usize) -> String {
    format!("INSERT INTO coracle_log VALUES {}", vec!["(?,?,?,?,?,?,?,?,?,?,?)"; rows].join(","))
}

#[derive(Default)]
struct Columns<'a> {
    kind: i64,
    create_revision: Option<i64>,
    version: Option<i64>,
    lease: Option<i64>,
    ttl: Option<i64>,
    expires_at: Option<i64>,
    compact_revision: Option<i64>,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
}

pub(super) fn bind_entry<'q>(statement: Statement<'q>, entry: &Entry) -> Statement<'q> {
    let empty = Columns::default();
    let columns = match entry.record {
        Record::Put { ref key, create_revision, version, lease, ref value, .. } => Columns {
            kind: PUT,
            create_revision: Some(create_revision),
            version: Some(version),
            lease: Some(lease),
            key: Some(key),
            value: Some(value),
            ..empty
        },
        Record::Delete { ref key } => Columns { kind: DELETE, key: Some(key), ..empty },
        Record::Lease { id, ttl, expires_at } => {
            Columns { kind: LEASE, lease: Some(id), ttl: Some(ttl), expires_at: Some(expires_at), ..empty }
        }
        Record::Revoke { id } => Columns { kind: REVOKE, lease: Some(id), ..empty },
        Record::Compact { to } => Columns { kind: COMPACT, compact_revision: Some(to), ..empty },
    };
    statement
        .bind(entry.seq)
        .bind(columns.kind)
        .bind(entry.revision)
        .bind(columns.create_revision)
        .bind(columns.version)
        .bind(columns.lease)
        .bind(columns.ttl)
        .bind(columns.expires_at)
        .bind(columns.compact_revision)
        .bind(columns.key)
        .bind(columns.value)
}

/// The whole log without its values, for [`decode_entry`].
pub(super) const REPLAY: &str = "
    SELECT seq, kind, revision, create_revision, version, lease, ttl, expires_at, compact_revision, key,
           length(value) AS value_len
    FROM coracle_log ORDER BY seq";

/// The driver would read a NULL as zero, and so hide damage.
fn required<'r, T>(row: &'r SqliteRow, column: &str) -> sqlx::Result<T>
where
    T: sqlx::Decode<'r, Sqlite> + sqlx::Type<Sqlite>,
{
    row.try_get::<Option<T>, _>(column)?.ok_or_else(|| damaged(format!("a row of the log has no {column}")))
}

fn damaged(what: String) -> sqlx::Error {
    sqlx::Error::Decode(what.into())
}

pub(super) fn decode_entry(row: &SqliteRow) -> sqlx::Result<Entry> {
    let number = |column| required::<i64>(row, column);
    let key = || required(row, "key").map(Bytes::copy_from_slice);
    let seq = number("seq")?;
    let record = match number("kind")? {
        PUT => Record::Put {
            key: key()?,
            create_revision: number("create_revision")?,
            version: number("version")?,
            lease: number("lease")?,
            value: Bytes::new(),
            value_len: required::<u32>(row, "value_len")? as usize,
        },
        DELETE => Record::Delete { key: key()? },
        LEASE => Record::Lease { id: number("lease")?, ttl: number("ttl")?, expires_at: number("expires_at")? },
        REVOKE => Record::Revoke { id: number("lease")? },
        COMPACT => Record::Compact { to: number("compact_revision")? },
        kind => return Err(damaged(format!("row {seq} of the log has the unknown kind {kind}"))),
    };
    Ok(Entry { seq, revision: number("revision")?, record })
}

/// The puts at the positions in a JSON array, for [`decode_version`].
pub(super) const FETCH: &str = "
    SELECT seq, revision, create_revision, version, lease, key, value
    FROM coracle_log WHERE seq IN (SELECT wanted.value FROM json_each(?) AS wanted)";

pub(super) fn decode_version(row: &SqliteRow) -> sqlx::Result<(Seq, KeyValue)> {
    let kv = KeyValue {
        key: Bytes::copy_from_slice(required(row, "key")?),
        value: Bytes::copy_from_slice(required(row, "value")?),
        create_revision: required(row, "create_revision")?,
        mod_revision: required(row, "revision")?,
        version: required(row, "version")?,
        lease: required(row, "lease")?,
    };
    Ok((required(row, "seq")?, kv))
}

/// Deletes the rows at the positions in a JSON array.
pub(super) const REMOVE: &str =
    "DELETE FROM coracle_log WHERE seq IN (SELECT doomed.value FROM json_each(?) AS doomed)";

/// The page size, the pages in the file, and how many of those are free.
pub(super) const PAGES: &str = "SELECT * FROM pragma_page_size(), pragma_page_count(), pragma_freelist_count()";
