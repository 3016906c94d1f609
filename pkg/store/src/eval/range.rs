//! Range reads.

use std::cmp::Ordering;

use bytes::Bytes;

use crate::index::{Found, Index};
use crate::record::RowRef;
use crate::rows::Loaded;
use crate::{Error, KeyValue, Range, RangeResponse, Revision, SortOrder, SortTarget};

/// The candidates for a range's answer, before their values are loaded.
pub(crate) struct RangePlan {
    request: Range,
    revision: Revision,
    count: u64,
    hits: Vec<Hit>,
}

enum Hit {
    /// The index knew all that was asked for.
    Known(Box<KeyValue>),
    Stored(RowRef),
}

impl RangePlan {
    pub fn new(index: &Index, request: &Range) -> Result<Self, Error> {
        Ok(Self::at(index, request, index.readable(request.revision)?))
    }

    /// Plans at a revision that is known to be readable.
    pub fn at(index: &Index, request: &Range, revision: Revision) -> Self {
        let wanted = match request.limit {
            _ if request.count_only => 0,
            _ if request.is_sorted() || request.is_filtered() => usize::MAX,
            0 => usize::MAX,
            // The extra key shows whether there are more.
            limit => limit.saturating_add(1),
        };
        let mut plan = Self::of(request, index.revision(), index.range(&request.keys, revision).take(wanted));
        if plan.hits.len() == wanted {
            plan.count = index.count(&request.keys, revision);
            // Where neither order nor filter can promote the extra key, it is not worth loading.
            if request.sort_target == SortTarget::Key && wanted > 0 {
                plan.hits.pop();
            }
        }
        plan
    }

    /// Plans an answer from exactly these keys.
    pub fn of<'a>(request: &Range, revision: Revision, found: impl Iterator<Item = Found<'a>>) -> Self {
        let needs_values = needs_values(request);
        let hit = |found: Found<'_>| match found.head {
            Some(head) if !needs_values => Hit::Known(Box::new(head.without_value(found.key))),
            _ => Hit::Stored(found.row),
        };
        let hits: Vec<_> = found.map(hit).collect();
        Self { request: request.clone(), revision, count: hits.len() as u64, hits }
    }

    pub fn rows(&self) -> impl Iterator<Item = RowRef> {
        self.hits.iter().filter_map(|hit| match hit {
            Hit::Known(_) => None,
            Hit::Stored(row) => Some(*row),
        })
    }

    pub fn finish(self, loaded: &Loaded) -> RangeResponse {
        let Self { request, revision, count, hits } = self;
        let cut_short = !request.count_only && count > hits.len() as u64;
        let kvs = hits.into_iter().map(|hit| match hit {
            Hit::Known(kv) => *kv,
            Hit::Stored(row) => loaded.get(row).clone(),
        });
        let mut kvs: Vec<_> = kvs
            .filter(|kv| request.mod_revisions.admit(kv.mod_revision))
            .filter(|kv| request.create_revisions.admit(kv.create_revision))
            .collect();
        match (request.sort_target, request.sort_order) {
            (target, SortOrder::Descend) => kvs.sort_by(|a, b| order(target, b, a)),
            (SortTarget::Key, _) => {}
            (target, _) => kvs.sort_by(|a, b| order(target, a, b)),
        }
        let over_limit = request.limit > 0 && kvs.len() > request.limit;
        if over_limit {
            kvs.truncate(request.limit);
        }
        if request.keys_only {
            for kv in &mut kvs {
                kv.value = Bytes::new();
                // etcd answers such a request from an index that does not know leases.
                if !needs_values(&request) {
                    kv.lease = 0;
                }
            }
        }
        RangeResponse { revision, kvs, more: cut_short || over_limit, count }
    }
}

fn needs_values(request: &Range) -> bool {
    !request.keys_only || request.sort_target == SortTarget::Value
}

fn order(target: SortTarget, a: &KeyValue, b: &KeyValue) -> Ordering {
    match target {
        SortTarget::Key => a.key.cmp(&b.key),
        SortTarget::Version => a.version.cmp(&b.version),
        SortTarget::CreateRevision => a.create_revision.cmp(&b.create_revision),
        SortTarget::ModRevision => a.mod_revision.cmp(&b.mod_revision),
        SortTarget::Value => a.value.cmp(&b.value),
    }
}
