//! The connection through which a server writes and follows the others.
//!
//! Alone on PostgreSQL, it commits with one statement that succeeds only if the head is unchanged. Once it has lost a
//! race, and always on MySQL, it locks the head before each draft: pure optimism would starve the slower server.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::connection::{self, Append, Connection};
use super::hints::Hints;
use super::tail::{self, Tail};
use super::{FIRST_PAUSE, Head, LONGEST_PAUSE, Retry, Target};
use crate::Error;
use crate::backend::{Commit, note_full};
use crate::clock::Now;
use crate::index::RESTART_GRACE;
use crate::record::{Entry, Seq};
use crate::shared::Shared;

/// How long after another server got in our way we keep locking first.
const CONTENTION: Duration = Duration::from_secs(1);
/// How often the head is read where hints announce commits. They can be lost, and a pooler may drop them all.
const HINTED_POLL: Duration = Duration::from_millis(500);
/// Without hints: while another server has written within `BUSY`, and otherwise.
const BUSY_POLL: Duration = Duration::from_millis(5);
const IDLE_POLL: Duration = Duration::from_millis(25);
const BUSY: Duration = Duration::from_secs(5);
/// An outage of this length may have kept a lease from being renewed.
const NOTICEABLE: Duration = Duration::from_secs(1);
const FULL_RECHECK: Duration = Duration::from_secs(5);
/// An outage is announced once it has lasted this long.
const OUTAGE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Lock {
    Take,
    Leave,
}

enum Failure {
    /// The connection is gone, and another may do better.
    Database(sqlx::Error),
    Rewound(Head),
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

pub(crate) struct Writer {
    target: Arc<Target>,
    connection: Option<Connection>,
    /// For [`Connection::flush`], since the other may hold the head.
    flusher: Option<Connection>,
    is_locked: bool,
    /// The head that the published snapshot matches.
    head: Head,
    /// When the database last told the time.
    clock: Now,
    hints: Option<Hints>,
    last_contact: Instant,
    last_news: Option<Instant>,
    last_conflict: Option<Instant>,
    failing_since: Option<Instant>,
    /// The appends that have failed since the last that did not.
    failed_appends: u32,
    recheck_at: Option<Instant>,
    grace_until: Option<Instant>,
}

fn is_within(moment: Option<Instant>, span: Duration) -> bool {
    moment.is_some_and(|moment| moment.elapsed() < span)
}

impl Writer {
    pub(super) fn new(target: Arc<Target>, connection: Connection, head: Head, clock: Now) -> Self {
        let hints = Hints::start(&target, head.seq);
        Self {
            target,
            connection: Some(connection),
            flusher: None,
            is_locked: false,
            head,
            clock,
            hints,
            last_contact: Instant::now(),
            last_news: None,
            last_conflict: None,
            failing_since: None,
            failed_appends: 0,
            recheck_at: None,
            grace_until: None,
        }
    }

    pub fn recheck_at(&self) -> Option<Instant> {
        self.recheck_at
    }

    pub fn grace_until(&self) -> Option<Instant> {
        self.grace_until
    }

    pub fn now(&self) -> Now {
        let instant = Instant::now();
        let since = i64::try_from((instant - self.clock.instant).as_millis()).unwrap_or(i64::MAX);
        Now { instant, unix_millis: self.clock.unix_millis.saturating_add(since) }
    }

    pub async fn stirred(&mut self) {
        let poll = match (&self.hints, self.failing_since) {
            (None, None) if is_within(self.last_news, BUSY) => BUSY_POLL,
            (None, None) => IDLE_POLL,
            _ => HINTED_POLL,
        };
        let (seq, is_failing) = (self.head.seq, self.failing_since.is_some());
        let hinted = async {
            match &mut self.hints {
                Some(hints) if !is_failing => hints.beyond(seq).await,
                _ => std::future::pending().await,
            }
        };
        let _ = timeout_at(self.last_contact + poll, hinted).await;
    }

    pub async fn follow(&mut self, shared: &Shared, deadline: Instant) -> Result<(), Error> {
        self.catch_up(shared, Lock::Leave, deadline).await
    }

