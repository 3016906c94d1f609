//! Time, as a value that pure code is handed.

use std::time::{SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

/// One moment on both clocks. Leases run on the monotonic one; the wall clock only carries them over a restart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub instant: Instant,
    pub unix_millis: i64,
}

impl Now {
    pub fn read() -> Self {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { instant: Instant::now(), unix_millis: i64::try_from(since_epoch.as_millis()).unwrap_or(i64::MAX) }
    }
}
