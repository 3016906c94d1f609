//! Scheduled snapshots.

use std::convert::Infallible;
use std::time::Duration;

use coracle_config::{Schedule, SnapshotSettings};
use coracle_workflow::Report;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::{Shelves, Source};

/// The wall clock may be set meanwhile.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);

fn plan_next(schedule: &Schedule, after: Timestamp) -> Option<Timestamp> {
    match schedule {
        Schedule::Every(span) => after.checked_add(*span).ok(),
        Schedule::Cron(cron) => {
            Some(cron.find_next_occurrence(&after.to_zoned_datetime(TimeZone::UTC), false).ok()?.timestamp())
        }
    }
}

/// Runs until it is dropped. A snapshot that fails is reported, and costs none of the older ones.
pub async fn keep_taking(settings: SnapshotSettings, source: Source) -> Infallible {
    let shelves = Shelves::new(&settings);
    let next = || plan_next(settings.schedule.as_ref()?, Timestamp::now());
    while let Some(mut due) = next() {
        while let Ok(left) = Duration::try_from(due.duration_since(Timestamp::now())) {
            sleep(left.min(LONGEST_SLEEP)).await;
            due = due.min(next().unwrap_or(due));
        }
        match shelves.save(&source, &settings.name).await {
            Ok(name) => info!(name, "saved a snapshot"),
            Err(error) => warn!(error = %Report(&error), "cannot save the scheduled snapshot"),
        }
        // Also after a failed upload, or the disk would fill up.
        if let Err(error) = shelves.prune(&settings.name).await {
            warn!(error = %Report(&error), "cannot delete old snapshots");
        }
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cron_is_read_in_utc_and_never_gives_the_same_moment_twice() {
        let schedule = Schedule::Cron(Box::new("0 */12 * * *".parse().unwrap()));
        let next = |text: &str| plan_next(&schedule, text.parse().unwrap()).unwrap().to_string();
        assert_eq!(next("2026-01-01T11:59:59Z"), "2026-01-01T12:00:00Z");
        assert_eq!(next("2026-01-01T12:00:00.001Z"), "2026-01-02T00:00:00Z");
    }
}
