//! The `coracle` command. Each subcommand has a short file of its own, and the work is done in `pkg/`.

mod agent;
mod certificate;
mod datastore;
mod dns;
mod doctor;
mod fleet;
mod history;
mod ingress;
mod install;
mod killall;
mod lifetime;
mod logging;
mod member;
mod node;
mod output;
mod pack;
mod secrets_encrypt;
mod server;
mod settings;
mod snapshot;
mod status;
mod table;
mod token;
mod tools;
mod uninstall;
mod upgrade;
mod version;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Arg, ArgAction, Command, value_parser};
use clap_complete::Shell;
use coracle_workflow::Report;

/// For settings that are wrong, which starting again will not mend. clap uses it too.
const BAD_USAGE: u8 = 2;

fn command() -> Command {
    let shell = Arg::new("shell").required(true).value_parser(value_parser!(Shell));
    Command::new("coracle")
        .about("Kubernetes for small machines, in one file")
        .version(version::render())
        .disable_version_flag(true)
        .arg(Arg::new("version").long("version").short('v').action(ArgAction::Version).help("Print the versions"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(server::command())
        .subcommands([agent::command(), status::command(), doctor::command(), history::command()])
        .subcommands([token::command(), member::command(), snapshot::command()])
        .subcommands([certificate::command(), secrets_encrypt::command()])
        .subcommand(datastore::command())
        .subcommands(tools::commands())
        .subcommands([install::command(), upgrade::command(), killall::command(), uninstall::command()])
        .subcommands(fleet::commands())
        .subcommand(Command::new("completion").about("Print a shell's completion script").arg(shell))
        .subcommands([dns::command(), ingress::command(), pack::command()])
}

fn run(args: Vec<OsString>) -> Result<()> {
    if let Some((tool, rest)) = tools::find(&args) {
        return tool.run(rest);
    }
    match command().get_matches_from(args).subcommand() {
        Some(("server", matches)) => server::run(matches),
        Some(("agent", matches)) => agent::run(matches),
        Some(("token", matches)) => token::run(matches),
        Some(("member", matches)) => member::run(matches),
        Some(("snapshot", matches)) => snapshot::run(matches),
        Some(("history", matches)) => history::run(matches),
        Some(("datastore", matches)) => datastore::run(matches),
        Some(("status", matches)) => status::run(matches),
        Some(("doctor", matches)) => doctor::run(matches),
        Some(("certificate", matches)) => certificate::run(matches),
        Some(("secrets-encrypt", matches)) => secrets_encrypt::run(matches),
        Some(("install", matches)) => install::run(matches),
        Some(("upgrade", matches)) => upgrade::run(matches),
        Some(("killall", matches)) => killall::run(matches),
        Some(("uninstall", matches)) => uninstall::run(matches),
        Some(("up", matches)) => fleet::up(matches),
        Some(("remove", matches)) => fleet::remove(matches),
        Some((coracle_fleet::HOST_COMMAND, _)) => fleet::serve(),
        Some(("pack-bundle", matches)) => pack::run(matches),
        Some(("completion", matches)) => {
            let mut script = Vec::new();
            let shell = *matches.get_one::<Shell>("shell").expect("clap requires it");
            clap_complete::generate(shell, &mut command(), "coracle", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Some((coracle_agent::DNS_COMMAND, matches)) => dns::run(matches),
        Some((coracle_ingress::COMMAND, matches)) => ingress::run(matches),
        _ => anyhow::bail!("put the tool's name first, as in `coracle kubectl get nodes`"),
    }
}

fn main() -> ExitCode {
    // Only the last crate of a release is built with this.
    if cfg!(target_feature = "crt-static") {
        coracle_host::privileges::use_built_in_name_services();
    }
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(coracle_policy::PLUGIN)) {
        return coracle_policy::run_plugin();
    }
    let Err(error) = run(std::env::args_os().collect()) else { return ExitCode::SUCCESS };
    let message = Report(&*error).to_string();
    logging::report_failure(&message);
    coracle_service::notify_failure(&message);
    let is_bad_usage = error.is::<coracle_config::Error>() || error.is::<coracle_fleet::Faults>();
    if is_bad_usage { ExitCode::from(BAD_USAGE) } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_flags_clash() {
        super::command().debug_assert();
    }
}
