//! `coracle member`

use anyhow::Result;
use clap::{Arg, ArgMatches, Command};
use coracle_cluster::commands;
use coracle_config::Layout;

use crate::settings::Context;

pub fn command() -> Command {
    let actions = [
        Command::new("ls").alias("list").about("List them"),
        Command::new("remove").about("Remove one, as deleting its Node does").arg(Arg::new("node").required(true)),
    ];
    let command = Command::new("member").about("Manage the members of the servers' etcd; run it on a server");
    command.subcommand_required(true).subcommands(actions.map(|action| action.args(coracle_config::data_dir_flags())))
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let (action, matches) = matches.subcommand().expect("clap requires one");
    let Context { given, environment, .. } = Context::of(matches);
    let layout = Layout::load(&given, &environment)?;
    crate::lifetime::run_command(async {
        if action == "remove" {
            return commands::remove_member(&layout, matches.get_one::<String>("node").expect("clap requires it"))
                .await;
        }
        let rows = commands::members(&layout).await?.into_iter().map(|(seat, is_well)| {
            let words = [
                seat.node(),
                &seat.peer_url,
                if seat.is_learner { "learner" } else { "voter" },
                if is_well { "well" } else { "unwell" },
            ];
            words.map(str::to_owned)
        });
        Ok(crate::table::print(["NODE", "ADDRESS", "ROLE", "STATE"], rows)?)
    })
}
