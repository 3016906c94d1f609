//! `coracle uninstall`, and the part of `killall` that keeps a service from starting the node again.

mod files;

use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_config::{KUBELET_DIR, Layout, RUN_DIR, ServiceOptions, SnapshotSettings, UP_DIR, User};
use coracle_host::privileges;
use coracle_pki::Kubeconfig;
use coracle_service::{Installed, Instance};
use coracle_workflow::{Cause, Report};
use tracing::{info, warn};

use self::files::Removal;
pub use self::files::is_data_dir;

const STOP_GRACE: Duration = Duration::from_secs(90);

pub struct Request<'a> {
    pub layout: &'a Layout,
    pub snapshots: &'a SnapshotSettings,
    pub kubeconfig: &'a Path,
    pub service: Option<&'a Installed>,
    pub purge: bool,
    pub leaving: Leaving,
}

/// Whether the machine takes itself out of its cluster first.
#[derive(Clone, Copy, PartialEq)]
pub enum Leaving {
    Required,
    IfPossible,
    /// Another sees to that, or the whole cluster goes.
    No,
}

/// The files of a service, and the links beside its binary.
fn service_files(service: &Installed, with_links: bool) -> Result<Vec<PathBuf>, Cause> {
    let log = service.init.as_ref().and_then(|init| init.own_log(service)).filter(|log| log.is_file());
    let mut all = Vec::from_iter(log.into_iter().flat_map(|log| [log.with_added_extension("1"), log]));
    all.extend(service.render_files(&ServiceOptions::default())?.into_iter().map(|(path, ..)| path));
    let is_ours = |link: &&PathBuf| with_links && link.read_link().is_ok_and(|to| to == Path::new("coracle"));
    all.extend(service.links.iter().filter(is_ours).cloned());
    all.extend([service.last_words_file(), service.record_file()]);
    Ok(all)
}

/// Makes room for a service of the other role. The binary, the data and the pods stay.
pub async fn remove_service(service: &Installed) -> Result<(), Cause> {
    stop_service(service).await?;
    futures::future::try_join_all(service.init.iter().map(|init| init.disable(&service.name))).await?;
    Ok(service_files(service, true)?.iter().try_for_each(|path| coracle_host::files::ensure_absent(path))?)
}

pub async fn stop_service(service: &Installed) -> Result<(), Cause> {
    if let Some(init) = &service.init {
        init.stop(&service.name).await?;
    }
    Ok(())
}

fn lines(label: &str, paths: &[PathBuf]) -> String {
    paths.iter().map(|path| format!("{label:<8}{}\n", path.display())).collect()
}

impl Request<'_> {
    /// Whether the node that last ran on this machine is this data dir's.
    fn has_node(&self) -> bool {
        privileges::is_root()
            && coracle_agent::last_data_dir()
                .is_some_and(|dir| self.layout.root().canonicalize().is_ok_and(|own| own == dir))
    }

    fn plan(&self) -> Result<Removal, Cause> {
        let (mut removal, layout) = (Removal::default(), self.layout);
        if files::is_data_dir(layout) {
            removal.add_data_dir(layout, self.snapshots, self.purge)?;
        } else if self.service.is_none() {
            return Err(format!(
                "Coracle is not installed, and has not run from {}; name its folder with --data-dir",
                layout.root().display()
            )
            .into());
        }
        if privileges::is_root() && coracle_agent::owns_kubelet_dir(layout) {
            removal.add_node()?;
        }
        let (login, text) =
            (Kubeconfig::load(&layout.credentials(), "admin"), std::fs::read_to_string(self.kubeconfig));
        if login.zip(text.ok()).is_some_and(|(login, text)| login.shares_cluster_with(&text)) {
            removal.trees.insert(0, self.kubeconfig.to_owned());
        }
        let mut others = Installed::load_all()?;
        others.retain(|other| self.service.is_none_or(|own| own.name != other.name));
        let is_the_machines =
            self.service.is_some() || self.has_node() || *layout == Layout::new(User::Root.data_dir());
        if privileges::is_root() && others.is_empty() && is_the_machines {
            removal.add_settings(self.purge);
        }
        // These come last, so that an interrupted run can be repeated.
        let Some(service) = self.service else { return Ok(removal) };
        let owns_program = !service.program_is_foreign && others.iter().all(|other| other.program != service.program);
        removal.trees.extend(service_files(service, owns_program)?);
        if owns_program {
            removal.trees.extend([crate::upgrade::bench(&service.program), service.program.clone()]);
        }
        removal.trees.extend(others.is_empty().then(|| UP_DIR.into()));
        Ok(removal)
    }

    pub fn dry_run(&self) -> Result<String, Cause> {
        let (mut removal, kubelet) = (self.plan()?, Path::new(KUBELET_DIR));
        removal.settle(&[kubelet.join("pods"), kubelet.join("plugins"), RUN_DIR.into()])?;
        let steps = [
            Some("leave   the cluster, if it has other machines\n".to_owned()),
            self.service.map(|service| format!("stop    the service {}\n", service.name)),
            self.has_node().then(|| "stop    the pods, and remove their mounts, links and firewall rules\n".to_owned()),
        ];
        Ok(steps.into_iter().flatten().collect::<String>()
            + &lines("remove", &removal.trees)
            + &lines("keep", &removal.kept))
    }

    /// Gives what to tell the user.
    pub async fn run(&self) -> Result<String, Cause> {
        if self.service.is_some() && !privileges::is_root() {
            return Err("removing the service needs root; run this with sudo".into());
        }
        self.plan()?;
        let instance = Instance::find(self.layout).await;
        if self.leaving != Leaving::No
            && let Err(error) = coracle_cluster::leave(self.layout).await
        {
            let reason = Report(&*error).to_string();
            // A running member would leave a hole that the others count against their quorum.
            if instance.is_some() && self.layout.server().exists() && self.leaving == Leaving::Required {
                return Err(format!("cannot leave the cluster: {reason}; mend that, or add --force").into());
            }
            warn!(reason, "cannot leave the cluster; on one of its servers, delete this machine's Node");
        }
        if let Some(service) = self.service {
            info!("stopping {}", service.name);
            stop_service(service).await?;
            futures::future::try_join_all(service.init.iter().map(|init| init.disable(&service.name))).await?;
        }
        if let Some(process) = Instance::find(self.layout).await.and_then(|found| found.process) {
            process.stop(STOP_GRACE).await?;
        }
        if self.has_node() {
            coracle_agent::kill_all(coracle_agent::POD_GRACE).await?;
        }
        let mut removal = self.plan()?;
        removal.run()?;
        futures::future::try_join_all(self.service.iter().flat_map(|service| &service.init).map(|init| init.reload()))
            .await?;
        Ok(format!("Coracle is removed.\n{}", lines("kept", &removal.kept)))
    }
}
