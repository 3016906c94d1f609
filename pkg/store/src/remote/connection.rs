//! One connection, and each statement that the store runs on it.
//!
//! Every call has a deadline. After any error or a cancellation the connection must be dropped, which also rolls back.

use std::io;
use std::time::Duration;

use sqlx::{AssertSqlSafe, ConnectOptions, Connection as _, FromRow, MySqlConnection, PgConnection};
use tokio::time::timeout;

use super::{Head, Target, mysql, postgres};
use crate::Revision;
use crate::clock::Now;
use crate::columns::{COMPACT, Columns, FORMAT};
use crate::record::{Entry, Seq};

/// Longer than the database lets anybody hold or wait for the head.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(12);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFRAGMENT_TIMEOUT: Duration = Duration::from_secs(1800);

/// The statements that differ only in their wording.
pub(super) struct Dialect {
    /// Run on each new connection.
    pub session: &'static str,
    /// Gives 1 on a server that cannot be written to, whose reads may be stale.
    pub is_replica: &'static str,
    pub tables: &'static str,
    /// Safe to run from several servers at once. `{format}` and `{id}` are filled in.
    pub create: &'static str,
    /// The [`Head`]'s fields and the time in Unix milliseconds.
    pub head: &'static str,
    /// Makes durable all that can be seen, on a database that shows a commit before it is.
    pub flush: Option<&'static str>,
    pub begin_snapshot: &'static str,
    /// Takes the longest value to read, the position to start after, the last position, and the most rows.
    pub tail: &'static str,
    pub sizes: &'static str,
    pub defragment: &'static str,
}

type Number = Option<i64>;
type Blob = Option<Vec<u8>>;
/// What [`Dialect::tail`] gives.
pub(super) type RawRow = (Seq, i64, Revision, Number, Number, Number, Number, Number, Number, Blob, Number, Blob, i64);

pub(super) struct Row {
    pub entry: Entry,
    /// The batch before this row's.
    pub parent: i64,
}

fn decode(row: RawRow) -> sqlx::Result<Row> {
    let (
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
        len,
        value,
        parent,
    ) = row;
    let (key, value) = (key.as_deref(), value.as_deref());
    let columns = Columns { kind, create_revision, version, lease, ttl, expires_at, compact_revision, key, value };
    Ok(Row { entry: columns.into_entry(seq, revision, len)?, parent })
}

/// One commit.
pub(super) struct Append<'a> {
    pub from: Head,
    pub to: Head,
    pub entries: &'a [Entry],
    pub garbage: &'a [Seq],
}

pub(super) enum Connection {
    Postgres(PgConnection),
    MySql(MySqlConnection),
}

pub(super) async fn within<T>(limit: Duration, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(limit, work)
        .await
        .unwrap_or_else(|_| Err(io::Error::new(io::ErrorKind::TimedOut, "no answer in time").into()))
}

/// Runs the same code on either driver, with the deadline.
macro_rules! on {
    ($self:expr, |$connection:ident| $work:expr) => {
        match $self {
            Connection::Postgres($connection) => within(STATEMENT_TIMEOUT, async { $work }).await,
            Connection::MySql($connection) => within(STATEMENT_TIMEOUT, async { $work }).await,
        }
    };
}

fn has_code(error: &sqlx::Error, postgres: &[&str], mysql: &[u16]) -> bool {
    error.as_database_error().is_some_and(|error| match error.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>() {
        Some(error) => mysql.contains(&error.number()),
        None => error.code().is_some_and(|code| postgres.contains(&&*code)),
    })
}

pub(super) fn is_missing_database(error: &sqlx::Error) -> bool {
    has_code(error, &["3D000"], &[1049])
}

pub(super) fn is_disk_full(error: &sqlx::Error) -> bool {
    has_code(error, &["53100"], &[1021, 1114])
}

