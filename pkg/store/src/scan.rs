//! Reads a range in chunks, so that its size does not decide the memory that it takes.

use std::sync::Arc;

use bytes::Bytes;

use crate::eval::RangePlan;
use crate::index::Index;
use crate::shared::Shared;
use crate::{Error, KeyValue, Range, RangeResponse, Revision};

/// A chunk ends with the key that takes it past this size.
const CHUNK_BYTES: usize = 512 << 10;
/// What a key costs in a chunk beyond its bytes.
const KEY_OVERHEAD: usize = 128;

#[derive(Debug)]
pub enum Chunk {
    Part(Vec<KeyValue>),
    /// The last keys, with the revision, `more` and `count` of the whole read.
    Last(RangeResponse),
}

/// A read in progress, at one revision and in key order.
///
/// It holds no snapshot between chunks. If a compaction passes its revision, the next chunk fails with `Compacted`.
pub struct Scan {
    shared: Arc<Shared>,
    /// What is left to read.
    rest: Range,
    /// The current revision when the read began.
    revision: Revision,
    count: u64,
    /// The keys still to be returned.
    due: u64,
    more: bool,
    finished: bool,
}

impl Scan {
    pub(crate) async fn new(shared: Arc<Shared>, request: Range) -> Result<Self, Error> {
        let index = shared.snapshot().await?;
        let at = index.readable(request.revision)?;
        let count = index.count(&request.keys, at);
        let due = match request.limit {
            _ if request.count_only => 0,
            0 => count,
            limit => count.min(limit as u64),
        };
        let more = !request.count_only && due < count;
        let rest = Range { revision: at, keys_only: request.keys_only, ..Range::new(request.keys) };
        Ok(Self { shared, rest, revision: index.revision(), count, due, more, finished: false })
    }

    /// The next chunk, or `None` after the last one or an error. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Result<Chunk, Error>> {
        if self.finished {
            return None;
        }
        let kvs = self.shared.read_known(|index| self.read(index)).await;
        let chunk = kvs.map(|kvs| {
            self.due -= kvs.len() as u64;
            match kvs.last() {
                Some(last) if self.due > 0 => {
                    self.rest.keys.start = Bytes::from([&last.key[..], &[0]].concat());
                    Chunk::Part(kvs)
                }
                _ => Chunk::Last(RangeResponse { revision: self.revision, kvs, more: self.more, count: self.count }),
            }
        });
        self.finished = !matches!(chunk, Ok(Chunk::Part(_)));
        Some(chunk)
    }

    async fn read(&self, index: Arc<Index>) -> Result<Vec<KeyValue>, Error> {
        let mut bytes = 0;
        let due = usize::try_from(self.due).unwrap_or(usize::MAX);
        let found = index.range(&self.rest.keys, index.readable(self.rest.revision)?).take(due).take_while(|found| {
            let has_room = bytes < CHUNK_BYTES;
            bytes += KEY_OVERHEAD + if self.rest.keys_only { found.key.len() } else { found.row.size };
            has_room
        });
        let plan = RangePlan::of(&self.rest, self.revision, found);
        let loaded = self.shared.rows.load(&plan.rows().collect::<Vec<_>>()).await?;
        Ok(plan.finish(&loaded).kvs)
    }
}
