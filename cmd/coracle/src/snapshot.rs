//! `coracle snapshot`

use std::io::Write;

use anyhow::Result;
use clap::{Arg, ArgMatches, Command};
use coracle_backup::Shelves;
use coracle_config::{Layout, SnapshotSettings};

use crate::settings::Context;

pub fn command() -> Command {
    let name = Arg::new("name")
        .long("name")
        .default_value("on-demand")
        .value_parser(coracle_config::snapshot_name)
        .help("Start of the name");
    let actions = [
        Command::new("save").about("Save a snapshot of the running server's datastore").arg(name.clone()),
        Command::new("ls").aliases(["list", "l"]).about("List the snapshots"),
        Command::new("delete")
            .about("Delete snapshots")
            .arg(Arg::new("names").value_name("NAME").num_args(1..).required(true)),
        Command::new("prune").about("Delete this node's snapshots of one name, beyond the retention").arg(name),
    ];
    let command =
        Command::new("snapshot").visible_alias("etcd-snapshot").about("Back the cluster up, on any datastore");
    command.subcommand_required(true).subcommands(actions.map(|action| action.args(coracle_config::snapshot_flags())))
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let (action, matches) = matches.subcommand().expect("clap requires one");
    let Context { given, environment, .. } = Context::of(matches);
    let (layout, settings) = (Layout::load(&given, &environment)?, SnapshotSettings::load(&given, &environment)?);
    let (shelves, name) = (Shelves::new(&settings), || matches.get_one::<String>("name").expect("it has a default"));
    crate::lifetime::run_command(async {
        let lines = match action {
            "save" => vec![shelves.save(&coracle_cluster::commands::source(&layout).await?, name()).await?],
            "prune" => shelves.prune(name()).await?,
            "delete" => {
                shelves.delete(&Vec::from_iter(matches.get_many("names").into_iter().flatten().cloned())).await?
            }
            _ => {
                let rows = shelves
                    .list()
                    .await?
                    .into_iter()
                    .map(|one| [one.name, one.location, one.bytes.to_string(), one.created.to_string()]);
                return Ok(crate::table::print(["NAME", "LOCATION", "SIZE", "CREATED"], rows)?);
            }
        };
        let label = if action == "save" { "" } else { "deleted " };
        Ok(lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{label}{line}"))?)
    })
}