    pub async fn begin(&mut self, shared: &Shared, deadline: Instant) -> Result<(), Error> {
        // Only a write can show whether the database has room again.
        if self.recheck_at.take_if(|at| *at <= Instant::now()).is_some() {
            shared.is_full.send_replace(false);
        }
        if self.connection.as_ref().is_some_and(Connection::appends_unlocked)
            && !is_within(self.last_conflict, CONTENTION)
        {
            return Ok(());
        }
        let before = self.head.seq;
        self.catch_up(shared, Lock::Take, deadline).await?;
        if self.head.seq != before {
            self.last_conflict = Some(Instant::now());
        }
        Ok(())
    }

    pub async fn commit(
        &mut self,
        shared: &Shared,
        entries: &[Entry],
        garbage: &[Seq],
        deadline: Instant,
    ) -> Result<Commit, Error> {
        let (from, was_locked) = (self.head, std::mem::take(&mut self.is_locked));
        let outcome = match (entries.last(), &mut self.connection) {
            (_, None) => Commit::Outdated,
            // Answers that changed nothing still rest on the snapshot being the newest.
            (None, Some(connection)) if garbage.is_empty() && was_locked => {
                if let Err(error) = connection.finish().await {
                    self.note_failure(shared, &error);
                }
                Commit::Stored
            }
            (None, Some(_)) if garbage.is_empty() => {
                self.follow(shared, deadline).await?;
                if self.head.seq == from.seq { Commit::Stored } else { Commit::Outdated }
            }
            (last, Some(connection)) => {
                let to = last.map_or(from, |last| Head {
                    seq: last.seq,
                    revision: last.revision,
                    batch: fastrand::i64(1..),
                    ..from
                });
                match connection.append(&Append { from, to, entries, garbage }, was_locked).await {
                    Ok(true) => self.advance(shared, to),
                    Ok(false) => Commit::Outdated,
                    Err(error) => {
                        self.note_failure(shared, &error);
                        if connection::is_disk_full(&error) {
                            self.recheck_at.get_or_insert(Instant::now() + FULL_RECHECK);
                            return if note_full(&shared.is_full) { Ok(Commit::Outdated) } else { Err(Error::NoSpace) };
                        }
                        self.note_failed_append(&error).await;
                        // Deleting garbage twice does no harm, so only an append has to be settled.
                        if last.is_some() { self.settle(shared, to, deadline).await? } else { Commit::Outdated }
                    }
                }
            }
        };
        if outcome == Commit::Outdated {
            self.last_conflict = Some(Instant::now());
        }
        Ok(outcome)
    }

    /// A database that answers but keeps refusing the statement must be neither flooded nor passed over in silence.
    async fn note_failed_append(&mut self, error: &sqlx::Error) {
        self.failed_appends = self.failed_appends.saturating_add(1);
        if self.failed_appends > 2 {
            if self.failed_appends.is_power_of_two() {
                warn!(database = %self.target, %error, "cannot write to the database; check its limits and the user's rights");
            }
            sleep(LONGEST_PAUSE.min(FIRST_PAUSE * self.failed_appends)).await;
        }
    }

    fn advance(&mut self, shared: &Shared, to: Head) -> Commit {
        (self.head, self.failed_appends) = (to, 0);
        self.note_contact(shared);
        self.hints.iter().for_each(|hints| hints.announce(to.seq));
        Commit::Stored
    }

    /// Finds out whether the commit of `sent` happened, after its connection failed.
    async fn settle(&mut self, shared: &Shared, sent: Head, deadline: Instant) -> Result<Commit, Error> {
        let (first, mut retry) = (self.head.seq + 1, Retry::until(deadline));
        loop {
            match async { self.connect().await?.fence(first).await }.await {
                Ok((head, _)) if !tail::may_follow(&self.head, &head) => return Err(self.rewound(head)),
                Ok((head, Some(batch))) if batch == sent.batch => {
                    return Ok(self.advance(shared, Head { fence: head.fence, ..sent }));
                }
                // The row that would tell has already been collected.
                Ok((head, None)) if head.seq >= first => return Err(Error::Unreachable),
                Ok(_) => return Ok(Commit::Outdated),
                Err(error) => self.note_failure(shared, &error),
            }
            if !retry.again().await {
                return Err(Error::Unreachable);
            }
        }
    }

