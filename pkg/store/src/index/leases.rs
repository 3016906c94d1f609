//! The leases, their deadlines and their keys.

use std::time::Duration;

use tokio::time::Instant;

use super::Key;
use super::tree::{Tree, Weighted};
use crate::LeaseId;
use crate::clock::Now;
use crate::record::Seq;

/// After a restart, a lease lasts at least this long, or its TTL if that is shorter, so that its holder can renew it.
pub(crate) const RESTART_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Lease {
    /// The row that granted or last renewed it.
    pub seq: Seq,
    pub ttl: i64,
    pub deadline: Instant,
}

impl Weighted for Lease {}

impl Lease {
    /// The wall clock may have jumped since `expires_at` was stored, so it cannot stretch a lease beyond its TTL.
    pub fn new(seq: Seq, ttl: i64, expires_at: i64, now: Now) -> Self {
        let stored = Duration::from_millis(u64::try_from(expires_at.saturating_sub(now.unix_millis)).unwrap_or(0));
        let remaining = stored.max(RESTART_GRACE).min(Duration::from_secs(ttl.unsigned_abs()));
        Self { seq, ttl, deadline: now.instant + remaining }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Leases {
    by_id: Tree<LeaseId, Lease>,
    by_deadline: Tree<(Instant, LeaseId), ()>,
    attached: Tree<(LeaseId, Key), ()>,
}

impl Leases {
    pub fn get(&self, id: LeaseId) -> Option<Lease> {
        self.by_id.get(&id).copied()
    }

    /// Each lease with its deadline, soonest first.
    pub fn deadlines(&self) -> impl Iterator<Item = (Instant, LeaseId)> {
        self.by_deadline.iter().map(|(entry, ())| *entry)
    }

    pub fn next_deadline(&self) -> Option<(Instant, LeaseId)> {
        self.by_deadline.first().map(|(entry, ())| *entry)
    }

    /// The keys of a lease, in order.
    pub fn keys(&self, id: LeaseId) -> impl Iterator<Item = &Key> {
        self.attached
            .iter_from(|(lease, _)| *lease < id)
            .map_while(move |((lease, key), ())| (*lease == id).then_some(key))
    }

    /// Stores or removes a lease, and returns the row that this makes obsolete.
    pub(super) fn set(&mut self, id: LeaseId, lease: Option<Lease>) -> Option<Seq> {
        let old = self.get(id);
        if let Some(old) = old {
            self.by_deadline.remove(&(old.deadline, id));
        }
        match lease {
            Some(lease) => {
                self.by_id.insert(id, lease);
                self.by_deadline.insert((lease.deadline, id), ());
            }
            None => self.by_id.remove(&id),
        }
        old.map(|old| old.seq)
    }

    /// `to` need not be known yet: in a replay, a lease's last renewal can come after its keys.
    pub(super) fn move_key(&mut self, key: &Key, from: LeaseId, to: LeaseId) {
        if from != to && from != 0 {
            self.attached.remove(&(from, key.clone()));
        }
        if from != to && to != 0 {
            self.attached.insert((to, key.clone()), ());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_deadline_is_held_between_the_grace_and_the_ttl() {
        let now = Now { instant: Instant::now(), unix_millis: 1_000_000 };
        let remaining = |ttl, expires_at| (Lease::new(1, ttl, expires_at, now).deadline - now.instant).as_secs();
        assert_eq!(remaining(60, 1_025_000), 25);
        assert_eq!(remaining(60, 9_000_000), 60, "the clock went back");
        assert_eq!(remaining(60, 0), 10, "the deadline has passed");
        assert_eq!(remaining(3, 0), 3);
    }
}