pub(super) async fn create_database(target: &Target) -> sqlx::Result<()> {
    // A name cannot be a parameter, so it is quoted.
    let (other, statement) = match target {
        Target::Postgres(options) => {
            let name = options.get_database().unwrap_or_default().replace('"', "\"\"");
            (Target::Postgres(options.clone().database("postgres")), format!("CREATE DATABASE \"{name}\""))
        }
        Target::MySql(options) => {
            let name = options.get_database().unwrap_or_default().replace('`', "``");
            (Target::MySql(options.clone().database("information_schema")), format!("CREATE DATABASE `{name}`"))
        }
    };
    let mut connection = Connection::open(&other).await?;
    match connection.execute(statement).await {
        // Another server was first.
        Err(error) if has_code(&error, &["42P04", "23505"], &[1007]) => {}
        outcome => outcome?,
    }
    connection.close().await;
    Ok(())
}

impl Connection {
    pub async fn open(target: &Target) -> sqlx::Result<Self> {
        let connect = async {
            Ok(match target {
                Target::Postgres(options) => {
                    Self::Postgres(options.clone().disable_statement_logging().connect().await?)
                }
                Target::MySql(options) => Self::MySql(options.clone().disable_statement_logging().connect().await?),
            })
        };
        let mut connection = within(CONNECT_TIMEOUT, connect).await?;
        let dialect = connection.dialect();
        connection.execute(dialect.session.to_owned()).await?;
        if connection.number(dialect.is_replica.to_owned()).await? != Some(0) {
            return Err(sqlx::Error::Configuration(
                "it is read-only, as a replica is, and Coracle needs the primary".into(),
            ));
        }
        Ok(connection)
    }

    pub async fn close(self) {
        // The server notices in any case.
        let _ = on!(self, |connection| connection.close().await);
    }

