//! The two kinds of database: a file that one process owns, and a server that several share.

use std::future::pending;

use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use crate::clock::Now;
use crate::index::Index;
use crate::record::{Entry, Seq};
use crate::shared::Shared;
use crate::{Error, KeyValue, remote, sqlite};

/// In a shared database, lease and compaction rows stay for this many positions after they were written. A server that
/// finds a row missing from the tail must load the whole log again.
const SHARED_LITTER_MARGIN: Seq = 16_384;

pub(crate) struct Opened {
    pub id: u64,
    pub index: Index,
    pub writer: Writer,
    pub reader: Reader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Commit {
    Stored,
    /// Nothing was stored and nothing ever will be. What the draft assumed no longer holds, so evaluate it again.
    Outdated,
}

/// Whether this is news.
pub(crate) fn note_full(is_full: &watch::Sender<bool>) -> bool {
    let is_news = !is_full.send_replace(true);
    if is_news {
        warn!("the datastore's disk is full; until space is freed, only reads, deletes and compaction are served");
    }
    is_news
}

pub(crate) enum Reader {
    Sqlite(sqlite::Reader),
    Remote(remote::Reader),
}

impl Reader {
    /// The versions at those of `seqs` that are still stored.
    pub async fn fetch(&self, seqs: &[Seq]) -> Result<Vec<(Seq, KeyValue)>, Error> {
        match self {
            Self::Sqlite(reader) => reader.fetch(seqs).await,
            Self::Remote(reader) => reader.fetch(seqs).await,
        }
    }

    /// The size of the database, and how much of it is in use, in bytes.
    pub async fn sizes(&self) -> Result<(i64, i64), Error> {
        match self {
            Self::Sqlite(reader) => reader.sizes().await,
            Self::Remote(reader) => reader.sizes().await,
        }
    }

    pub async fn close(&self) {
        match self {
            Self::Sqlite(reader) => reader.close().await,
            Self::Remote(reader) => reader.close().await,
        }
    }
}

pub(crate) enum Writer {
    Sqlite(Box<sqlite::Writer>),
    Remote(Box<remote::Writer>),
}

impl Writer {
    /// The time by the clock that all writers share.
    pub fn now(&self) -> Now {
        match self {
            Self::Sqlite(_) => Now::read(),
            Self::Remote(writer) => writer.now(),
        }
    }

    pub fn litter_margin(&self) -> Seq {
        match self {
            Self::Sqlite(_) => 0,
            Self::Remote(_) => SHARED_LITTER_MARGIN,
        }
    }

    /// When a full disk is next worth a round, to see whether it still is.
    pub fn recheck_at(&self) -> Option<Instant> {
        match self {
            Self::Sqlite(writer) => writer.recheck_at(),
            Self::Remote(writer) => writer.recheck_at(),
        }
    }

    /// After an outage no lease ends before this, so that its holder can renew it.
    pub fn grace_until(&self) -> Option<Instant> {
        match self {
            Self::Sqlite(_) => None,
            Self::Remote(writer) => writer.grace_until(),
        }
    }

    /// Waits until another server may have written. Cancelling it loses nothing.
    pub async fn stirred(&mut self) {
        match self {
            Self::Sqlite(_) => pending().await,
            Self::Remote(writer) => writer.stirred().await,
        }
    }

    /// Publishes all that others had committed when this was called. It keeps trying until `deadline`.
    pub async fn follow(&mut self, shared: &Shared, deadline: Instant) -> Result<(), Error> {
        match self {
            Self::Sqlite(_) => Ok(()),
            Self::Remote(writer) => writer.follow(shared, deadline).await,
        }
    }

    /// Comes before a draft is made. [`commit`](Self::commit) must follow, if only of nothing.
    pub async fn begin(&mut self, shared: &Shared, deadline: Instant) -> Result<(), Error> {
        match self {
            Self::Sqlite(writer) => writer.begin(&shared.is_full),
            Self::Remote(writer) => writer.begin(shared, deadline).await,
        }
    }

    /// Appends `entries` and deletes `garbage`, atomically and durably, if the published snapshot is still the newest.
    /// Must not be cancelled.
    pub async fn commit(
        &mut self,
        shared: &Shared,
        entries: &[Entry],
        garbage: &[Seq],
        deadline: Instant,
    ) -> Result<Commit, Error> {
        match self {
            Self::Sqlite(writer) => writer.commit_or_make_room(entries, garbage, &shared.is_full),
            Self::Remote(writer) => writer.commit(shared, entries, garbage, deadline).await,
        }
    }

    pub async fn close(self) {
        match self {
            Self::Sqlite(writer) => writer.close(),
            Self::Remote(writer) => writer.close().await,
        }
    }
}
