//! Bounded waits.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

const PAUSE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));
const ATTEMPT: Duration = Duration::from_secs(30);
/// A shorter wait is not worth a word.
const QUIET: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
#[error("waited {} s for {what}: {reason}", waited.as_secs())]
pub struct TimedOut {
    what: &'static str,
    waited: Duration,
    reason: String,
}

/// Tries until `attempt` succeeds. Its error says why it has not, and what the user can do.
pub async fn wait_for<T, F: Future<Output = Result<T, String>>>(
    what: &'static str,
    limit: Duration,
    attempt: impl Fn() -> F,
) -> Result<T, TimedOut> {
    let (started, mut told) = (Instant::now(), String::new());
    loop {
        let reason = match timeout(ATTEMPT, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(reason)) => reason,
            Err(_) => "there was no answer; check the network".to_owned(),
        };
        if started.elapsed() >= limit {
            return Err(TimedOut { what, waited: limit, reason });
        }
        if started.elapsed() >= QUIET && reason != told {
            warn!("waiting for {what}: {reason}");
            told = reason;
        }
        sleep((started.elapsed() / 10).clamp(PAUSE.0, PAUSE.1)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_says_what_timed_out_and_why() {
        let waited = wait_for("the bread", Duration::from_secs(60), || async { Err::<(), _>("it is raw".into()) });
        assert_eq!(waited.await.unwrap_err().to_string(), "waited 60 s for the bread: it is raw");
    }
}