    fn dialect(&self) -> &'static Dialect {
        match self {
            Self::Postgres(_) => &postgres::DIALECT,
            Self::MySql(_) => &mysql::DIALECT,
        }
    }

    /// `sql` may hold our own numbers and quoted names, and nothing else that varies.
    async fn execute(&mut self, sql: String) -> sqlx::Result<()> {
        on!(self, |connection| sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map(drop))
    }

    async fn number(&mut self, sql: String) -> sqlx::Result<Option<i64>> {
        on!(self, |connection| sqlx::query_scalar(AssertSqlSafe(sql))
            .persistent(false)
            .fetch_optional(connection)
            .await)
    }

    pub async fn tables(&mut self) -> sqlx::Result<Vec<String>> {
        let sql = self.dialect().tables;
        on!(self, |connection| sqlx::query_scalar(sql).fetch_all(connection).await)
    }

    pub async fn format(&mut self) -> sqlx::Result<Option<i64>> {
        self.number("SELECT format FROM coracle_meta WHERE single = 1".to_owned()).await
    }

    pub async fn create_tables(&mut self) -> sqlx::Result<()> {
        let sql = self.dialect().create.replace("{format}", &FORMAT.to_string());
        self.execute(sql.replace("{id}", &fastrand::i64(1..).to_string())).await
    }

    pub async fn head(&mut self) -> sqlx::Result<(Head, Now)> {
        let sql = self.dialect().head;
        on!(self, |connection| sqlx::query_as(sql).fetch_one(connection).await).map(head)
    }

    /// Begins a transaction and takes the head. Later statements see all that earlier holders committed.
    pub async fn lock(&mut self) -> sqlx::Result<(Head, Now)> {
        let sql = AssertSqlSafe(format!("START TRANSACTION; {} FOR UPDATE", self.dialect().head));
        on!(self, |connection| {
            let rows = sqlx::raw_sql(sql).fetch_all(connection).await?;
            FromRow::from_row(rows.first().ok_or(sqlx::Error::RowNotFound)?)
        })
        .map(head)
    }

    /// Begins a transaction in which every statement sees the same state.
    pub async fn begin_snapshot(&mut self) -> sqlx::Result<()> {
        self.execute(self.dialect().begin_snapshot.to_owned()).await
    }

    pub fn needs_flush(&self) -> bool {
        self.dialect().flush.is_some()
    }

    /// The connection must be in no transaction.
    pub async fn flush(&mut self) -> sqlx::Result<()> {
        match self.dialect().flush {
            Some(sql) => self.execute(sql.to_owned()).await,
            None => Ok(()),
        }
    }

    /// Ends a transaction.
    pub async fn finish(&mut self) -> sqlx::Result<()> {
        self.execute("COMMIT".to_owned()).await
    }

    pub async fn compact_revision(&mut self) -> sqlx::Result<Option<Revision>> {
        self.number(format!(
            "SELECT compact_revision FROM coracle_log WHERE kind = {COMPACT} ORDER BY seq DESC LIMIT 1"
        ))
        .await
    }

    /// Up to `limit` rows in `(after, last]`, with those of their values that have at most `value_bytes`.
    pub async fn tail(&mut self, after: Seq, last: Seq, limit: i64, value_bytes: i64) -> sqlx::Result<Vec<Row>> {
        let sql = self.dialect().tail;
        let rows: Vec<RawRow> = on!(self, |connection| {
            sqlx::query_as(sql).bind(value_bytes).bind(after).bind(last).bind(limit).fetch_all(connection).await
        })?;
        rows.into_iter().map(decode).collect()
    }

    pub async fn fetch(&mut self, seqs: &[Seq]) -> sqlx::Result<Vec<Row>> {
        let rows = match self {
            Self::Postgres(connection) => within(STATEMENT_TIMEOUT, postgres::fetch(connection, seqs)).await?,
            Self::MySql(connection) => within(STATEMENT_TIMEOUT, mysql::fetch(connection, seqs)).await?,
        };
        rows.into_iter().map(decode).collect()
    }

    /// Whether [`append`](Self::append) can do without [`lock`](Self::lock).
    pub fn appends_unlocked(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// Commits, and so ends the lock if there is one. `false` means that the head was no longer `append.from`.
    pub async fn append(&mut self, append: &Append<'_>, is_locked: bool) -> sqlx::Result<bool> {
        let stored = match self {
            Self::Postgres(connection) => within(STATEMENT_TIMEOUT, postgres::append(connection, append)).await?,
            Self::MySql(connection) => {
                return within(STATEMENT_TIMEOUT, mysql::append(connection, append)).await.map(|()| true);
            }
        };
        if is_locked {
            self.finish().await?;
        }
        Ok(stored)
    }

    /// Waits out a commit that is under way, and dooms one that has yet to arrive. Gives the head, and the batch that
    /// wrote the position `seq` if that row is there.
    pub async fn fence(&mut self, seq: Seq) -> sqlx::Result<(Head, Option<i64>)> {
        let (head, _) = self.lock().await?;
        let batch = self.number(format!("SELECT batch FROM coracle_log WHERE seq = {seq}")).await?;
        self.execute("UPDATE coracle_meta SET fence = fence + 1 WHERE single = 1; COMMIT".to_owned()).await?;
        Ok((Head { fence: head.fence + 1, ..head }, batch))
    }

    pub async fn sizes(&mut self) -> sqlx::Result<(i64, i64)> {
        let sql = self.dialect().sizes;
        on!(self, |connection| sqlx::query_as(sql).fetch_one(connection).await)
    }

    pub async fn defragment(&mut self) -> sqlx::Result<()> {
        let statement = sqlx::raw_sql(self.dialect().defragment);
        match self {
            Self::Postgres(connection) => within(DEFRAGMENT_TIMEOUT, statement.execute(connection)).await.map(drop),
            Self::MySql(connection) => within(DEFRAGMENT_TIMEOUT, statement.execute(connection)).await.map(drop),
        }
    }
}

fn head((id, seq, revision, batch, fence, unix_millis): (i64, Seq, Revision, i64, i64, i64)) -> (Head, Now) {
    (Head { id, seq, revision, batch, fence }, Now { unix_millis, ..Now::read() })
}
