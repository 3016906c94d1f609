//! `coracle install`, which `install.sh` runs once it has a binary.

mod options;
mod packages;
mod plan;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use coracle_config::{Environment, Given, KubeconfigSettings, Layout, SnapshotSettings};
use coracle_host::files::{self, Access};
use coracle_host::{command, privileges};
use coracle_service::{Init, Installed, Instance, Role};
use coracle_workflow::{Cause, Report};
pub use options::Options;
use tracing::{info, warn};

use self::options::Links;
use self::plan::Plan;
use crate::upgrade;

const TOOLS: [&str; 3] = ["kubectl", "crictl", "ctr"];

/// Gives what to tell the user. Nothing changes before the settings have been checked.
pub async fn run(
    asked: &Options,
    role: Option<Role>,
    given: &Given,
    environment: &Environment,
) -> Result<String, Cause> {
    if !privileges::is_root() {
        return Err("installing needs root; run this with sudo".into());
    }
    let mut plan = Plan::new(asked, role, given, environment)?;
    let has_node = match plan.check(environment) {
        // Whoever puts off the start may put the settings file there later.
        Err(error) if !asked.starts => {
            warn!("it cannot start with these settings yet: {}", Report(&*error));
            true
        }
        outcome => outcome?,
    };
    let (wanted, (given, environment)) = (plan.service.render_files(&plan.options)?, plan.settings(environment));
    let layout = Layout::load(&given, &environment).unwrap_or_else(|_| Layout::new(environment.user.data_dir()));

    if has_node {
        packages::ensure_firewall_tool().await?;
    }
    if !plan.service.program_is_foreign {
        ensure_program(
            &plan.service.program,
            &layout,
            asked.starts.then(|| SnapshotSettings::load(&given, &environment)).transpose()?,
        )
        .await?;
        ensure_links(&mut plan.service, asked.links)?;
    } else if asked.bin_dir_is_read_only.is_none() {
        info!(
            "the binary is left as it is, since it was installed with BIN_DIR_READ_ONLY; set that to false to replace it"
        );
    }
    plan.service.save()?;
    for (path, text, mode) in &wanted {
        files::ensure_file(path, text.as_bytes(), Access { mode: *mode, ..Access::PRIVATE })?;
    }
    let stale = plan.earlier.iter().filter_map(|earlier| earlier.render_files(&plan.options).ok()).flatten();
    stale
        .filter(|(path, ..)| wanted.iter().all(|(kept, ..)| kept != path))
        .try_for_each(|(path, ..)| files::ensure_absent(&path))?;

    let (service, role) = (&mut plan.service, plan.earlier.as_ref().map_or("installed", |_| "up to date"));
    let Some(init) = service.init.clone() else {
        return Ok(format!(
            "Coracle is {role}. This machine has neither systemd nor OpenRC, so run it yourself, as root:\n\n    {}\n",
            service.render_command()
        ));
    };
    init.reload().await?;
    if asked.enables {
        init.enable(&service.name).await?;
    }
    if !asked.starts || !init.is_running() {
        return Ok(format!("Coracle is {role} as the service {}, which was not started.\n", service.name));
    }
    let digest = coracle_pki::sha256_hex(wanted.iter().map(|(_, text, _)| &**text).collect::<String>().as_bytes());
    start(service, &init, &layout, digest, asked).await?;
    Ok(render_advice(service, &layout, &KubeconfigSettings::load(&given, &environment)?.path))
}

/// With `snapshots`, a running service is upgraded, and so can roll back.
async fn ensure_program(program: &Path, layout: &Layout, snapshots: Option<SnapshotSettings>) -> Result<(), Cause> {
    let own = std::env::current_exe()?;
    if upgrade::digest_of(program).is_some_and(|found| Some(found) == upgrade::digest_of(&own)) {
        return Ok(());
    }
    let running = Instance::find(layout).await.filter(|found| found.is_ready && found.program == program);
    if let Some(snapshots) = snapshots.filter(|_| running.is_some()) {
        let request =
            upgrade::Request { from: &own.to_string_lossy(), checksum: None, limit: Duration::from_secs(600) };
        return upgrade::run(layout, &snapshots, request).await.map(drop);
    }
    if (layout.server().exists() || layout.agent().exists())
        && let Ok(installed) = upgrade::release_of(program).await
    {
        installed.check_step_to(&coracle_bundle::Release::own())?;
    }
    info!("installing {}", program.display());
    Ok(files::copy_program(&own, program)?)
}

fn ensure_links(service: &mut Installed, links: Links) -> Result<(), Cause> {
    for tool in TOOLS {
        let link = service.program.with_file_name(tool);
        let is_absent = link.symlink_metadata().is_err() && command::find(tool).is_none();
        if links == Links::Force || (links == Links::WhereAbsent && is_absent) {
            files::ensure_link(&link, Path::new("coracle"))?;
            service.links.retain(|known| *known != link);
            service.links.push(link);
        }
    }
    Ok(())
}

fn runs_from(instance: &Instance, program: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    instance
        .process
        .as_ref()
        .is_some_and(|process| identity(format!("/proc/{}/exe", process.pid).as_ref()) == identity(program))
}

/// `digest` is of the service's files.
async fn start(
    service: &mut Installed,
    init: &Init,
    layout: &Layout,
    digest: String,
    asked: &Options,
) -> Result<(), Cause> {
    let running = Instance::find(layout).await;
    let is_current = service.started_with.as_ref() == Some(&digest)
        && running.as_ref().is_some_and(|found| runs_from(found, &service.program))
        && init.is_active(&service.name).await;
    let replaced = if is_current && !asked.forces_restart {
        info!("nothing has changed, so {} keeps running", service.name);
        None
    } else {
        info!("starting {}, and waiting for up to {} s", service.name, asked.limit.as_secs());
        init.restart(&service.name).await?;
        service.started_with = Some(digest);
        service.save()?;
        running.map(|found| found.started)
    };
    let failure = async {
        // What is there after the first second is from before the restart, or will be said again.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let _ = files::ensure_absent(&service.last_words_file());
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if let Some(error) =
                std::fs::read_to_string(service.last_words_file()).ok().filter(|error| !error.is_empty())
            {
                return error;
            }
        }
    };
    let reason = tokio::select! {
        ready = crate::wait_until_ready(layout, replaced, asked.limit) => match ready {
            Ok(()) => return Ok(()),
            Err(error) => error.to_string(),
        },
        reason = failure => reason,
    };
    Err(format!("{reason}. The service is installed and keeps trying; `{}` shows its log", init.log_command(service))
        .into())
}

fn render_advice(service: &Installed, layout: &Layout, kubeconfig: &Path) -> String {
    let program = if command::find("coracle").as_ref() == Some(&service.program) {
        Path::new("coracle")
    } else {
        &service.program
    }
    .display();
    let (kubeconfig, token) = (kubeconfig.display(), layout.agent_token());
    match service.role {
        Role::Agent => format!(
            "This node has joined the cluster. `{program} status` shows how it is, and `{program} uninstall` removes it.\n"
        ),
        Role::Server => format!(
            "Coracle is ready. As root:\n\n    {program} kubectl get nodes\n    {program} status\n\n\
             The kubeconfig is {kubeconfig}. To add a node, run the installer there with\n\
             CORACLE_URL=https://THIS-MACHINE:6443, and with the contents of {} as CORACLE_TOKEN.\n\
             `{program} uninstall` removes it all.\n",
            token.display()
        ),
    }
}
