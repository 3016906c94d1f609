//! `coracle remove`: takes Coracle off the file's hosts, and touches no datastore but the one on them.

use std::io::{self, Write};

use coracle_host::files;
use coracle_workflow::Cause;

use crate::file::ClusterFile;
use crate::fleet::{ANSWER, Fleet, Link, Machine, all_of, in_parallel};
use crate::protocol::Request;
use crate::session::harmless;
use crate::survey::Survey;
use crate::{Options, kubeconfig};

pub async fn wipe(fleet: &Fleet<'_>, name: &str, purge: bool) -> Result<(), Cause> {
    let kept: Vec<String> = fleet.machine(name).ok_or("it cannot be reached")?.0.call(Request::Wipe { purge }).await?;
    kept.iter().for_each(|path| fleet.board.say(&format!("{name}: kept {}", harmless(path))));
    Ok(())
}

/// `confirm` is given the question.
pub async fn remove(
    file: &ClusterFile,
    options: &Options,
    purge: bool,
    confirm: impl FnOnce(&str) -> Result<bool, Cause>,
) -> Result<(), Cause> {
    let names = Vec::from_iter(file.nodes.iter().map(|node| &*node.name)).join(", ");
    let what = if purge { "its pods, data, volumes and snapshots" } else { "its pods and data" };
    if !options.is_dry_run && !confirm(&format!("Remove the cluster {} from {names}, with {what}?", file.name))? {
        return Err("nothing was changed".into());
    }
    let mut fleet = Fleet::new(file, options)?;
    let outcome = take_down(&mut fleet, purge).await;
    fleet.close().await;
    Ok(write!(io::stdout(), "{}", outcome?)?)
}

async fn take_down(fleet: &mut Fleet<'_>, purge: bool) -> Result<String, Cause> {
    fleet.connect(false).await?;
    let fleet = &*fleet;
    let view = Survey::take(fleet, &Default::default()).await.view;
    let others = fleet.strangers(view.as_ref())?;
    // Workers, then the control plane, then etcd.
    let mut rounds = [Vec::new(), Vec::new(), Vec::new()];
    for (name, record) in
        fleet.machines.iter().filter_map(|machine| Some((&machine.name, machine.open()?.1.record.as_ref()?)))
    {
        rounds[usize::from(record.stack.is_server()) + usize::from(record.stack.etcd)].push(name);
    }
    if fleet.options.is_dry_run {
        return Ok(rounds.concat().iter().map(|name| format!("{name}: uninstalling\n")).collect());
    }
    let silent = Vec::from_iter(
        fleet.machines.iter().filter(|machine| matches!(machine.link, Link::Unreachable)).map(|machine| &*machine.name),
    );
    let has_hosts = rounds.iter().any(|round| !round.is_empty());
    let mut said = if has_hosts { save_token(fleet).await? } else { String::new() };
    for round in &rounds {
        let each = round
            .iter()
            .map(|name| fleet.board.job(name, "uninstalling", fleet.options.limit, wipe(fleet, name, purge)));
        all_of(in_parallel(each).await)?;
    }
    if !silent.is_empty() {
        return Err(format!(
            "{} cannot be reached, and may still have Coracle; run this again once it can",
            silent.join(", ")
        )
        .into());
    }
    if !has_hosts {
        return Ok("No host has this cluster.\n".into());
    }
    files::ensure_absent(&std::path::absolute(kubeconfig::path(fleet.file))?)?;
    said.extend(others.iter().map(|(name, _)| {
        format!("{name} is not in the file, and still has Coracle; run `coracle uninstall` there.\n")
    }));
    Ok(said + "The cluster is removed.\n")
}

/// What stays in an external datastore can be opened only with the token.
async fn save_token(fleet: &Fleet<'_>) -> Result<String, Cause> {
    let server = fleet.machines.iter().filter_map(Machine::open).find(|(_, report)| report.is_seeded);
    let Some((session, _)) = server.filter(|_| fleet.file.settings.has_external_datastore()) else {
        return Ok(String::new());
    };
    let token: String = tokio::time::timeout(ANSWER, session.call(Request::Token { is_for_server: true })).await??;
    let path = std::path::absolute(fleet.file.path.with_added_extension("token"))?;
    files::ensure_file(&path, token.as_bytes(), files::Access::PRIVATE)?;
    Ok(format!(
        "The datastore stays. To use it again, give the contents of {} as `token` under `coracle`.\n",
        path.display()
    ))
}
