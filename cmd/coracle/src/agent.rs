//! `coracle agent`

use anyhow::Result;
use clap::{ArgMatches, Command};
use coracle_config::{AgentSettings, Environment, Given};
use tracing::info;

pub fn command() -> Command {
    Command::new("agent")
        .about("Run a node that joins a cluster")
        .after_help(crate::server::SOURCES)
        .args(coracle_config::agent_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let settings = AgentSettings::load(&Given::from_matches(matches), &Environment::load())?;
    crate::lifetime::run_service(&settings.log, async |stop| {
        coracle_cluster::run_agent(&settings, || info!("Coracle is ready: this node is part of the cluster"), stop)
            .await
    })?;
    info!("stopped; pods keep running until `coracle killall`");
    Ok(())
}
