//! The stored format and the statements on PostgreSQL.

use sqlx::PgConnection;

use super::connection::{Append, Dialect, RawRow};
use crate::columns::Columns;
use crate::record::Seq;

pub(super) const DIALECT: Dialect = Dialect {
    // A plan that was cached while the log was short must not scan it once it is long. The timeouts keep a server that
    // froze with the head from stopping the others.
    session: "
        SET enable_seqscan = off; SET jit = off; SET default_transaction_isolation = 'read committed';
        SET idle_in_transaction_session_timeout = '5s'; SET lock_timeout = '10s';
        SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'",
    is_replica: "SELECT (current_setting('transaction_read_only') = 'on')::int::bigint",
    tables: "SELECT tablename::text FROM pg_tables WHERE schemaname = ANY (current_schemas(false))",
    // Nothing that changes on the head is indexed, so its old versions are pruned within its page.
    create: "
        BEGIN;
        SELECT pg_advisory_xact_lock(hashtext('coracle'));
        CREATE TABLE IF NOT EXISTS coracle_log (
            seq bigint PRIMARY KEY, kind bigint NOT NULL, revision bigint NOT NULL,
            create_revision bigint, version bigint, lease bigint, ttl bigint, expires_at bigint, compact_revision bigint,
            batch bigint NOT NULL, parent bigint NOT NULL, name bytea, value bytea
        ) WITH (autovacuum_vacuum_scale_factor = 0.05);
        CREATE TABLE IF NOT EXISTS coracle_meta (
            single int PRIMARY KEY CHECK (single = 1), format bigint NOT NULL, id bigint NOT NULL,
            seq bigint NOT NULL, revision bigint NOT NULL, batch bigint NOT NULL, fence bigint NOT NULL
        ) WITH (fillfactor = 10, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = off);
        INSERT INTO coracle_meta VALUES (1, {format}, {id}, 0, 1, 0, 0) ON CONFLICT DO NOTHING;
        COMMIT",
    head: "SELECT id, seq, revision, batch, fence, (extract(epoch FROM clock_timestamp()) * 1000)::bigint
           FROM coracle_meta WHERE single = 1",
    flush: None,
    // It holds no lock, and a slow machine takes a while between pages.
    begin_snapshot: "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL idle_in_transaction_session_timeout = '60s'",
    tail: "SELECT seq, kind, revision, create_revision, version, lease, ttl, expires_at, compact_revision, name,
                  length(value)::bigint, CASE WHEN length(value) <= $1 THEN value END, parent
           FROM coracle_log WHERE seq > $2 AND seq <= $3 ORDER BY seq LIMIT $4",
    sizes: "SELECT size, size FROM pg_total_relation_size('coracle_log') AS size",
    defragment: "VACUUM coracle_log",
};

pub(super) async fn fetch(connection: &mut PgConnection, seqs: &[Seq]) -> sqlx::Result<Vec<RawRow>> {
    let sql = "SELECT seq, kind, revision, create_revision, version, lease, ttl, expires_at, compact_revision, name,
                      length(value)::bigint, value, parent
               FROM coracle_log WHERE seq = ANY ($1)";
    sqlx::query_as(sql).bind(seqs).fetch_all(connection).await
}

/// One statement, so one round trip, during which the database never waits for us.
pub(super) async fn append(connection: &mut PgConnection, append: &Append<'_>) -> sqlx::Result<bool> {
    let sql = "
        WITH head AS (
            UPDATE coracle_meta SET seq = $5, revision = $6, batch = $7
            WHERE single = 1 AND id = $1 AND seq = $2 AND batch = $3 AND fence = $4 RETURNING 1
        ), collected AS (
            DELETE FROM coracle_log WHERE seq = ANY ($8) AND EXISTS (SELECT FROM head)
        ), appended AS (
            INSERT INTO coracle_log (batch, parent, seq, kind, revision, create_revision, version, lease, ttl, expires_at,
                                     compact_revision, name, value)
            SELECT $7, $3, * FROM unnest($9::bigint[], $10::bigint[], $11::bigint[], $12::bigint[], $13::bigint[],
                $14::bigint[], $15::bigint[], $16::bigint[], $17::bigint[], $18::bytea[], $19::bytea[])
            WHERE EXISTS (SELECT FROM head)
        )
        SELECT EXISTS (SELECT FROM head)";
    let &Append { from, to, entries, garbage } = append;
    let rows: Vec<Columns<'_>> = entries.iter().map(|entry| Columns::of(&entry.record)).collect();
    let numbers = |column: fn(&Columns<'_>) -> Option<i64>| rows.iter().map(column).collect::<Vec<_>>();
    let heads = [from.id, from.seq, from.batch, from.fence, to.seq, to.revision, to.batch];
    let statement = heads.into_iter().fold(sqlx::query_scalar(sql), |statement, number| statement.bind(number));
    statement
        .bind(garbage)
        .bind(entries.iter().map(|entry| entry.seq).collect::<Vec<_>>())
        .bind(numbers(|row| Some(row.kind)))
        .bind(entries.iter().map(|entry| entry.revision).collect::<Vec<_>>())
        .bind(numbers(|row| row.create_revision))
        .bind(numbers(|row| row.version))
        .bind(numbers(|row| row.lease))
        .bind(numbers(|row| row.ttl))
        .bind(numbers(|row| row.expires_at))
        .bind(numbers(|row| row.compact_revision))
        .bind(rows.iter().map(|row| row.key).collect::<Vec<_>>())
        .bind(rows.iter().map(|row| row.value).collect::<Vec<_>>())
        // The row arrives before the commit is done. Only reading to the end shows that it was.
        .fetch_all(connection)
        .await
        .map(|stored: Vec<bool>| stored == [true])
}
