//! The limits that a caller can choose.

use std::time::Duration;

use bytes::Bytes;

/// Settings of a store. The defaults suit a machine with 512 MiB of memory.
#[derive(Clone, Debug)]
pub struct Options {
    /// Memory for recently written and recently read values.
    pub cache_bytes: usize,
    /// Writes that may wait for a commit. Further callers wait for room, then fail with `Overloaded`.
    pub write_queue_bytes: u32,
    /// Values that reads may load at the same time. A larger read runs alone.
    pub read_bytes: u32,
    /// History beyond this is compacted even if no client asks. A change counts as the size of the key and value
    /// that it replaced, and as 2 KiB at least, so this bounds the index too.
    pub history_bytes: u64,
    /// If this key exists, a compaction that the store starts by itself writes its revision there, in decimal.
    /// The default is the key through which the API server learns of compactions.
    pub compaction_marker: Option<Bytes>,
    /// How often an idle watch that asked for it is told the current revision.
    pub progress_interval: Duration,
    /// How long opening waits for a database server that is down.
    pub connect_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cache_bytes: 4 << 20,
            write_queue_bytes: 8 << 20,
            read_bytes: 32 << 20,
            history_bytes: 1 << 30,
            compaction_marker: Some(Bytes::from_static(b"compact_rev_key")),
            progress_interval: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(60),
        }
    }
}
