//! `coracle uninstall`

use std::io::Write;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command};
use coracle_admin::uninstall::{Leaving, Request};
use coracle_config::{KubeconfigSettings, Layout, SnapshotSettings};

use coracle_service::Installed;

use crate::settings::Context;

pub fn command() -> Command {
    let switch =
        |name: &'static str, help: &'static str| Arg::new(name).long(name).action(ArgAction::SetTrue).help(help);
    Command::new("uninstall")
        .about("Leave the cluster, stop the pods, and remove Coracle and its data from this machine")
        .arg(switch("dry-run", "Say what would be done"))
        .arg(switch("purge", "Remove volumes, snapshots and settings files too"))
        .arg(switch("force", "Go on even if this server cannot leave its cluster"))
        .args(coracle_config::data_dir_flags())
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let Context { given, mut environment, service } = Context::of(matches);
    // Its variables may name the data dir.
    Installed::load_all()?.iter().try_for_each(|service| service.load_options().map(drop))?;
    // A node that was started by hand may have had its data dir as a flag.
    if service.is_none()
        && coracle_config::load_data_dir(&given, &environment)?.is_none()
        && !environment.user.data_dir().exists()
    {
        environment
            .variables
            .extend(coracle_agent::last_data_dir().map(|dir| ("CORACLE_DATA_DIR".into(), dir.display().to_string())));
    }
    let request = Request {
        layout: &Layout::load(&given, &environment)?,
        snapshots: &SnapshotSettings::load(&given, &environment)?,
        kubeconfig: &KubeconfigSettings::load(&given, &environment)?.path,
        service: service.as_ref(),
        purge: matches.get_flag("purge"),
        leaving: if matches.get_flag("force") { Leaving::IfPossible } else { Leaving::Required },
    };
    crate::lifetime::run_reporting(async {
        let report = if matches.get_flag("dry-run") { request.dry_run()? } else { request.run().await? };
        Ok(write!(std::io::stdout(), "{report}")?)
    })
}
