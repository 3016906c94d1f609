//! The log in a SQLite file. One process owns it.

mod checkpoint;
mod open;
mod reader;
mod reserve;
mod schema;
mod writer;

use std::sync::Arc;

use rusqlite::ErrorCode;

pub(crate) use self::open::{Opened, open};
pub(crate) use self::reader::Reader;
pub(crate) use self::writer::{Shrink, Spare, Writer};
use crate::Error;

/// Only a full disk and a held lock are sure to have stored nothing. Anything else, a failed sync above all, is fatal.
fn write_error(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => Error::NoSpace,
        Some(ErrorCode::DatabaseBusy) => Error::Timeout,
        _ => Error::Write(Arc::new(error)),
    }
}

fn read_error(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy) => Error::Timeout,
        _ => Error::Read(Arc::new(error)),
    }
}

/// Runs blocking work on a thread that is kept for it. Cancelling does not stop the work.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}
