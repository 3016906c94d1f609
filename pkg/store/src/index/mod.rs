//! Everything about the log except its values, in memory.
//!
//! `keys` holds the newest version of each key. `history` holds the changes in log order, each pointing to the row
//! that it replaced. Reads of the past follow those pointers, watches read `history` forwards, and collection
//! consumes it from the front. A clone is a snapshot and costs a few reference counts.

mod leases;
mod tree;

use std::num::NonZeroU32;
use std::sync::Arc;

use bytes::Bytes;

pub(crate) use self::leases::RESTART_GRACE;
use self::leases::{Lease, Leases};
use self::tree::{Tree, Weighted};
use crate::clock::Now;
use crate::record::{Entry, Record, RowRef, Seq};
use crate::{Error, KeyRange, KeyValue, LeaseId, Revision};

/// The compact revision of a store that was never compacted. As in etcd, a first compaction to 0 succeeds.
pub(crate) const NEVER_COMPACTED: Revision = -1;
/// The least that a change counts against the history budget.
pub(crate) const MIN_CHANGE_WEIGHT: u64 = 2048;

/// One allocation per key, shared by all of its versions.
pub(crate) type Key = Arc<[u8]>;

/// The bytes in a version's key and value, or `None` for a deletion. Keys are never empty.
type Size = Option<NonZeroU32>;

fn row(seq: Seq, size: Size) -> Option<RowRef> {
    size.map(|size| RowRef { seq, size: size.get() as usize })
}

/// The newest version of a key. A deleted key keeps one, with zeros, until its deletion is collected.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Head {
    seq: Seq,
    size: Size,
    pub mod_revision: Revision,
    pub create_revision: Revision,
    pub version: i64,
    pub lease: LeaseId,
}

impl Weighted for Head {
    fn weight(&self) -> u64 {
        self.size.is_some().into()
    }
}

impl Head {
    /// `None` if the key is deleted.
    pub fn row(&self) -> Option<RowRef> {
        row(self.seq, self.size)
    }

    pub fn without_value(&self, key: &[u8]) -> KeyValue {
        let Self { create_revision, mod_revision, version, lease, .. } = *self;
        KeyValue {
            key: Bytes::copy_from_slice(key),
            value: Bytes::new(),
            create_revision,
            mod_revision,
            version,
            lease,
        }
    }
}

/// Both fields grow along the log, so either can be searched for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    seq: Seq,
    revision: Revision,
}

#[derive(Clone)]
struct Link {
    key: Key,
    size: Size,
    /// Zero if the key had no earlier version.
    prev_seq: Seq,
    prev_size: Size,
}

impl Weighted for Link {
    fn weight(&self) -> u64 {
        self.prev_size.map_or(self.key.len() as u64, |size| size.get().into()).max(MIN_CHANGE_WEIGHT)
    }
}

/// A put or a delete of one key.
pub(crate) struct Change<'a> {
    pub key: &'a [u8],
    seq: Seq,
    pub revision: Revision,
    /// `None` for a delete.
    pub row: Option<RowRef>,
    /// `None` if the key did not exist.
    prev: Option<RowRef>,
}

/// A key that exists at the revision being read.
pub(crate) struct Found<'a> {
    pub key: &'a [u8],
    pub row: RowRef,
    /// Present if that version is still the newest.
    pub head: Option<&'a Head>,
}

#[derive(Clone)]
pub(crate) struct Index {
    seq: Seq,
    revision: Revision,
    compact_revision: Revision,
    /// The row of the last compaction.
    compact_seq: Option<Seq>,
    keys: Tree<Key, Head>,
    history: Tree<Position, Link>,
    leases: Leases,
    /// Lease and compaction rows that no longer say anything.
    litter: Tree<Seq, ()>,
}

impl Index {
    /// An index into which to replay a log that was last compacted to `compact_revision`.
    pub fn new(compact_revision: Revision) -> Self {
        Self {
            seq: 0,
            revision: 1,
            compact_revision,
            compact_seq: None,
            keys: Tree::default(),
            history: Tree::default(),
            leases: Leases::default(),
            litter: Tree::default(),
        }
    }

