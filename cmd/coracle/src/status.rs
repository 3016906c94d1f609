//! `coracle status`

use std::io::{self, Write};

use anyhow::Result;
use clap::{ArgMatches, Command};
use coracle_cluster::status::Status;
use coracle_config::{Layout, SnapshotSettings};

use crate::output::{self, timestamp};
use crate::settings::Context;

pub fn command() -> Command {
    Command::new("status")
        .about("Show how this machine's server or agent is")
        .arg(output::flag())
        .args(coracle_config::data_dir_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let Context { given, environment, .. } = Context::of(matches);
    let (layout, snapshots) = (Layout::load(&given, &environment)?, SnapshotSettings::load(&given, &environment)?);
    crate::lifetime::run_command(async {
        let status = coracle_cluster::status::load(&layout, &snapshots).await?;
        output::print(matches, &status, || print(&status))?;
        if status.problems.is_empty() {
            Ok(())
        } else {
            Err(format!("this {} is not healthy; see the problems above", status.role).into())
        }
    })
}

fn print(status: &Status) -> io::Result<()> {
    let row = |label: &str, text: String| writeln!(io::stdout(), "{label:<25}{text}");
    row(status.role, Vec::from_iter([status.state].into_iter().chain(status.release.as_deref())).join(", "))?;
    for component in &status.components {
        let state = component.pid.map_or_else(|| "down".to_owned(), |pid| format!("running as process {pid}"));
        let exits = if component.exits > 0 { format!(", restarts: {}", component.exits) } else { String::new() };
        row(&component.name, state + &exits)?;
    }
    row("API", if status.api_is_ready { "ready" } else { "not ready" }.into())?;
    if let Some(datastore) = &status.datastore {
        let size = datastore.usage.iter().map(|usage| {
            format!(
                ", {} KiB ({} KiB in use), revision {}",
                usage.size_bytes >> 10,
                usage.used_bytes >> 10,
                usage.revision
            )
        });
        row(
            "datastore",
            format!("{}{}", if datastore.is_healthy { "healthy" } else { "not healthy" }, size.collect::<String>()),
        )?;
        let newest = status.last_snapshot.as_ref().map(|found| format!("{}, {}", found.name, timestamp(found.created)));
        row("last snapshot", newest.unwrap_or_else(|| "none".into()))?;
    }
    for member in &status.members {
        let (role, state) =
            (if member.is_learner { "learner" } else { "voter" }, if member.is_well { "well" } else { "unwell" });
        row("member", format!("{}, {}, {role}, {state}", member.node, member.address))?;
    }
    if let Some(first) = status.certificates.first() {
        row("certificates", format!("{}; the first ends at {}", status.certificates.len(), timestamp(first.expires)))?;
    }
    status.problems.iter().try_for_each(|problem| row("problem", problem.clone()))
}
