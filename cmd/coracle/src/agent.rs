//! `coracle agent`

use anyhow::Result;
use clap::{ArgMatches, Command};
use coracle_config::{AgentSettings, Environment, Given};
use tracing::info;

use crate::node;

pub fn command() -> Command {
    Command::new("agent")
        .about("Run a node that joins a cluster")
        .after_help(crate::server::SOURCES)
        .args(coracle_config::agent_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let given = Given::from_matches(matches);
    let settings =
        AgentSettings::load(&given, &Environment::load()).inspect_err(|_| crate::logging::init_for_failure(&given))?;
    crate::pack::ensure_bundle()?;
    let ready = || node::announce_ready("Coracle is ready: this node is part of the cluster");
    node::run(&settings.layout, &settings.log, None, async |control| {
        coracle_cluster::run_agent(&settings, ready, control).await
    })?;
    info!("stopped; pods keep running until `coracle killall`");
    Ok(())
}
