//! The log in PostgreSQL or MySQL, where several servers may share it.
//!
//! One row, the *head*, names the log's last position. It changes in the same transaction as the log, so it is both the
//! writers' lock and their compare-and-swap: commit order is revision order, and a rollback leaves no gap.

mod connection;
mod hints;
mod mysql;
mod postgres;
mod reader;
mod tail;
mod writer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use sqlx::mysql::MySqlConnectOptions;
use sqlx::postgres::PgConnectOptions;
use tokio::time::{Instant, sleep};
use tracing::warn;

use self::connection::Connection;
pub(crate) use self::reader::Reader;
pub(crate) use self::writer::Writer;
use crate::backend::{self, Opened};
use crate::columns::FORMAT;
use crate::record::Seq;
use crate::{OpenError, Options, Revision};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) enum Target {
    Postgres(PgConnectOptions),
    MySql(MySqlConnectOptions),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (product, socket, host, port, database) = match self {
            Self::Postgres(o) => ("PostgreSQL", o.get_socket(), o.get_host(), o.get_port(), o.get_database()),
            Self::MySql(o) => ("MySQL", o.get_socket(), o.get_host(), o.get_port(), o.get_database()),
        };
        let place = socket.map_or_else(|| format!("{host}:{port}"), |path| path.display().to_string());
        write!(f, "{product} at {place}, database {}", database.unwrap_or_default())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Head {
    /// The store's ID. Another one means that the database was emptied or replaced.
    id: i64,
    seq: Seq,
    revision: Revision,
    /// A random number that names the last commit. Each row holds its own commit's and the one before, so the log is a
    /// chain, and a log that went back and grew again does not fit onto what we know.
    batch: i64,
    /// Raised to make sure that a statement which is still on its way can no longer succeed.
    fence: i64,
}

/// Pauses between tries, until a deadline.
struct Retry {
    pause: Duration,
    deadline: Instant,
}

impl Retry {
    fn until(deadline: Instant) -> Self {
        Self { pause: Duration::ZERO, deadline }
    }

    /// Whether to try again. The first repeat is at once, since a stale connection is the usual cause.
    async fn again(&mut self) -> bool {
        if Instant::now() + self.pause >= self.deadline {
            return false;
        }
        if !self.pause.is_zero() {
            sleep(self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        true
    }
}

/// What a database that is down or starting answers, as opposed to one that refuses us.
fn is_passing(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Io(error) => error.kind() != std::io::ErrorKind::InvalidData,
        sqlx::Error::Database(error) => {
            error.code().is_some_and(|code| code.starts_with("57P") || code.starts_with("08"))
        }
        _ => false,
    }
}

/// Creates the database and the tables if they are missing, and loads the index. It waits for a server that is down.
pub(crate) async fn open(target: &Target, options: &Options) -> Result<Opened, OpenError> {
    let (mut retry, mut has_warned) = (Retry::until(Instant::now() + options.connect_timeout), false);
    loop {
        match try_open(target).await {
            Err(OpenError::Remote { ref cause, .. }) if is_passing(cause) && retry.again().await => {
                if !std::mem::replace(&mut has_warned, true) {
                    warn!(database = %target, %cause, for_up_to = ?options.connect_timeout, "waiting for the database");
                }
            }
            outcome => return outcome,
        }
    }
}

async fn try_open(target: &Target) -> Result<Opened, OpenError> {
    let database = target.to_string();
    let failed = |step| {
        let database = database.clone();
        move |cause| OpenError::Remote { database, step, cause }
    };
    let mut connection = match Connection::open(target).await {
        Err(error) if connection::is_missing_database(&error) => {
            connection::create_database(target).await.map_err(failed("create"))?;
            Connection::open(target).await
        }
        outcome => outcome,
    }
    .map_err(failed("connect to"))?;

    let tables = connection.tables().await.map_err(failed("look into"))?;
    let has = |name: &str| tables.iter().any(|table| table == name);
    if has("kine") && !has("coracle_meta") {
        return Err(OpenError::HoldsKine { database });
    }
    let mut format = if has("coracle_meta") { connection.format().await.map_err(failed("look into"))? } else { None };
    if format.is_none() {
        connection.create_tables().await.map_err(failed("create the tables in"))?;
        format = connection.format().await.map_err(failed("look into"))?;
    }
    if format != Some(FORMAT) {
        return Err(OpenError::NewerFormat {
            path: database.into(),
            found: format.unwrap_or_default(),
            supported: FORMAT,
        });
    }

    let (head, clock, index) = tail::reload(&mut connection).await.map_err(failed("load"))?;
    let target = Arc::new(target.clone());
    Ok(Opened {
        id: head.id.cast_unsigned(),
        index,
        writer: backend::Writer::Remote(Writer::new(Arc::clone(&target), connection, head, clock).into()),
        reader: backend::Reader::Remote(Reader::new(target)),
    })
}
