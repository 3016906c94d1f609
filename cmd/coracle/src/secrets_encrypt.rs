//! `coracle secrets-encrypt`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command};
use coracle_cluster::encryption::{Change, Encryption, Progress};
use coracle_config::{Cipher, Layout};

use crate::output;
use crate::settings::Context;

pub fn command() -> Command {
    let limit = Arg::new("timeout").long("timeout").default_value("10m").value_parser(coracle_config::duration);
    let forget = Arg::new("forget").long("forget").value_name("SERVER").action(ArgAction::Append);
    let flags =
        [limit.help("How long to wait; the servers go on in any case"), forget.help("A server that is gone for good")];
    let actions = [
        Command::new("status").about("Show the keys, and how far a change is"),
        Command::new("enable").about("Encrypt every Secret").args(flags.clone()),
        Command::new("disable").about("Store every Secret in clear").args(flags.clone()),
        Command::new("rotate-keys").about("Encrypt every Secret under a new key, and drop the old one").args(flags),
    ];
    let command =
        Command::new("secrets-encrypt").about("Manage the encryption of Secrets at rest; run it on any one server");
    command
        .subcommand_required(true)
        .subcommands(actions.map(|action| action.arg(output::flag()).args(coracle_config::data_dir_flags())))
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let (action, matches) = matches.subcommand().expect("clap requires one");
    let Context { given, environment, .. } = Context::of(matches);
    let (layout, cipher) = (Layout::load(&given, &environment)?, Cipher::load(&given, &environment)?);
    let changes = [("enable", Change::Enable), ("disable", Change::Disable), ("rotate-keys", Change::RotateKeys)];
    crate::lifetime::run_reporting(async {
        let encryption = Encryption::connect(&layout).await?;
        let progress = match changes.into_iter().find(|(name, _)| *name == action) {
            None => encryption.progress().await?,
            Some((_, change)) => {
                for server in matches.get_many::<String>("forget").into_iter().flatten() {
                    encryption.forget(server).await?;
                }
                encryption.begin(change, cipher).await?;
                encryption.wait(*matches.get_one::<Duration>("timeout").expect("it has a default")).await?
            }
        };
        Ok(output::print(matches, &progress, || print(&progress))?)
    })
}

fn print(progress: &Progress) -> io::Result<()> {
    let list = |items: &[String]| if items.is_empty() { "none".to_owned() } else { items.join(", ") };
    let rows = [
        ("Encryption Status", if progress.is_enabled { "Enabled" } else { "Disabled" }.to_owned()),
        ("Stage", progress.stage.to_owned()),
        ("Active key", list(progress.active_key.as_slice())),
        ("Keys", list(&progress.keys)),
        ("Servers", list(&progress.servers)),
        ("Servers behind", list(&progress.servers_behind)),
    ];
    rows.iter().try_for_each(|(label, text)| writeln!(io::stdout(), "{label}: {text}"))
}
