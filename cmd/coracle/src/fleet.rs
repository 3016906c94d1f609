//! `coracle up` and `coracle remove`, and their other end on each host.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use coracle_fleet::{ClusterFile, Options};
use coracle_workflow::Cause;

pub fn commands() -> [Command; 3] {
    let switch =
        |name: &'static str, help: &'static str| Arg::new(name).long(name).action(ArgAction::SetTrue).help(help);
    let config = Arg::new("config").long("config").value_name("FILE").default_value("cluster.yml");
    let limit = Arg::new("timeout").long("timeout").default_value("10m").value_parser(coracle_config::duration);
    let from = Arg::new("from").long("from").value_name("URL|DIR").env("CORACLE_UP_FROM").hide_env_values(true);
    let shared = [
        config.value_parser(value_parser!(PathBuf)).help("The cluster's file, in RKE's format"),
        switch("local", "The one node is this machine; it needs no SSH, and no file"),
        switch("adopt", "Go on though the cluster has other nodes, and its kubeconfig is not beside the file"),
        switch("dry-run", "Say what would be done"),
        limit.help("How long one step may take"),
        from.help("This release's folder, for hosts of another architecture [default: this binary's folder]"),
    ];
    [
        Command::new("up")
            .about("Make the machines in cluster.yml a cluster, or change it to match, over SSH")
            .args(&shared),
        Command::new("remove")
            .about("Remove the cluster and its data from the machines in cluster.yml")
            .args(&shared)
            .args([switch("force", "Do not ask"), switch("keep-data", "Keep volumes and snapshots")]),
        Command::new(coracle_fleet::HOST_COMMAND).hide(true),
    ]
}

fn load(matches: &ArgMatches) -> Result<(ClusterFile, Options)> {
    let path = matches.get_one::<PathBuf>("config").expect("it has a default");
    let file = ClusterFile::load(path, matches.get_flag("local"))?;
    file.notices.iter().try_for_each(|notice| writeln!(io::stderr(), "{notice}"))?;
    coracle_host::privileges::raise_open_file_limit()?;
    let options = Options {
        adopts: matches.get_flag("adopt"),
        is_dry_run: matches.get_flag("dry-run"),
        limit: *matches.get_one::<Duration>("timeout").expect("it has a default"),
        from: matches.get_one::<String>("from").cloned(),
    };
    Ok((file, options))
}

pub fn up(matches: &ArgMatches) -> Result<()> {
    let (file, options) = load(matches)?;
    crate::lifetime::run_command(coracle_fleet::up(&file, &options))
}

fn ask(question: &str) -> Result<bool, Cause> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer)? == 0 && !io::stdin().is_terminal() {
        return Err("there is no terminal to ask on; add --force".into());
    }
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}

pub fn remove(matches: &ArgMatches) -> Result<()> {
    let (file, options) = load(matches)?;
    let confirm = |question: &str| if matches.get_flag("force") { Ok(true) } else { ask(question) };
    crate::lifetime::run_command(coracle_fleet::remove(&file, &options, !matches.get_flag("keep-data"), confirm))
}

pub fn serve() -> Result<()> {
    coracle_host::privileges::use_usual_umask();
    crate::lifetime::run_command(coracle_fleet::serve_host())
}
