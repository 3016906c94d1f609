//! Named steps: each one is announced in the log, and named in its error.
//!
//! Invariant: this crate does not know what a step does.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use tokio::time::{Instant, interval_at};
use tracing::{debug, info};

/// How often a long step says that it is still at work.
const REMINDER: Duration = Duration::from_secs(30);

pub type Cause = Box<dyn Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[error("{step} failed")]
pub struct StepError {
    pub step: &'static str,
    pub source: Cause,
}

/// Runs one step. `name` is a phrase such as "checking the datastore". Cancelling cancels `work`.
pub async fn step<T, E: Into<Cause>>(
    name: &'static str,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, StepError> {
    info!("{name}");
    let started = Instant::now();
    let mut reminders = interval_at(started + REMINDER, REMINDER);
    let mut work = std::pin::pin!(work);
    loop {
        tokio::select! {
            result = &mut work => {
                debug!(step = name, took = ?started.elapsed(), "step ended");
                return result.map_err(|cause| StepError { step: name, source: cause.into() });
            }
            _ = reminders.tick() => info!(seconds = started.elapsed().as_secs(), "still {name}"),
        }
    }
}

/// Shows an error with its causes, on one line.
pub struct Report<'a>(pub &'a dyn Error);

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.0.to_string();
        for cause in std::iter::successors(self.0.source(), |&error| error.source()).map(ToString::to_string) {
            // Some libraries repeat the cause in their own message.
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        f.write_str(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_error_names_its_step_and_then_its_cause() {
        let error = step("mixing", async { Err::<(), _>("no flour") }).await.unwrap_err();
        assert_eq!(Report(&error).to_string(), "mixing failed: no flour");
    }
}
