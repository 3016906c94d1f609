//! A private copy of the index with the entries that changed it. Dropping it undoes everything.

use bytes::Bytes;

use crate::clock::Now;
use crate::index::{Index, MIN_CHANGE_WEIGHT};
use crate::record::{Entry, Record, RowRef, Seq};
use crate::{Error, KeyRange, KeyValue, LeaseId, LeaseResponse, Options, Revision};

const MIN_TTL: i64 = 2;
const MAX_TTL: i64 = 9_000_000_000;
/// One commit stops revoking further expired leases once it has this many entries.
const EXPIRY_ENTRIES: usize = 2048;
/// A smaller budget could be exceeded by the very write that announces a compaction.
const MIN_HISTORY_BYTES: u64 = 8 * MIN_CHANGE_WEIGHT;

pub(crate) struct Draft {
    index: Index,
    entries: Vec<Entry>,
    now: Now,
}

impl Draft {
    pub fn new(base: &Index, now: Now) -> Self {
        Self { index: base.clone(), entries: Vec::new(), now }
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn into_parts(self) -> (Index, Vec<Entry>) {
        (self.index, self.entries)
    }

    /// The version at `seq`, if this draft put it.
    pub fn unwritten(&self, seq: Seq) -> Option<KeyValue> {
        let offset = usize::try_from(seq - self.entries.first()?.seq).ok()?;
        self.entries.get(offset)?.key_value()
    }

    fn append(&mut self, revision: Revision, record: Record) {
        let entry = Entry { seq: self.index.seq() + 1, revision, record };
        self.index.apply(&entry, self.now);
        self.entries.push(entry);
    }

    /// Returns the row that was replaced.
    pub fn put(&mut self, revision: Revision, key: Bytes, value: Bytes, lease: LeaseId) -> Option<RowRef> {
        let prev = self.index.get(&key).copied();
        let (create_revision, version) = prev.map_or((revision, 1), |prev| (prev.create_revision, prev.version + 1));
        self.append(revision, Record::Put { key, create_revision, version, lease, value_len: value.len(), value });
        prev?.row()
    }

    /// Returns the rows that were deleted.
    pub fn delete(&mut self, revision: Revision, range: &KeyRange) -> Vec<RowRef> {
        let doomed = self.index.range(range, self.index.revision());
        let (keys, rows): (Vec<_>, Vec<_>) = doomed.map(|found| (Bytes::copy_from_slice(found.key), found.row)).unzip();
        for key in keys {
            self.append(revision, Record::Delete { key });
        }
        rows
    }

    pub fn grant(&mut self, id: LeaseId, ttl: i64) -> Result<LeaseResponse, Error> {
        if ttl > MAX_TTL {
            return Err(Error::LeaseTtlTooLarge);
        }
        if self.index.leases().get(id).is_some() {
            return Err(Error::LeaseExists);
        }
        Ok(self.start_lease(id, ttl.max(MIN_TTL)))
    }

    pub fn renew(&mut self, id: LeaseId) -> Result<LeaseResponse, Error> {
        Ok(self.start_lease(id, self.index.leases().get(id).ok_or(Error::LeaseNotFound)?.ttl))
    }

    fn start_lease(&mut self, id: LeaseId, ttl: i64) -> LeaseResponse {
        let revision = self.index.revision();
        let expires_at = self.now.unix_millis.saturating_add(ttl.saturating_mul(1000));
        self.append(revision, Record::Lease { id, ttl, expires_at });
        LeaseResponse { revision, id, ttl }
    }

    pub fn revoke(&mut self, id: LeaseId) -> Result<Revision, Error> {
        self.index.leases().get(id).ok_or(Error::LeaseNotFound)?;
        self.end_lease(id);
        Ok(self.index.revision())
    }

    /// Deletes the lease's keys in one revision, and takes none if it has no keys.
    fn end_lease(&mut self, id: LeaseId) {
        let next = self.index.revision() + 1;
        let keys: Vec<_> = self.index.leases().keys(id).map(|key| Bytes::copy_from_slice(key)).collect();
        for key in keys {
            self.append(next, Record::Delete { key });
        }
        self.append(self.index.revision(), Record::Revoke { id });
    }

    pub fn compact(&mut self, to: Revision) -> Result<Revision, Error> {
        if to <= self.index.compact_revision() {
            return Err(Error::Compacted);
        }
        if to > self.index.revision() {
            return Err(Error::FutureRevision);
        }
        self.append(self.index.revision(), Record::Compact { to });
        Ok(self.index.revision())
    }

    pub fn jump(&mut self, to: Revision) -> Result<Revision, Error> {
        if to <= self.index.revision() {
            return Err(Error::Compacted);
        }
        self.append(to, Record::Compact { to });
        Ok(to)
    }

    /// Revokes leases that are past their deadline.
    pub fn expire_leases(&mut self) {
        while let Some((deadline, id)) = self.index.leases().next_deadline()
            && deadline <= self.now.instant
            && self.entries.len() < EXPIRY_ENTRIES
        {
            self.end_lease(id);
        }
    }

    /// Compacts if the history is over its budget, and returns the revision that it compacted to.
    pub fn enforce_history_budget(&mut self, options: &Options) -> Option<Revision> {
        let to = self.index.plan_compaction(options.history_bytes.max(MIN_HISTORY_BYTES))?;
        if let Some(marker) = &options.compaction_marker
            && let Some(lease) = self.index.get(marker).map(|head| head.lease)
        {
            self.put(self.index.revision() + 1, marker.clone(), to.to_string().into(), lease);
        }
        self.append(self.index.revision(), Record::Compact { to });
        Some(to)
    }

    /// See [`Index::collect`].
    pub fn collect(&mut self, limit: usize, litter_margin: Seq) -> Vec<Seq> {
        self.index.collect(limit, litter_margin)
    }
}
