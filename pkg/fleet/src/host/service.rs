//! Starts and stops Coracle, through the init system if one runs.

use std::process::Stdio;
use std::time::Duration;

use coracle_host::process::Process;
use coracle_host::{files, privileges};
use coracle_service::{Installed, Instance, LAST_WORDS_VARIABLE};
use coracle_workflow::{Cause, wait_for};

use super::holdings::{Holdings, load_text};

const STOP_GRACE: Duration = Duration::from_secs(90);

pub fn last_words(held: &Holdings) -> Option<String> {
    load_text(&held.service.as_ref()?.last_words_file()).ok().filter(|words| !words.is_empty())
}

/// The service's, from its first moment.
pub fn processes(held: &Holdings) -> Vec<Process> {
    let Some(service) = &held.service else { return Vec::new() };
    let start = [service.program.display().to_string(), service.role.name().to_owned()];
    Process::all()
        .into_iter()
        .filter(|process| process.command_line().starts_with(&start) && process.shares_our_network())
        .collect()
}

/// After an upgrade it may run under another path.
async fn every_process(held: &Holdings) -> Vec<Process> {
    processes(held).into_iter().chain(Instance::find(&held.layout).await.and_then(|found| found.process)).collect()
}

pub async fn stop(held: &Holdings) -> Result<(), Cause> {
    if let Some(service) = &held.service {
        coracle_admin::uninstall::stop_service(service).await?;
    }
    for process in every_process(held).await {
        process.stop(STOP_GRACE).await?;
    }
    Ok(())
}

/// Returns once what ran before has gone. Pods keep running.
pub async fn restart(held: &Holdings) -> Result<(), Cause> {
    let service = held.service.as_ref().ok_or("it has no service; run `coracle uninstall` there")?;
    let Some(init) = service.init.as_ref().filter(|init| init.is_running()) else {
        stop(held).await?;
        return start_detached(held, service);
    };
    let before = every_process(held).await;
    init.restart(&service.name).await?;
    let look = || async { if before.iter().any(Process::is_alive) { Err("it still runs".to_owned()) } else { Ok(()) } };
    wait_for("the service to stop", STOP_GRACE * 2, look).await?;
    // These are of what ran before. A new failure is repeated, since the service is started again.
    Ok(files::ensure_absent(&service.last_words_file())?)
}

fn start_detached(held: &Holdings, service: &Installed) -> Result<(), Cause> {
    files::ensure_absent(&service.last_words_file())?;
    files::ensure_dir(held.layout.root(), 0o755)?;
    files::ensure_dir(&held.layout.logs(), 0o700)?;
    let mut command = std::process::Command::new(&service.program);
    command.arg(service.role.name()).args(&service.flags).arg("--log").arg(held.layout.logs().join("coracle.log"));
    command.env_clear().env("PATH", std::env::join_paths(coracle_host::command::search_path())?);
    command.envs(service.load_options()?.variables).env(LAST_WORDS_VARIABLE, service.last_words_file());
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    privileges::leave_terminal(&mut command);
    Ok(tokio::process::Command::from(command).spawn().map(drop)?)
}
