//! `coracle upgrade`

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgMatches, Command};
use coracle_admin::upgrade::{self, Outcome, Request};
use coracle_config::{Layout, SnapshotSettings};

use crate::settings::Context;

pub fn command() -> Command {
    let from = Arg::new("from")
        .long("from")
        .value_name("URL|FILE")
        .required(true)
        .env("CORACLE_UPGRADE_FROM")
        .hide_env_values(true);
    let checksum = Arg::new("sha256").long("sha256").help("The binary's checksum [default: from the file beside it]");
    let limit = Arg::new("timeout").long("timeout").default_value("10m").value_parser(coracle_config::duration);
    Command::new("upgrade")
        .about("Upgrade the running server or agent, and roll back if that fails; pods keep running")
        .args([
            from.help("A release's folder, or a binary"),
            checksum,
            limit.help("How long the new release may take to be healthy"),
        ])
        .args(coracle_config::data_dir_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let Context { given, environment, .. } = Context::of(matches);
    let (layout, snapshots) = (Layout::load(&given, &environment)?, SnapshotSettings::load(&given, &environment)?);
    let text = |name| matches.get_one::<String>(name).map(String::as_str);
    let limit = *matches.get_one::<Duration>("timeout").expect("it has a default");
    crate::lifetime::run_reporting(async {
        let request = Request { from: text("from").expect("clap requires it"), checksum: text("sha256"), limit };
        Ok(match upgrade::run(&layout, &snapshots, request).await? {
            Outcome::Upgraded(release) => writeln!(std::io::stdout(), "Upgraded to {release}."),
            Outcome::AlreadyRuns(release) => writeln!(std::io::stdout(), "That binary, {release}, runs already."),
        }?)
    })
}
