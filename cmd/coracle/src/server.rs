//! `coracle server`

use std::io::Write;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command};
use coracle_config::{Environment, Given, ServerSettings};
use tracing::info;

use crate::{lifetime, node};

pub const SOURCES: &str =
    "Each flag is also a key in the settings file. Variables may start with K3S_ instead of CORACLE_.";

pub fn command() -> Command {
    let dry_run = Arg::new("dry-run").long("dry-run").action(ArgAction::SetTrue);
    Command::new("server")
        .about("Run the control plane, and a node")
        .after_help(SOURCES)
        .arg(dry_run.help("Check the settings and the machine, and say what a start would change"))
        .args(coracle_config::server_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let (given, environment) = (Given::from_matches(matches), Environment::load());
    let settings =
        ServerSettings::load(&given, &environment).inspect_err(|_| crate::logging::init_for_failure(&given))?;
    crate::pack::ensure_bundle()?;
    if matches.get_flag("dry-run") {
        return lifetime::run_command(async {
            let changes = coracle_cluster::dry_run(&settings).await?;
            Ok(write!(std::io::stdout(), "Coracle can start here. It will use or change:\n{changes}")?)
        });
    }
    if let Some(reset) = &settings.reset {
        lifetime::run_service(&settings.log, async |stop| coracle_cluster::run_reset(&settings, reset, stop).await)?;
        info!(
            "the cluster is reset; start this server without --cluster-reset. \
             If it had other etcd servers, remove server/db/etcd on each before it joins again"
        );
        return Ok(());
    }
    let ready = || node::announce_ready(&usage(&settings, &environment));
    let serve = async |control| coracle_cluster::run_server(&settings, ready, control).await;
    node::run(&settings.layout, &settings.log, Some(&settings), serve)?;
    match settings.node {
        Some(_) => info!("stopped; pods keep running until `coracle killall`"),
        None => info!("stopped"),
    }
    Ok(())
}

fn usage(settings: &ServerSettings, environment: &Environment) -> String {
    let program = std::env::args_os().next().unwrap_or_default();
    let kubeconfig = &settings.kubeconfig;
    let is_roots_alone = kubeconfig.path == coracle_config::User::Root.kubeconfig() && kubeconfig.mode & 0o044 == 0;
    let how = if is_roots_alone && environment.variables.contains_key("SUDO_USER") { " as root" } else { "" };
    format!(
        "Coracle is ready. To use the cluster{how}:\n\n    export KUBECONFIG={}\n    {} kubectl get nodes\n",
        kubeconfig.path.display(),
        program.display(),
    )
}
