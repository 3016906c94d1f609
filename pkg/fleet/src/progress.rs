//! A line for each host, which follows the events of its job.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use coracle_workflow::{Cause, Outcome, Report, watched_job};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

const TICK: Duration = Duration::from_millis(150);

/// Without a terminal, each step is a plain line.
#[derive(Default)]
pub struct Board {
    all: MultiProgress,
    lines: Mutex<BTreeMap<String, ProgressBar>>,
}

fn print(text: &str) {
    // A closed pipe must not stop a change half way.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

impl Board {
    pub fn say(&self, text: &str) {
        self.all.suspend(|| print(text));
    }

    fn line(&self, host: &str) -> ProgressBar {
        let mut lines = self.lines.lock().unwrap_or_else(PoisonError::into_inner);
        lines
            .entry(host.to_owned())
            .or_insert_with(|| self.all.add(ProgressBar::new_spinner()).with_prefix(host.to_owned()))
            .clone()
    }

    /// Runs one job on a host, for at most `limit`. The error names the host, the step and its cause.
    pub async fn job<T>(
        &self,
        host: &str,
        title: &'static str,
        limit: Duration,
        work: impl Future<Output = Result<T, Cause>>,
    ) -> Result<T, String> {
        let (line, is_plain) = (self.line(host), self.all.is_hidden());
        let watcher = move |path: &[&str], outcome: &Outcome| match outcome {
            Outcome::Started if is_plain => print(&format!("{}: {}", line.prefix(), path.join(": "))),
            Outcome::Started => {
                line.set_style(style("{spinner} {prefix:20} {wide_msg}"));
                line.set_message(path.join(": "));
                line.enable_steady_tick(TICK);
            }
            _ if is_plain || path.len() > 1 => {}
            _ => {
                line.disable_steady_tick();
                line.set_style(style("  {prefix:20} {wide_msg}"));
                line.set_message(format!("{title}: {}", if *outcome == Outcome::Done { "done" } else { "failed" }));
            }
        };
        let late = || format!("it took over {} s; see `coracle history` there, or raise --timeout", limit.as_secs());
        let bounded = async { tokio::time::timeout(limit, Box::pin(work)).await.map_err(|_| late())? };
        watched_job(title, watcher, bounded)
            .await
            .map_err(|error| format!("{host}: {title} failed: {}", Report(&*error)))
    }

    /// Leaves the lines as they are, and the cursor below them.
    pub fn finish(&self) {
        let lines = std::mem::take(&mut *self.lines.lock().unwrap_or_else(PoisonError::into_inner));
        lines.values().for_each(ProgressBar::abandon);
        if !lines.is_empty() && !self.all.is_hidden() {
            drop(lines);
            print("");
        }
    }
}
