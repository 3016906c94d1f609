//! `coracle killall`

use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command};
use coracle_agent::{Killed, POD_GRACE};
use coracle_service::{Init, Installed};
use tracing::info;

/// What Kubernetes gives a pod by default.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(30);

pub fn command() -> Command {
    let at_shutdown = Arg::new("at-shutdown").long("at-shutdown").action(ArgAction::SetTrue);
    Command::new("killall")
        .about("Stop the server and all pods, and remove their mounts, links and firewall rules")
        .arg(at_shutdown.help("Do nothing unless the machine is shutting down, and then give pods 30 s"))
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    crate::lifetime::run_reporting(async {
        let at_shutdown = matches.get_flag("at-shutdown");
        if at_shutdown && !Init::is_shutting_down().await {
            return Ok(());
        }
        // An init system would start the node again.
        for service in Installed::load_all()?.iter().filter(|_| !at_shutdown && coracle_host::privileges::is_root()) {
            coracle_admin::uninstall::stop_service(service).await?;
        }
        match coracle_agent::kill_all(if at_shutdown { SHUTDOWN_GRACE } else { POD_GRACE }).await? {
            Killed::Node => info!("the node is down; its data is kept"),
            Killed::Nothing => info!("no Coracle node has started on this machine since it booted"),
        }
        Ok(())
    })
}
