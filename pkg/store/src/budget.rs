//! Bounds the memory that requests take together.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::Error;

/// How long a request waits for room.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);

/// A number of bytes that requests borrow, first come first served.
pub(crate) struct Budget {
    bytes: u32,
    free: Arc<Semaphore>,
}

impl Budget {
    pub fn new(bytes: u32) -> Self {
        // The upper bound is what a semaphore can count on a 32-bit machine.
        let bytes = bytes.clamp(1, 1 << 28);
        Self { bytes, free: Arc::new(Semaphore::new(bytes as usize)) }
    }

    /// A request that is larger than the budget takes all of it.
    pub async fn borrow(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Error> {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).min(self.bytes);
        let permit = timeout(ADMISSION_TIMEOUT, Arc::clone(&self.free).acquire_many_owned(bytes)).await;
        permit.map_err(|_| Error::Overloaded)?.map_err(|_| Error::Stopped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_budget_makes_callers_wait_and_then_refuses_them() {
        let budget = Budget::new(100);
        let oversized = budget.borrow(5000).await.unwrap();
        assert!(matches!(budget.borrow(1).await, Err(Error::Overloaded)));
        let (waiting, ()) = tokio::join!(budget.borrow(100), async { drop(oversized) });
        assert_eq!(waiting.unwrap().num_permits(), 100);
    }
}
