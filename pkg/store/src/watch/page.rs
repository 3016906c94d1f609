//! Picks the next events for one watch from a snapshot.

use bytes::Bytes;

use super::{Event, EventKind, Watch};
use crate::index::Index;
use crate::record::RowRef;
use crate::rows::Loaded;
use crate::{KeyValue, Revision};

/// What an event costs beyond its keys and values.
const EVENT_OVERHEAD: usize = 256;

/// The work that a stream may do before it sends what it has. A revision is never split to meet it.
pub(super) struct Allowance {
    bytes: usize,
    changes: usize,
}

impl Allowance {
    pub fn new() -> Self {
        Self { bytes: 1 << 20, changes: 16_384 }
    }

    pub fn is_spent(&self) -> bool {
        self.bytes == 0 || self.changes == 0
    }
}

/// Events whose values are still to be loaded.
pub(super) struct Page {
    events: Vec<Planned>,
    /// Where to go on, unless the page reaches the end of the snapshot.
    pub next: Option<Revision>,
}

struct Planned {
    subject: Subject,
    prev: Option<RowRef>,
}

enum Subject {
    Put(RowRef),
    Delete { key: Bytes, revision: Revision },
}

impl Page {
    /// `from` must not be below the compact revision.
    pub fn plan(index: &Index, watch: &Watch, from: Revision, allowance: &mut Allowance) -> Self {
        let mut events = Vec::new();
        let mut revision = from;
        for change in index.changes_from(from) {
            if change.revision > revision && allowance.is_spent() {
                return Self { events, next: Some(change.revision) };
            }
            revision = change.revision;
            allowance.changes = allowance.changes.saturating_sub(1);
            let skipped = if change.row.is_some() { watch.skip_puts } else { watch.skip_deletes };
            if skipped || !watch.keys.contains(change.key) {
                continue;
            }
            let prev = if watch.prev_kv { index.predecessor(&change) } else { None };
            let size = change.row.map_or(change.key.len(), |row| row.size) + prev.map_or(0, |row| row.size);
            allowance.bytes = allowance.bytes.saturating_sub(size + EVENT_OVERHEAD);
            let subject = match change.row {
                Some(row) => Subject::Put(row),
                None => Subject::Delete { key: Bytes::copy_from_slice(change.key), revision },
            };
            events.push(Planned { subject, prev });
        }
        Self { events, next: None }
    }

    pub fn rows(&self) -> Vec<RowRef> {
        let rows = self.events.iter().flat_map(|event| match event.subject {
            Subject::Put(row) => [Some(row), event.prev],
            Subject::Delete { .. } => [None, event.prev],
        });
        rows.flatten().collect()
    }

    pub fn finish(self, loaded: &Loaded) -> Vec<Event> {
        let events = self.events.into_iter().map(|Planned { subject, prev }| {
            let (kind, kv) = match subject {
                Subject::Put(row) => (EventKind::Put, loaded.get(row).clone()),
                Subject::Delete { key, revision } => {
                    (EventKind::Delete, KeyValue { key, mod_revision: revision, ..KeyValue::default() })
                }
            };
            Event { kind, kv, prev_kv: prev.map(|row| loaded.get(row).clone()) }
        });
        events.collect()
    }
}
