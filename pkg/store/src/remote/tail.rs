//! Reads what other servers have written.

use super::Head;
use super::connection::Connection;
use crate::clock::Now;
use crate::columns::Damage;
use crate::index::{Index, NEVER_COMPACTED};
use crate::record::Entry;
use crate::shared::Shared;

/// Small values come along with the tail, since watches are about to want them. A page holds at most 8 MiB of them.
const TAIL_ROWS: i64 = 1024;
const TAIL_VALUE_BYTES: i64 = 8 << 10;
const RELOAD_ROWS: i64 = 8192;

pub(super) enum Tail {
    Published,
    /// Rows that we never saw have been collected. Only [`reload`] can catch up.
    Incomplete,
    /// It does not continue the log that we know.
    Foreign,
}

/// Whether `new` can be the head of a log that has only grown since `known`.
pub(super) fn may_follow(known: &Head, new: &Head) -> bool {
    new.id == known.id
        && new.revision >= known.revision
        && (new.seq > known.seq || (new.seq, new.batch) == (known.seq, known.batch))
}

/// Publishes the rows after `known`, up to `new`: all of them, or none.
pub(super) async fn read(
    connection: &mut Connection,
    shared: &Shared,
    known: &Head,
    new: &Head,
    now: Now,
) -> sqlx::Result<Tail> {
    let mut index = Index::clone(&shared.hub.snapshot());
    let mut entries: Vec<Entry> = Vec::new();
    while index.seq() < new.seq {
        let page = connection.tail(index.seq(), new.seq, TAIL_ROWS, TAIL_VALUE_BYTES).await?;
        if page.first().is_some_and(|row| row.entry.seq == known.seq + 1 && row.parent != known.batch) {
            return Ok(Tail::Foreign);
        }
        if page.is_empty() || page.iter().zip(index.seq() + 1..).any(|(row, seq)| row.entry.seq != seq) {
            return Ok(Tail::Incomplete);
        }
        entries = page.into_iter().map(|row| row.entry).collect();
        entries.iter().for_each(|entry| index.apply(entry, now));
        shared.rows.remember(&entries);
    }
    // After several pages, only the last is still at hand.
    if entries.first().is_some_and(|first| first.seq == known.seq + 1) {
        shared.hub.publish(index, &entries);
    } else {
        shared.hub.replace(index);
    }
    Ok(Tail::Published)
}

/// Builds the index from the whole log, without its values. The connection must be in no transaction.
pub(super) async fn reload(connection: &mut Connection) -> sqlx::Result<(Head, Now, Index)> {
    connection.begin_snapshot().await?;
    let (head, now) = connection.head().await?;
    let mut index = Index::new(connection.compact_revision().await?.unwrap_or(NEVER_COMPACTED));
    while index.seq() < head.seq {
        let page = connection.tail(index.seq(), head.seq, RELOAD_ROWS, -1).await?;
        if page.is_empty() {
            return Err(
                Damage(format!("the log ends at row {}, but its head names row {}", index.seq(), head.seq)).into()
            );
        }
        page.iter().for_each(|row| index.apply(&row.entry, now));
    }
    connection.finish().await?;
    connection.flush().await?;
    Ok((head, now, index))
}
