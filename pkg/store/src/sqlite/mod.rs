//! The log in a SQLite file. This is the only module that knows SQL.

mod open;
mod reader;
mod schema;
mod writer;

use std::sync::Arc;

use libsqlite3_sys::{SQLITE_BUSY, SQLITE_FULL};

pub(crate) use self::open::{Opened, open};
pub(crate) use self::reader::Reader;
pub(crate) use self::writer::{Shrink, Writer};
use crate::Error;
use crate::record::Seq;

/// SQLite's primary result code, without the detail in its upper bits.
fn result_code(error: &sqlx::Error) -> Option<i32> {
    Some(error.as_database_error()?.code()?.parse::<i32>().ok()? & 0xff)
}

/// Only a full disk and a held lock are sure to have stored nothing. Anything else, a failed sync above all, is fatal.
fn write_error(error: sqlx::Error) -> Error {
    match result_code(&error) {
        Some(SQLITE_FULL) => Error::NoSpace,
        Some(SQLITE_BUSY) => Error::Timeout,
        _ => Error::Write(Arc::new(error)),
    }
}

fn read_error(error: sqlx::Error) -> Error {
    match error {
        sqlx::Error::PoolClosed => Error::Stopped,
        sqlx::Error::PoolTimedOut => Error::Timeout,
        _ if result_code(&error) == Some(SQLITE_BUSY) => Error::Timeout,
        _ => Error::Read(Arc::new(error)),
    }
}

/// Positions as one JSON array, so that one prepared statement serves any number of them.
fn json_array(seqs: &[Seq]) -> String {
    format!("{seqs:?}")
}
