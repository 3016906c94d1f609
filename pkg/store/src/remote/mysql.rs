//! The stored format and the statements on MySQL and MariaDB.

use sqlx::{AssertSqlSafe, FromRow, MySqlConnection};

use super::connection::{Append, Dialect, RawRow};
use crate::columns::Columns;
use crate::record::{Entry, Seq};

/// An insert is prepared once for each number of rows up to this.
const INSERT_ROWS: usize = 64;
/// With one more row of the largest size, this stays below the smallest default `max_allowed_packet`, 4 MiB.
const INSERT_BYTES: usize = 2 << 20;

pub(super) const DIALECT: Dialect = Dialect {
    // `wait_timeout` is the only way to take the head from a server that froze with it. The writer's polls keep its own
    // connection open, and a reader connects again.
    session: "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
              SET SESSION autocommit = 1, wait_timeout = 8, innodb_lock_wait_timeout = 10",
    is_replica: "SELECT CAST(CAST(@@read_only AS CHAR) NOT IN ('0', 'OFF') AS SIGNED)",
    tables: "SELECT CAST(table_name AS CHAR) FROM information_schema.tables WHERE table_schema = DATABASE()",
    create: "
        CREATE TABLE IF NOT EXISTS coracle_log (
            seq BIGINT PRIMARY KEY, kind BIGINT NOT NULL, revision BIGINT NOT NULL,
            create_revision BIGINT, version BIGINT, lease BIGINT, ttl BIGINT, expires_at BIGINT, compact_revision BIGINT,
            batch BIGINT NOT NULL, parent BIGINT NOT NULL, name MEDIUMBLOB, value MEDIUMBLOB
        ) ENGINE = InnoDB;
        CREATE TABLE IF NOT EXISTS coracle_meta (
            single INT PRIMARY KEY, format BIGINT NOT NULL, id BIGINT NOT NULL,
            seq BIGINT NOT NULL, revision BIGINT NOT NULL, batch BIGINT NOT NULL, fence BIGINT NOT NULL
        ) ENGINE = InnoDB;
        INSERT INTO coracle_meta VALUES (1, {format}, {id}, 0, 1, 0, 0), (2, 0, 0, 0, 0, 0, 0)
        ON DUPLICATE KEY UPDATE single = single",
    // A primary can be demoted under an open connection. `NOW` would be the time before the wait for the lock.
    head: "SELECT id, seq, revision, batch, fence, CAST(UNIX_TIMESTAMP(SYSDATE(3)) * 1000 AS SIGNED)
           FROM coracle_meta WHERE single = 1 AND CAST(@@read_only AS CHAR) IN ('0', 'OFF')",
    // Without a synced binary log, InnoDB shows a commit before it syncs it. Any later commit syncs it too.
    flush: Some("UPDATE coracle_meta SET fence = fence + 1 WHERE single = 2 AND NOT (@@log_bin AND @@sync_binlog = 1)"),
    begin_snapshot: "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT",
    tail: "SELECT seq, kind, revision, create_revision, version, lease, ttl, expires_at, compact_revision, name,
                  CAST(LENGTH(value) AS SIGNED), CASE WHEN LENGTH(value) <= ? THEN value END, parent
           FROM coracle_log WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT ?",
    sizes: "SELECT CAST(data_length + data_free AS SIGNED), CAST(data_length AS SIGNED) FROM information_schema.tables
            WHERE table_schema = DATABASE() AND table_name = 'coracle_log'",
    defragment: "OPTIMIZE TABLE coracle_log",
};

fn list(seqs: &[Seq]) -> String {
    seqs.iter().map(Seq::to_string).collect::<Vec<_>>().join(",")
}

pub(super) async fn fetch(connection: &mut MySqlConnection, seqs: &[Seq]) -> sqlx::Result<Vec<RawRow>> {
    let sql = format!(
        "SELECT seq, kind, revision, create_revision, version, lease, ttl, expires_at, compact_revision, name,
                CAST(LENGTH(value) AS SIGNED), value, parent
         FROM coracle_log WHERE seq IN ({})",
        list(seqs)
    );
    sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(connection).await?.iter().map(FromRow::from_row).collect()
}

/// How many of `entries` the next insert takes.
fn insert_len(entries: &[Entry]) -> usize {
    let mut bytes = 0;
    let has_room = |entry: &&Entry| {
        let (row, before) = (Columns::of(&entry.record), bytes);
        bytes += row.key.unwrap_or_default().len() + row.value.unwrap_or_default().len();
        before < INSERT_BYTES
    };
    entries.iter().take(INSERT_ROWS).take_while(has_room).count()
}

/// The head must be locked. This ends the transaction.
pub(super) async fn append(connection: &mut MySqlConnection, append: &Append<'_>) -> sqlx::Result<()> {
    let &Append { from, to, mut entries, garbage } = append;
    while !entries.is_empty() {
        let (chunk, rest) = entries.split_at(insert_len(entries));
        let sql =
            format!("INSERT INTO coracle_log VALUES {}", vec!["(?,?,?,?,?,?,?,?,?,?,?,?,?)"; chunk.len()].join(","));
        let mut insert = sqlx::query(AssertSqlSafe(sql));
        for entry in chunk {
            let row = Columns::of(&entry.record);
            let (kind, revision) = (Some(row.kind), Some(entry.revision));
            let numbers = [
                Some(entry.seq),
                kind,
                revision,
                row.create_revision,
                row.version,
                row.lease,
                row.ttl,
                row.expires_at,
                row.compact_revision,
                Some(to.batch),
                Some(from.batch),
            ];
            insert =
                numbers.into_iter().fold(insert, |insert, number| insert.bind(number)).bind(row.key).bind(row.value);
        }
        insert.execute(&mut *connection).await?;
        entries = rest;
    }
    let collect = if garbage.is_empty() {
        String::new()
    } else {
        format!("DELETE FROM coracle_log WHERE seq IN ({});", list(garbage))
    };
    let (seq, revision, batch) = (to.seq, to.revision, to.batch);
    let sql = format!(
        "{collect} UPDATE coracle_meta SET seq = {seq}, revision = {revision}, batch = {batch} WHERE single = 1; COMMIT"
    );
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map(drop)
}