    async fn catch_up(&mut self, shared: &Shared, lock: Lock, deadline: Instant) -> Result<(), Error> {
        let mut retry = Retry::until(deadline);
        loop {
            match self.try_catch_up(shared, lock).await {
                Ok(()) => break,
                Err(Failure::Rewound(head)) => return Err(self.rewound(head)),
                Err(Failure::Database(error)) => self.note_failure(shared, &error),
            }
            if !retry.again().await {
                return Err(Error::Unreachable);
            }
        }
        self.note_contact(shared);
        Ok(())
    }

    async fn try_catch_up(&mut self, shared: &Shared, lock: Lock) -> Result<(), Failure> {
        loop {
            let known = self.head;
            let connection = self.connect().await?;
            let (head, now) = if lock == Lock::Take { connection.lock().await? } else { connection.head().await? };
            if head.seq > known.seq && connection.needs_flush() {
                self.flush().await?;
            }
            let connection = self.connect().await?;
            let tail = match head.seq {
                _ if !tail::may_follow(&known, &head) => Tail::Foreign,
                seq if seq == known.seq => Tail::Published,
                _ => tail::read(connection, shared, &known, &head, now).await?,
            };
            match tail {
                Tail::Foreign => return Err(Failure::Rewound(head)),
                Tail::Published => {
                    if head.seq != known.seq {
                        self.last_news = Some(Instant::now());
                    }
                    (self.head, self.clock, self.is_locked) = (head, now, lock == Lock::Take);
                    return Ok(());
                }
                Tail::Incomplete => {
                    // Nobody should wait for the head while this goes on.
                    if lock == Lock::Take {
                        connection.finish().await?;
                    }
                    let (head, _, index) = tail::reload(connection).await?;
                    if !tail::may_follow(&known, &head) || !index.may_continue(&shared.hub.snapshot()) {
                        return Err(Failure::Rewound(head));
                    }
                    shared.rows.forget();
                    info!(
                        from = known.revision,
                        to = head.revision,
                        "fell behind a compaction, and loaded the datastore again"
                    );
                    shared.hub.replace(index);
                    self.head = head;
                }
            }
        }
    }

    async fn flush(&mut self) -> sqlx::Result<()> {
        let mut flusher = match self.flusher.take() {
            Some(flusher) => flusher,
            None => Connection::open(&self.target).await?,
        };
        flusher.flush().await?;
        self.flusher = Some(flusher);
        Ok(())
    }

    async fn connect(&mut self) -> sqlx::Result<&mut Connection> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => Connection::open(&self.target).await?,
        };
        Ok(self.connection.insert(connection))
    }

    fn rewound(&mut self, found: Head) -> Error {
        self.connection = None;
        Error::Rewound { database: self.target.to_string().into(), known: self.head.revision, found: found.revision }
    }

    fn note_contact(&mut self, shared: &Shared) {
        self.last_contact = Instant::now();
        if self.failing_since.take().is_some_and(|since| since.elapsed() >= NOTICEABLE) {
            self.grace_until = Some(self.last_contact + RESTART_GRACE);
        }
        if shared.is_cut_off.send_if_modified(std::mem::take) {
            info!(database = %self.target, "the database answers again");
        }
    }

    fn note_failure(&mut self, shared: &Shared, error: &sqlx::Error) {
        let is_outage = self.failing_since.get_or_insert(self.last_contact).elapsed() >= OUTAGE;
        (self.connection, self.is_locked, self.last_contact) = (None, false, Instant::now());
        if is_outage && shared.is_cut_off.send_if_modified(|is_cut_off| !std::mem::replace(is_cut_off, true)) {
            warn!(database = %self.target, %error, "cannot use the database; requests wait for it");
        }
    }

    pub async fn close(self) {
        for connection in self.connection.into_iter().chain(self.flusher) {
            connection.close().await;
        }
    }
}
