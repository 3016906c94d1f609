//! `coracle token`

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command};
use coracle_cluster::commands::{self, Rotated};
use coracle_config::{Layout, Secret, data_dir_flags, token_flags};
use coracle_pki::BootstrapToken;
use coracle_workflow::Cause;

use crate::settings::Context;

pub fn command() -> Command {
    let ttl = Arg::new("ttl")
        .long("ttl")
        .default_value("24h")
        .value_parser(coracle_config::duration)
        .help("How long it lasts; 0 is for ever");
    let create = [
        Arg::new("value").value_name("TOKEN").help("One from `generate` [default: a new one]"),
        ttl,
        Arg::new("description")
            .long("description")
            .default_value("")
            .hide_default_value(true)
            .help("A note for `list`"),
    ];
    let rotate = [
        Arg::new("new-token")
            .long("new-token")
            .env("CORACLE_NEW_TOKEN")
            .hide_env_values(true)
            .help("[default: generated]"),
        Arg::new("agent").long("agent").action(ArgAction::SetTrue).help("Replace the agent token instead"),
    ];
    let ids = Arg::new("value").value_name("ID").num_args(1..).required(true);
    Command::new("token")
        .about("Manage the tokens that nodes join with; run it on a server")
        .subcommand_required(true)
        .subcommands([
            Command::new("create").about("Make a token for agents that expires").args(create).args(data_dir_flags()),
            Command::new("list").about("List those tokens").args(data_dir_flags()),
            Command::new("delete").about("Delete some; nodes that have joined stay").arg(ids).args(data_dir_flags()),
            Command::new("generate").about("Print a random one, without creating it"),
            Command::new("rotate").about("Replace the server token").args(rotate).args(token_flags()),
        ])
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let (action, matches) = matches.subcommand().expect("clap requires one");
    if action == "generate" {
        return Ok(writeln!(std::io::stdout(), "{}", BootstrapToken::generate()?.render(None))?);
    }
    let Context { given, environment, .. } = Context::of(matches);
    let layout = Layout::load(&given, &environment)?;
    let text = |name| matches.get_one::<String>(name).map(String::as_str);
    crate::lifetime::run_command(async {
        match action {
            "create" => {
                let malformed =
                    "the token must be 6 and 16 letters or digits, with a dot between; use `coracle token generate`";
                let token = if let Some(text) = text("value") {
                    BootstrapToken::parse(text).ok_or(malformed)?
                } else {
                    BootstrapToken::generate()?
                };
                let ttl = *matches.get_one::<Duration>("ttl").expect("it has a default");
                let created =
                    commands::create_token(&layout, &token, ttl, text("description").unwrap_or_default()).await?;
                Ok(writeln!(std::io::stdout(), "{created}")?)
            }
            "list" => list(&layout).await,
            "delete" => {
                let tokens = commands::tokens(&layout).await?;
                for value in matches.get_many::<String>("value").into_iter().flatten() {
                    tokens
                        .delete(value.rsplit("::").next().and_then(|token| token.split('.').next()).unwrap_or_default())
                        .await?;
                }
                Ok(())
            }
            _ => {
                let which = if matches.get_flag("agent") { Rotated::AgentToken } else { Rotated::ServerToken };
                commands::rotate(&layout, which, Secret::load_token(&given, &environment)?.as_ref(), text("new-token"))
                    .await?;
                let (file, advice) = match which {
                    Rotated::AgentToken => (layout.agent_token(), "Agents that have joined need no change."),
                    Rotated::ServerToken => (
                        layout.token(),
                        "Give it to every server before its next start. Keep the old one for older snapshots.",
                    ),
                };
                Ok(writeln!(std::io::stdout(), "The new token is in {}. {advice}", file.display())?)
            }
        }
    })
}

async fn list(layout: &Layout) -> Result<(), Cause> {
    let rows = commands::tokens(layout).await?.list().await?.into_iter().map(|token| {
        let left = match token.time_left() {
            None => "expired".to_owned(),
            Some(Duration::MAX) => "for ever".to_owned(),
            Some(left) => format!("{}h{}m", left.as_secs() / 3600, left.as_secs() / 60 % 60),
        };
        [token.id, left, token.expires.map(|at| at.to_string()).unwrap_or_default(), token.description]
    });
    Ok(crate::table::print(["TOKEN", "TTL", "EXPIRES", "DESCRIPTION"], rows)?)
}
