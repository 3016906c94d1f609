//! `coracle install`

use std::io::Write;

use anyhow::{Context, Result, anyhow};
use clap::{Arg, ArgMatches, Command};
use coracle_admin::install::{self, Options};
use coracle_config::{Environment, Given};
use coracle_service::Role;

pub fn command() -> Command {
    let words = Arg::new("words")
        .value_name("[server|agent] FLAG")
        .num_args(0..)
        .allow_hyphen_values(true)
        .trailing_var_arg(true);
    Command::new("install").about("Install this binary as a service, and start it, as install.sh does").arg(words)
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let environment = Environment::load();
    let options = Options::load(&environment).map_err(|message| anyhow!(message))?;
    let mut words =
        shlex::split(&options.exec).context("INSTALL_CORACLE_EXEC has a quote that is not closed; close it")?;
    words.extend(matches.get_many::<String>("words").into_iter().flatten().cloned());
    let role =
        [Role::Server, Role::Agent].into_iter().find(|role| words.first().is_some_and(|word| word == role.name()));
    let flags = Command::new("coracle install").no_binary_name(true).args(coracle_config::server_flags());
    let given = Given::from_matches(&flags.get_matches_from(&words[usize::from(role.is_some())..]));
    coracle_host::privileges::use_usual_umask();
    crate::lifetime::run_reporting(async {
        let advice = install::run(&options, role, &given, &environment).await?;
        Ok(write!(std::io::stdout(), "{advice}")?)
    })
}
