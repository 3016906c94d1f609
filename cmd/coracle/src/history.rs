//! `coracle history`

use anyhow::Result;
use clap::{ArgMatches, Command};
use coracle_config::Layout;
use coracle_workflow::Outcome;

use crate::settings::Context;

pub fn command() -> Command {
    Command::new("history")
        .about("List the steps of this machine's starts and resets")
        .args(coracle_config::data_dir_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let Context { given, environment, .. } = Context::of(matches);
    let layout = Layout::load(&given, &environment)?;
    let rows = coracle_workflow::load_history(&layout.history())?.into_iter().map(|entry| {
        let outcome = match entry.outcome {
            Outcome::Started => "unfinished".to_owned(),
            Outcome::Done => "done".to_owned(),
            Outcome::Failed(reason) => format!("failed: {reason}"),
            Outcome::Skipped(reason) => format!("skipped: {reason}"),
        };
        let step = "  ".repeat(entry.path.len().saturating_sub(1)) + entry.path.last().map_or("", String::as_str);
        let took = entry.took.map(|took| format!("{:.1}s", took.as_secs_f64())).unwrap_or_default();
        [humantime::format_rfc3339_seconds(entry.started).to_string(), took, step, outcome]
    });
    Ok(crate::table::print(["STARTED", "TOOK", "STEP", "OUTCOME"], rows)?)
}
