//! `coracle serve-dns`, which only the server runs.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Arg, ArgMatches, Command, value_parser};

pub fn command() -> Command {
    let orders = Arg::new("orders").required(true).value_parser(value_parser!(PathBuf));
    Command::new(coracle_agent::DNS_COMMAND).hide(true).arg(orders)
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    crate::logging::init_lasting_child()?;
    Ok(coracle_agent::serve_dns(matches.get_one::<PathBuf>("orders").expect("clap requires it"))?)
}
