//! `coracle serve-ingress`, which only a node runs.

use std::path::Path;

use anyhow::{Result, anyhow};
use clap::{Arg, ArgMatches, Command};

pub fn command() -> Command {
    Command::new(coracle_ingress::COMMAND).hide(true).args(["socket", "node"].map(|name| Arg::new(name).required(true)))
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    crate::logging::init_lasting_child()?;
    let [socket, node] = ["socket", "node"].map(|name| matches.get_one::<String>(name).expect("clap requires it"));
    coracle_ingress::serve(Path::new(socket), node).map_err(|error| anyhow!(error))
}
