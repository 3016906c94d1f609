//! `coracle killall`

use anyhow::Result;
use clap::Command;
use coracle_agent::Killed;
use coracle_config::LogSettings;
use tracing::info;

pub fn command() -> Command {
    Command::new("killall").about("Stop the server and all pods, and remove their mounts, links and firewall rules")
}

pub fn run() -> Result<()> {
    crate::logging::init(&LogSettings { debug: false, verbosity: 0, file: None, to_stderr: true })?;
    match tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(coracle_agent::kill_all())? {
        Killed::Node => info!("the node is down; its data is kept"),
        Killed::Nothing => info!("no Coracle node has started on this machine since it booted"),
    }
    Ok(())
}
