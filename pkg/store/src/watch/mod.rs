//! Watches. A watch is a cursor into the history: nothing piles up for it, however far behind it falls.

mod hub;
mod page;
mod stream;

pub(crate) use hub::Hub;
pub use stream::WatchStream;

use crate::{KeyRange, KeyValue, Revision};

/// Names a watch within its stream.
pub type WatchId = i64;

/// What to watch.
#[derive(Clone, Debug, Default)]
pub struct Watch {
    /// Zero lets the stream choose, counting from zero.
    pub id: WatchId,
    pub keys: KeyRange,
    /// The first revision to report. Zero is the one after the current.
    pub start: Revision,
    /// Report what each change replaced.
    pub prev_kv: bool,
    pub skip_puts: bool,
    pub skip_deletes: bool,
    /// Report progress from time to time while there are no events.
    pub progress_notify: bool,
    /// Passed back with the events, for the transport: the client can join up a revision that arrives in parts.
    pub fragment: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Put,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub kind: EventKind,
    /// For a delete, only the key and `mod_revision` are set.
    pub kv: KeyValue,
    /// As in etcd, absent for an event at the compact revision, since the revision before it cannot be read.
    pub prev_kv: Option<KeyValue>,
}

/// Why a watch was not created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NegativeStart,
    EmptyRange,
    DuplicateId,
    TooManyWatches,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Created(WatchId),
    Refused(Refusal),
    Canceled(WatchId),
    /// The watch has ended, because revisions that it has not seen are gone.
    Compacted {
        id: WatchId,
        compact_revision: Revision,
    },
    /// Whole revisions, in order.
    Events {
        id: WatchId,
        events: Vec<Event>,
        fragment: bool,
    },
    /// Everything up to the response's revision has been sent to this watch.
    Progress(WatchId),
    /// Everything up to the response's revision has been sent to every watch of the stream.
    StreamProgress,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchResponse {
    /// The store's revision when the response was made.
    pub revision: Revision,
    pub notice: Notice,
}
