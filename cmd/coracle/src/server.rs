//! `coracle server`

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches, Command};
use coracle_config::{Environment, Given, ServerSettings};
use tracing::info;

use crate::logging;

/// How long blocking work, such as feeding an image archive, may hold up the exit.
const EXIT_DEADLINE: Duration = Duration::from_secs(2);

pub fn command() -> Command {
    let dry_run = Arg::new("dry-run").long("dry-run").action(ArgAction::SetTrue);
    Command::new("server")
        .about("Run the control plane, and a node")
        .after_help("Each flag is also a key in the settings file. Variables may start with K3S_ instead of CORACLE_.")
        .arg(dry_run.help("Check the settings and the machine, and say what a start would change"))
        .args(coracle_config::server_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let environment = Environment::load();
    let settings = ServerSettings::load(&Given::from_matches(matches), &environment)?;
    let runtime = crate::lifetime::runtime()?;
    if matches.get_flag("dry-run") {
        let changes = runtime.block_on(coracle_cluster::dry_run(&settings)).map_err(anyhow::Error::from_boxed)?;
        return Ok(write!(std::io::stdout(), "Coracle can start here. It will use or change:\n{changes}")?);
    }
    coracle_host::privileges::use_usual_umask();
    logging::init(&settings.log)?;
    coracle_host::privileges::raise_open_file_limit().context("cannot raise the limit on open files")?;
    let outcome = runtime.block_on(serve(&settings, &environment));
    runtime.shutdown_timeout(EXIT_DEADLINE);
    outcome
}

async fn serve(settings: &ServerSettings, environment: &Environment) -> Result<()> {
    let stop = crate::lifetime::stop_on_signals()?;
    info!("starting Coracle {}", crate::version::summary());
    coracle_cluster::run(settings, || info!("{}", usage(settings, environment)), stop).await?;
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
