//! The watches of one client stream. Creations, events, progress and cancellations leave through one queue, which is
//! what keeps them in order.

use std::collections::{BTreeMap, VecDeque};
use std::future::pending;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until};

use super::hub::{Marks, StreamId};
use super::page::{Allowance, Page};
use super::{Notice, Refusal, Watch, WatchId, WatchResponse};
use crate::index::Index;
use crate::shared::Shared;
use crate::{Error, KeyRange, Revision};

const MAX_WATCHES: usize = 65_536;

struct Watcher {
    watch: Watch,
    /// It had events since the last progress tick, and so needs no progress at the next.
    busy: bool,
    /// The revision of its last periodic progress.
    told: Revision,
}

/// A set of watches and their responses.
///
/// Drive it by calling [`poll`](Self::poll) until that gives `None`, then waiting for [`ready`](Self::ready) or for
/// the client's next request. Taking a request only then keeps the queue of responses bounded.
pub struct WatchStream {
    shared: Arc<Shared>,
    id: StreamId,
    wake: Arc<Notify>,
    watchers: BTreeMap<WatchId, Watcher>,
    next_watch: WatchId,
    /// The cursors of the watches that have something to report. All others are up to date.
    behind: Marks,
    /// The watches that are behind take turns, starting from this one.
    turn: WatchId,
    outbox: VecDeque<WatchResponse>,
    /// There may be work that no mark announces.
    dirty: bool,
    /// The revision of the last snapshot that was looked at.
    seen: Revision,
    progress_requested: bool,
    tick: Tick,
}

/// Periodic progress stops while the store does not change, so that an idle store wakes nobody.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tick {
    Off,
    At(Instant),
    AfterNextChange,
}

