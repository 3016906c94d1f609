//! `coracle certificate`

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use coracle_cluster::certificates::{self, SERVICES};
use coracle_config::{Layout, Secret, data_dir_flags, token_flags};
use coracle_workflow::Cause;

use crate::output;
use crate::settings::Context;

const RESTART_LIMIT: Duration = Duration::from_secs(600);

pub fn command() -> Command {
    let service = Arg::new("service").long("service").short('s').value_delimiter(',').action(ArgAction::Append);
    let service = service.value_parser(SERVICES.map(|(name, _)| name)).help("Whose keys to replace [default: all]");
    let path = Arg::new("path").long("path").value_parser(value_parser!(PathBuf));
    let path = path.help("Folder with the new CAs, named as in server/tls [default: generate all anew]");
    let force =
        Arg::new("force").long("force").action(ArgAction::SetTrue).help("Accept new roots, which nothing trusts yet");
    Command::new("certificate")
        .about("Look at certificates, which renew by themselves, or replace their keys")
        .subcommand_required(true)
        .subcommands([
            Command::new("check").about("List this machine's").arg(output::flag()).args(data_dir_flags()),
            Command::new("rotate")
                .about("Give this machine's new keys, with a restart")
                .arg(service)
                .args(data_dir_flags()),
            Command::new("rotate-ca")
                .about("Replace the cluster's CAs; run it on a server")
                .args([path, force])
                .args(token_flags()),
        ])
}

pub fn run(matches: &ArgMatches) -> Result<()> {
    let (action, matches) = matches.subcommand().expect("clap requires one");
    let Context { given, environment, .. } = Context::of(matches);
    let layout = Layout::load(&given, &environment)?;
    crate::lifetime::run_command(async {
        let advice = match action {
            "check" => return check(&layout, matches),
            "rotate" => {
                certificates::rotate(
                    &layout,
                    &Vec::from_iter(matches.get_many("service").into_iter().flatten().cloned()),
                )?;
                match coracle_admin::restart(&layout, RESTART_LIMIT).await? {
                    true => "The keys are replaced.".to_owned(),
                    false => "The keys are replaced at the next start.".to_owned(),
                }
            }
            _ => {
                let (token, dir) = (Secret::load_token(&given, &environment)?, matches.get_one::<PathBuf>("path"));
                let rotated =
                    certificates::rotate_ca(&layout, token.as_ref(), dir.map(AsRef::as_ref), matches.get_flag("force"))
                        .await?;
                let then = match rotated.breaks_trust {
                    true => {
                        "Restart this server. Then give every other machine its new token, and every user the new kubeconfig; \
                             on each agent remove agent/cluster.json from the data dir; restart them, and then all pods."
                    }
                    false => "Now run `coracle certificate rotate` on each server in turn, and then on each agent.",
                };
                format!("The datastore has the new {}.\n{then}", rotated.files.join(", "))
            }
        };
        Ok(writeln!(io::stdout(), "{advice}")?)
    })
}

fn check(layout: &Layout, matches: &ArgMatches) -> Result<(), Cause> {
    let all = certificates::list(layout)?;
    let rows = all.iter().map(|found| {
        let state = if found.has_ended { "ended" } else { "valid" };
        [found.file.display().to_string(), found.subject.clone(), output::timestamp(found.expires), state.to_owned()]
    });
    Ok(output::print(matches, &all, || crate::table::print(["FILE", "SUBJECT", "EXPIRES", "STATE"], rows))?)
}
