//! Publishes snapshots, and wakes the streams whose keys changed.
//!
//! Both happen under one lock. A stream that takes a snapshot together with its marks therefore knows that each of
//! its unmarked watches has nothing to report up to that snapshot, without looking at the history.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Notify, watch};

use super::{Watch, WatchId};
use crate::index::Index;
use crate::record::Entry;
use crate::{KeyRange, Revision};

pub(super) type StreamId = u64;
/// For each watch with something to report, the first revision at which to look.
pub(super) type Marks = BTreeMap<WatchId, Revision>;

pub(crate) struct Hub {
    snapshot: watch::Sender<Arc<Index>>,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    next_stream: StreamId,
    inboxes: HashMap<StreamId, Inbox>,
    /// Watches by the length of their range's shared prefix, then by that prefix. A change costs one look-up for each
    /// length in use, however many watches there are.
    interests: BTreeMap<usize, HashMap<Box<[u8]>, Interests>>,
}

type Interests = BTreeMap<(StreamId, WatchId), Interest>;

struct Interest {
    keys: KeyRange,
    start: Revision,
}

struct Inbox {
    marks: Marks,
    wake: Arc<Notify>,
}

impl Hub {
    pub fn new(index: Index) -> Self {
        Self { snapshot: watch::Sender::new(Arc::new(index)), registry: Mutex::default() }
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn snapshot(&self) -> Arc<Index> {
        Arc::clone(&self.snapshot.borrow())
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Index>> {
        self.snapshot.subscribe()
    }

    /// Makes `index` the current snapshot. `entries` are what it has over the last one.
    pub fn publish(&self, index: Index, entries: &[Entry]) {
        let mut registry = self.registry();
        for entry in entries {
            if let Some(key) = entry.key() {
                registry.mark(key, entry.revision);
            }
        }
        let replaced = self.snapshot.send_replace(Arc::new(index));
        // Free its nodes outside the lock.
        drop(registry);
        drop(replaced);
    }

    /// Makes `index` the current snapshot without knowing what changed. Every watch then looks for itself.
    pub fn replace(&self, index: Index) {
        let mut registry = self.registry();
        let Registry { interests, inboxes, .. } = &mut *registry;
        let (from, to) = (self.snapshot.borrow().revision() + 1, index.revision());
        for ((stream, id), interest) in interests.values().flat_map(HashMap::values).flatten() {
            if let Some(inbox) = inboxes.get_mut(stream).filter(|_| from.max(interest.start) <= to) {
                inbox.marks.entry(*id).or_insert(from.max(interest.start));
                inbox.wake.notify_one();
            }
        }
        let replaced = self.snapshot.send_replace(Arc::new(index));
        drop(registry);
        drop(replaced);
    }

    pub(super) fn open_stream(&self, wake: Arc<Notify>) -> StreamId {
        let mut registry = self.registry();
        let id = registry.next_stream;
        registry.next_stream += 1;
        registry.inboxes.insert(id, Inbox { marks: Marks::new(), wake });
        id
    }

    pub(super) fn close_stream(&self, stream: StreamId) {
        self.registry().inboxes.remove(&stream);
    }

    /// Returns the current revision. Every later change to the watch's keys marks it.
    pub(super) fn register(&self, stream: StreamId, watch: &Watch) -> Revision {
        let prefix = watch.keys.shared_prefix();
        let mut registry = self.registry();
        let interests = registry.interests.entry(prefix.len()).or_default().entry(prefix.into()).or_default();
        interests.insert((stream, watch.id), Interest { keys: watch.keys.clone(), start: watch.start });
        self.snapshot.borrow().revision()
    }

    pub(super) fn unregister(&self, stream: StreamId, watch: &Watch) {
        let prefix = watch.keys.shared_prefix();
        let mut registry = self.registry();
        if let Some(inbox) = registry.inboxes.get_mut(&stream) {
            inbox.marks.remove(&watch.id);
        }
        let Some(by_prefix) = registry.interests.get_mut(&prefix.len()) else { return };
        let Some(interests) = by_prefix.get_mut(prefix) else { return };
        interests.remove(&(stream, watch.id));
        if interests.is_empty() {
            by_prefix.remove(prefix);
        }
        if by_prefix.is_empty() {
            registry.interests.remove(&prefix.len());
        }
    }

    /// The current snapshot, and the marks made up to it since the last call.
    pub(super) fn take_marks(&self, stream: StreamId) -> (Arc<Index>, Marks) {
        let mut registry = self.registry();
        let marks = registry.inboxes.get_mut(&stream).map(|inbox| mem::take(&mut inbox.marks));
        (self.snapshot(), marks.unwrap_or_default())
    }
}

impl Registry {
    fn mark(&mut self, key: &[u8], revision: Revision) {
        let candidates = self.interests.range(..=key.len()).filter_map(|(len, by_prefix)| by_prefix.get(&key[..*len]));
        for ((stream, id), interest) in candidates.flatten() {
            if revision >= interest.start
                && interest.keys.contains(key)
                && let Some(inbox) = self.inboxes.get_mut(stream)
            {
                if inbox.marks.is_empty() {
                    inbox.wake.notify_one();
                }
                inbox.marks.entry(*id).or_insert(revision);
            }
        }
    }
}