impl WatchStream {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        let wake = Arc::new(Notify::new());
        Self {
            id: shared.hub.open_stream(Arc::clone(&wake)),
            shared,
            wake,
            watchers: BTreeMap::new(),
            next_watch: 0,
            behind: Marks::new(),
            turn: WatchId::MIN,
            outbox: VecDeque::new(),
            dirty: false,
            seen: 0,
            progress_requested: false,
            tick: Tick::Off,
        }
    }

    /// Answers with `Created` or `Refused`, in the order of the calls.
    pub fn create(&mut self, mut watch: Watch) {
        // A copy, as the watch would otherwise hold on to the buffer in which its request arrived.
        let start = if watch.keys.start.is_empty() { &[0] } else { &watch.keys.start[..] };
        watch.keys = KeyRange::new(Bytes::copy_from_slice(start), Bytes::copy_from_slice(&watch.keys.end));
        if let Some(refusal) = self.refusal(&watch) {
            return self.send(self.shared.hub.snapshot().revision(), Notice::Refused(refusal));
        }
        if watch.id == 0 {
            while self.watchers.contains_key(&self.next_watch) {
                self.next_watch += 1;
            }
            watch.id = self.next_watch;
            self.next_watch += 1;
        }
        let revision = self.shared.hub.register(self.id, &watch);
        if (1..=revision).contains(&watch.start) {
            self.behind.insert(watch.id, watch.start);
        }
        if watch.progress_notify && !matches!(self.tick, Tick::At(_)) {
            self.tick = self.next_tick();
        }
        self.send(revision, Notice::Created(watch.id));
        self.watchers.insert(watch.id, Watcher { watch, busy: false, told: 0 });
    }

    fn refusal(&self, watch: &Watch) -> Option<Refusal> {
        if watch.start < 0 {
            Some(Refusal::NegativeStart)
        } else if watch.keys.is_empty() {
            Some(Refusal::EmptyRange)
        } else if watch.id != 0 && self.watchers.contains_key(&watch.id) {
            Some(Refusal::DuplicateId)
        } else {
            (self.watchers.len() >= MAX_WATCHES).then_some(Refusal::TooManyWatches)
        }
    }

    /// Answers with `Canceled`, unless there is no such watch.
    pub fn cancel(&mut self, id: WatchId) {
        if let Some(watcher) = self.watchers.remove(&id) {
            self.shared.hub.unregister(self.id, &watcher.watch);
            self.behind.remove(&id);
            self.send(self.shared.hub.snapshot().revision(), Notice::Canceled(id));
            // It may have been what held up a progress request.
            self.dirty = true;
        }
    }

    /// Answers with `StreamProgress` as soon as every watch has started and is up to date, unless there is none.
    pub fn request_progress(&mut self) {
        self.progress_requested = true;
        self.dirty = true;
    }

    /// Waits until [`poll`](Self::poll) may have something. Cancelling it loses nothing.
    pub async fn ready(&mut self) {
        if self.dirty || !self.outbox.is_empty() {
            return;
        }
        if !self.behind.is_empty() {
            yield_now().await;
        } else {
            let tick = async {
                match self.tick {
                    Tick::At(at) => sleep_until(at).await,
                    Tick::Off | Tick::AfterNextChange => pending().await,
                }
            };
            let any_change = async {
                let _ = self.shared.hub.subscribe().wait_for(|index| index.revision() > self.seen).await;
            };
            tokio::select! {
                () = self.wake.notified() => {}
                () = tick => {}
                () = any_change, if self.progress_requested || self.tick == Tick::AfterNextChange => {}
                () = self.shared.halted.cancelled() => {}
            }
        }
        self.dirty = true;
    }

    /// The next response, if there is one now. It waits only for the disk. After an error, or if this is cancelled,
    /// the stream must be dropped.
    pub async fn poll(&mut self) -> Result<Option<WatchResponse>, Error> {
        if self.outbox.is_empty() && mem::take(&mut self.dirty) {
            self.advance().await?;
        }
        Ok(self.outbox.pop_front())
    }

    /// Waits for the next response, for callers that have no requests to wait for as well.
    pub async fn next(&mut self) -> Result<WatchResponse, Error> {
        loop {
            match self.poll().await? {
                Some(response) => return Ok(response),
                None => self.ready().await,
            }
        }
    }

    fn send(&mut self, revision: Revision, notice: Notice) {
        self.outbox.push_back(WatchResponse { revision, notice });
    }

    /// Does one allowance of work against the current snapshot.
    async fn advance(&mut self) -> Result<(), Error> {
        self.shared.check_running()?;
        let (index, marks) = self.shared.hub.take_marks(self.id);
        self.seen = index.revision();
        for (id, revision) in marks {
            self.behind.entry(id).or_insert(revision);
        }
        let mut allowance = Allowance::new();
        while !allowance.is_spent()
            && let Some((&id, &from)) = self.behind.range(self.turn..).next().or(self.behind.first_key_value())
        {
            self.turn = id.wrapping_add(1);
            match self.serve(&index, id, from, &mut allowance).await {
                Err(error) if self.shared.was_overtaken(&index, &error).await? => break,
                // The watch stays behind and loses nothing, whereas this error would end it for good.
                Err(Error::Overloaded) => break,
                result => result?,
            }
        }
        self.answer_progress_request();
        self.report_periodic_progress();
        Ok(())
    }

    async fn serve(
        &mut self,
        index: &Index,
        id: WatchId,
        from: Revision,
        allowance: &mut Allowance,
    ) -> Result<(), Error> {
        let watcher = self.watchers.get_mut(&id).expect("only existing watches are marked");
        if from < index.compact_revision() {
            self.shared.hub.unregister(self.id, &watcher.watch);
            self.watchers.remove(&id);
            self.behind.remove(&id);
            self.send(index.revision(), Notice::Compacted { id, compact_revision: index.compact_revision() });
            return Ok(());
        }
        let page = Page::plan(index, &watcher.watch, from, allowance);
        let loaded = self.shared.rows.load(&page.rows()).await?;
        match page.next {
            Some(next) => self.behind.insert(id, next),
            None => self.behind.remove(&id),
        };
        let events = page.finish(&loaded);
        if !events.is_empty() {
            watcher.busy = true;
            let fragment = watcher.watch.fragment;
            self.send(index.revision(), Notice::Events { id, events, fragment });
        }
        Ok(())
    }

    /// A client resumes just after a progress revision, so one below a watch's start would move that watch back.
    fn answer_progress_request(&mut self) {
        if self.progress_requested
            && self.behind.is_empty()
            && self.watchers.values().all(|watcher| watcher.watch.start <= self.seen)
        {
            self.progress_requested = false;
            if !self.watchers.is_empty() {
                self.send(self.seen, Notice::StreamProgress);
            }
        }
    }

    fn report_periodic_progress(&mut self) {
        let revision = self.seen;
        let untold = |watcher: &Watcher| watcher.watch.progress_notify && watcher.told < revision;
        let owed = |watcher: &Watcher| untold(watcher) && watcher.watch.start <= revision;
        match self.tick {
            Tick::At(at) if at <= Instant::now() => {
                for (&id, watcher) in &mut self.watchers {
                    if !mem::take(&mut watcher.busy) && owed(watcher) && !self.behind.contains_key(&id) {
                        watcher.told = revision;
                        self.outbox.push_back(WatchResponse { revision, notice: Notice::Progress(id) });
                    }
                }
            }
            Tick::AfterNextChange => {}
            Tick::At(_) | Tick::Off => return,
        }
        self.tick = if self.watchers.values().any(owed) {
            self.next_tick()
        } else if self.watchers.values().any(|watcher| watcher.watch.progress_notify) {
            Tick::AfterNextChange
        } else {
            Tick::Off
        };
    }

    /// All streams of a store tick together, so that the machine wakes once for them.
    fn next_tick(&self) -> Tick {
        let interval = self.shared.options.progress_interval.max(Duration::from_millis(1));
        let now = Instant::now();
        let into_interval = Duration::from_nanos_u128((now - self.shared.opened).as_nanos() % interval.as_nanos());
        now.checked_add(interval - into_interval).map_or(Tick::Off, Tick::At)
    }
}

impl Drop for WatchStream {
    fn drop(&mut self) {
        for watcher in self.watchers.values() {
            self.shared.hub.unregister(self.id, &watcher.watch);
        }
        self.shared.hub.close_stream(self.id);
    }
}
