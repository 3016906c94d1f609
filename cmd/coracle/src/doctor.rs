//! `coracle doctor`

use std::io::{self, Write};

use anyhow::Result;
use clap::{ArgMatches, Command};
use coracle_admin::doctor::{Finding, Verdict, examine};

use crate::output;
use crate::settings::Context;

pub fn command() -> Command {
    let command =
        Command::new("doctor").visible_alias("check-config").about("Look for what keeps a node from working here");
    command.arg(output::flag()).args(coracle_config::data_dir_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let Context { given, environment, service } = Context::of(matches);
    crate::lifetime::run_command(async {
        let findings = examine(service.map(|service| service.role), &given, &environment).await;
        output::print(matches, &findings, || findings.iter().try_for_each(print))?;
        let is_sound = findings.iter().all(|finding| finding.verdict != Verdict::Failure);
        if is_sound { Ok(()) } else { Err("a check has failed; apply its fix".into()) }
    })
}

fn print(Finding { check, verdict, detail, fix }: &Finding) -> io::Result<()> {
    writeln!(io::stdout(), "{:<9}{check:<14}{detail}", format!("{verdict:?}").to_lowercase())?;
    fix.iter().try_for_each(|fix| writeln!(io::stdout(), "{:23}fix: {fix}", ""))
}