    pub fn seq(&self) -> Seq {
        self.seq
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn compact_revision(&self) -> Revision {
        self.compact_revision
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    /// The one way in which entries, new or replayed, reach the index.
    pub fn apply(&mut self, entry: &Entry, now: Now) {
        let &Entry { seq, revision, .. } = entry;
        (self.seq, self.revision) = (seq, revision);
        let obsolete = match entry.record {
            Record::Put { ref key, create_revision, version, lease, value_len, .. } => {
                let size = NonZeroU32::new(u32::try_from(key.len() + value_len).unwrap_or(u32::MAX));
                return self.change(key, Head { seq, size, mod_revision: revision, create_revision, version, lease });
            }
            Record::Delete { ref key } => {
                return self.change(key, Head { seq, mod_revision: revision, ..Head::default() });
            }
            Record::Lease { id, ttl, expires_at } => self.leases.set(id, Some(Lease::new(seq, ttl, expires_at, now))),
            Record::Revoke { id } => {
                self.litter.insert(seq, ());
                self.leases.set(id, None)
            }
            Record::Compact { to } => {
                self.compact_revision = self.compact_revision.max(to);
                self.compact_seq.replace(seq)
            }
        };
        if let Some(seq) = obsolete {
            self.litter.insert(seq, ());
        }
    }

    fn change(&mut self, key: &[u8], head: Head) {
        let (key, prev) = self.entry(key).cloned().unwrap_or_else(|| (Key::from(key), Head::default()));
        self.leases.move_key(&key, prev.lease, head.lease);
        // A replayed row from before the compaction that hides nothing is of no use to watches or to collection.
        let settled = head.mod_revision < self.compact_revision && head.size.is_some() && prev.seq == 0;
        if !settled {
            let link = Link { key: key.clone(), size: head.size, prev_seq: prev.seq, prev_size: prev.size };
            self.history.insert(Position { seq: head.seq, revision: head.mod_revision }, link);
        }
        self.keys.insert(key, head);
    }

    fn entry(&self, key: &[u8]) -> Option<&(Key, Head)> {
        self.keys.seek(|other| **other < *key).filter(|(found, _)| **found == *key)
    }

    /// The key, if it exists now.
    pub fn get(&self, key: &[u8]) -> Option<&Head> {
        self.entry(key).map(|(_, head)| head).filter(|head| head.size.is_some())
    }

    /// The keys of `range` that exist now, in order.
    pub fn current<'a>(&'a self, range: &'a KeyRange) -> impl Iterator<Item = &'a (Key, Head)> {
        self.keys.iter_from(|key| range.starts_after(key)).weighted().take_while(|(key, _)| range.ends_after(key))
    }

    /// Turns a requested revision, where zero or less means the current one, into one that can be read.
    pub fn readable(&self, revision: Revision) -> Result<Revision, Error> {
        match revision {
            ..=0 => Ok(self.revision),
            _ if revision > self.revision => Err(Error::FutureRevision),
            _ if revision < self.compact_revision => Err(Error::Compacted),
            _ => Ok(revision),
        }
    }

    /// The last position of the log that a read at `revision` sees.
    fn horizon(&self, revision: Revision) -> Seq {
        self.history.seek(|at| at.revision <= revision).map_or(self.seq, |(at, _)| at.seq - 1)
    }

    /// The keys of `range` at a [readable](Self::readable) revision, in order.
    pub fn range<'a>(&'a self, range: &'a KeyRange, revision: Revision) -> impl Iterator<Item = Found<'a>> {
        let horizon = self.horizon(revision);
        let keys = self.keys.iter_from(|key| range.starts_after(key));
        let keys = if revision == self.revision { keys.weighted() } else { keys };
        keys.take_while(|(key, _)| range.ends_after(key)).filter_map(move |(key, head)| {
            let row = self.rewind(head.seq, head.size, horizon)?;
            Some(Found { key, row, head: (row.seq == head.seq).then_some(head) })
        })
    }

    /// Follows a key's versions back from the one at `seq` to the one that a read up to `horizon` sees.
    fn rewind(&self, mut seq: Seq, mut size: Size, horizon: Seq) -> Option<RowRef> {
        while seq > horizon {
            let (_, link) = self.history.seek(|at| at.seq < seq).expect("uncompacted changes are in the history");
            (seq, size) = (link.prev_seq, link.prev_size);
        }
        row(seq, size)
    }

    /// The key as it was in the revision before `change`, unless that is compacted or the change creates the key.
    pub fn predecessor(&self, change: &Change<'_>) -> Option<RowRef> {
        let prev = change.prev.filter(|_| change.revision > self.compact_revision)?;
        match change.row {
            Some(_) => Some(prev),
            // Only a delete can follow a put of the same key within one revision.
            None => self.rewind(change.seq, None, self.horizon(change.revision - 1)),
        }
    }

    /// The number of keys in `range` at a [readable](Self::readable) revision.
    ///
    /// O(log n) at the current revision. For the past, add the lesser of the keys in the range and the changes since.
    pub fn count(&self, range: &KeyRange, revision: Revision) -> u64 {
        let below = self.keys.weight_before(|key| range.starts_after(key));
        let now = self.keys.weight_before(|key| range.ends_after(key)).saturating_sub(below);
        if self.seq.abs_diff(self.horizon(revision)) > now {
            return self.range(range, revision).count() as u64;
        }
        let since = self.changes_from(revision + 1).filter(|change| range.contains(change.key));
        let undone: i64 = since.map(|change| i64::from(change.prev.is_some()) - i64::from(change.row.is_some())).sum();
        now.saturating_add_signed(undone)
    }

    /// The changes from `revision` on, in order. They are complete from the compact revision on.
    pub fn changes_from(&self, revision: Revision) -> impl Iterator<Item = Change<'_>> {
        self.history.iter_from(|at| at.revision < revision).map(|(at, link)| Change {
            key: &link.key,
            seq: at.seq,
            revision: at.revision,
            row: row(at.seq, link.size),
            prev: row(link.prev_seq, link.prev_size),
        })
    }

    /// If the uncompacted history weighs more than `budget`, the revision to compact to so that half of it is free.
    pub fn plan_compaction(&self, budget: u64) -> Option<Revision> {
        let total = self.history.weight();
        if total <= budget || total - self.history.weight_before(|at| at.revision <= self.compact_revision) <= budget {
            return None;
        }
        self.history.key_at_weight(total - budget / 2 - 1).map(|at| at.revision)
    }

    /// Whether this can have grown from `earlier`: each key that has not changed since is as it was then.
    pub fn may_continue(&self, earlier: &Self) -> bool {
        let mut unchanged = self.keys.iter().weighted().filter(|(_, head)| head.seq <= earlier.seq);
        unchanged.all(|(key, head)| earlier.get(key) == Some(head))
    }

    /// Whether all history below `revision` has been collected.
    pub fn is_collected_to(&self, revision: Revision) -> bool {
        self.history.first().is_none_or(|(at, _)| at.revision >= revision)
    }

    /// The litter that lies more than `margin` positions before the end.
    pub fn litter_count(&self, margin: Seq) -> u64 {
        self.litter.weight_before(|seq| *seq < self.seq - margin)
    }

    /// Forgets up to `limit` compacted changes and as much litter, and returns the rows to delete in one transaction.
    ///
    /// Both go oldest first, so that wherever a crash interrupts, no deletion or revocation is gone while a row that
    /// it hides remains. The last row always stays, since it records the position and the revision.
    pub fn collect(&mut self, limit: usize, litter_margin: Seq) -> Vec<Seq> {
        let mut rows = Vec::new();
        let compacted = self.history.iter().take_while(|(at, _)| at.revision < self.compact_revision);
        for (at, link) in compacted.take(limit).cloned().collect::<Vec<_>>() {
            self.history.remove(&at);
            rows.extend(link.prev_size.map(|_| link.prev_seq));
            if link.size.is_none() {
                rows.push(at.seq);
                if self.keys.get(&link.key).is_some_and(|head| head.seq == at.seq) {
                    self.keys.remove(&link.key);
                }
            }
        }
        let litter: Vec<_> = self
            .litter
            .iter()
            .map(|(seq, ())| *seq)
            .take_while(|seq| *seq < self.seq - litter_margin)
            .take(limit)
            .collect();
        for seq in &litter {
            self.litter.remove(seq);
        }
        rows.extend(litter);
        rows
    }
}

#[cfg(test)]
mod tests;
