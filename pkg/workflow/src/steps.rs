//! Runs and records steps.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, interval_at};
use tracing::{debug, info};

use crate::history::Journal;
use crate::{Cause, Outcome, Report};

/// How often a long step says that it is still at work.
const REMINDER: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("{step} failed")]
pub struct StepError {
    pub step: &'static str,
    pub source: Cause,
}

/// The job, and the steps that the running code is inside.
#[derive(Clone)]
struct Place {
    journal: Arc<Journal>,
    path: Vec<&'static str>,
}

tokio::task_local! {
    static PLACE: Place;
}

impl Place {
    /// Outside a job, steps are recorded nowhere.
    fn below(name: &'static str) -> Self {
        let mut place = PLACE.try_get().unwrap_or_else(|_| Self { journal: Journal::new().into(), path: Vec::new() });
        place.path.push(name);
        place
    }

    async fn run<T>(self, work: impl Future<Output = Result<T, Cause>>) -> Result<T, Cause> {
        self.journal.record(&self.path, Outcome::Started);
        let result = PLACE.scope(self.clone(), work).await;
        let outcome =
            result.as_ref().map_or_else(|error| Outcome::Failed(Report(&**error).to_string()), |_| Outcome::Done);
        self.journal.record(&self.path, outcome);
        result
    }
}

/// Runs a job, whose records stay in memory until [`keep_history_in`].
pub async fn job<T, E: Into<Cause>>(name: &'static str, work: impl Future<Output = Result<T, E>>) -> Result<T, Cause> {
    Place { journal: Journal::new().into(), path: vec![name] }.run(async { work.await.map_err(Into::into) }).await
}

/// Like [`job`]. `watcher` hears of the start and the end of the job and of each step, with the path down to it.
pub async fn watched_job<T>(
    name: &'static str,
    watcher: impl Fn(&[&str], &Outcome) + Send + Sync + 'static,
    work: impl Future<Output = Result<T, Cause>>,
) -> Result<T, Cause> {
    let mut journal = Journal::new();
    journal.watcher = Some(Box::new(watcher));
    Place { journal: journal.into(), path: vec![name] }.run(work).await
}

/// Writes the current job's records to this file, those so far and each later one.
pub fn keep_history_in(file: PathBuf) {
    let _ = PLACE.try_with(|place| place.journal.open(file));
}

/// Says that a step is not needed.
pub fn skip(name: &'static str, reason: &str) {
    info!("not {name}: {reason}");
    let place = Place::below(name);
    place.journal.record(&place.path, Outcome::Skipped(reason.to_owned()));
}

/// Runs one step. `name` is a phrase such as "checking the datastore". Cancelling cancels `work`.
pub fn step<T, E: Into<Cause>>(
    name: &'static str,
    work: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<T, StepError>> {
    // On the heap, so that a job's size is not the sum of its steps'.
    let work = Box::pin(work);
    async move {
        info!("{name}");
        let started = Instant::now();
        let mut reminders = interval_at(started + REMINDER, REMINDER);
        let mut work = std::pin::pin!(Place::below(name).run(async { work.await.map_err(Into::into) }));
        loop {
            tokio::select! {
                result = &mut work => {
                    debug!(step = name, took = ?started.elapsed(), "step ended");
                    return result.map_err(|source| StepError { step: name, source });
                }
                _ = reminders.tick() => info!(seconds = started.elapsed().as_secs(), "still {name}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load_history;

    #[tokio::test]
    async fn each_step_is_on_record_before_it_runs_and_an_error_names_its_path() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("logs/history");
        let show = || {
            load_history(&file)
                .unwrap()
                .iter()
                .map(|e| format!("{} {:?}", e.path.join("/"), e.outcome))
                .collect::<Vec<_>>()
        };
        let baking = async {
            skip("shopping", "all is there");
            assert!(!file.exists());
            keep_history_in(file.clone());
            let sifting = step("sifting", async {
                assert_eq!(show().last().unwrap(), "baking/mixing/sifting Started");
                Err::<(), _>("no flour")
            });
            step("mixing", sifting).await
        };
        let error = job("baking", baking).await.unwrap_err();
        assert_eq!(Report(&*error).to_string(), "mixing failed: sifting failed: no flour");
        assert_eq!(
            show()[1..],
            [
                r#"baking/shopping Skipped("all is there")"#,
                r#"baking/mixing Failed("sifting failed: no flour")"#,
                r#"baking/mixing/sifting Failed("no flour")"#
            ]
        );
    }
}
