//! Renews certificates while they are in use, and replaces their keys on request.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coracle_config::{Layout, ServerSettings};
use coracle_etcd::Managed;
use coracle_host::files::{self, FileError};
use coracle_join::OLD_KEY_ENDING;
use coracle_pki::{Authorities, OffsetDateTime, Summary};
use coracle_server::Identities;
use coracle_workflow::{Cause, Report};
use tracing::{info, warn};

use crate::local_node::LocalNode;

/// The clock may be set at any time, so it is read this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const LONGEST_GAP: Duration = Duration::from_secs(86_400);

/// Calls `renew`, which replaces only what is due, twelve times in a lifetime or daily. Runs until it is dropped.
pub async fn keep<F: Future<Output = Result<(), Cause>>>(lifetime: Duration, renew: impl Fn() -> F) -> Infallible {
    let gap = (lifetime / 12).min(LONGEST_GAP);
    let (mut last, mut told) = (None::<OffsetDateTime>, String::new());
    loop {
        tokio::time::sleep((gap / 2).min(LONGEST_SLEEP)).await;
        let now = OffsetDateTime::now_utc();
        if last.is_some_and(|last| (now - last).abs() < gap) {
            continue;
        }
        match renew().await.map_err(|error| Report(&*error).to_string()) {
            Ok(()) => (last, told) = (Some(now), String::new()),
            Err(error) if error != told => {
                warn!(error, "cannot renew the certificates; trying again");
                told = error;
            }
            Err(_) => {}
        }
    }
}

/// What a server needs to issue its own again.
pub struct Renewer {
    pub settings: ServerSettings,
    pub authorities: Arc<Authorities>,
    pub names: Vec<String>,
    pub local: Option<LocalNode>,
    pub etcd: Option<Managed>,
}

impl Renewer {
    pub async fn run(self) -> Infallible {
        keep(self.settings.certificate_lifetime, || async { tokio::task::block_in_place(|| self.renew()) }).await
    }

    fn renew(&self) -> Result<(), Cause> {
        let now = OffsetDateTime::now_utc();
        Identities::ensure(&self.settings, &self.authorities, self.names.clone(), now)?;
        self.etcd.iter().try_for_each(|etcd| etcd.ensure_certificates(&self.authorities))?;
        self.local.iter().try_for_each(|local| local.renew(&self.settings, &self.authorities, now))
    }
}

/// Every certificate file in the data dir, CAs included.
pub fn load_all(layout: &Layout) -> Result<Vec<(PathBuf, Summary)>, FileError> {
    let mut found = Vec::new();
    for dir in [layout.tls(), layout.tls().join("etcd"), layout.agent()] {
        let is_own = |path: &PathBuf| {
            path.to_str().is_some_and(|path| path.ends_with(".crt") && !path.ends_with(".nochain.crt"))
        };
        for path in files::list(&dir)?.into_iter().filter(is_own) {
            let summary = Summary::of(&String::from_utf8_lossy(&files::load(&path)?.unwrap_or_default()));
            found.extend(summary.map(|summary| (path, summary)));
        }
    }
    Ok(found)
}

/// The names that k3s's `--service` takes, and the ends of their files' names here.
pub const SERVICES: [(&str, &[&str]); 12] = [
    ("admin", &["client-admin"]),
    ("api-server", &["tls/serving-kube-apiserver", "tls/client-kube-apiserver"]),
    ("auth-proxy", &["client-auth-proxy"]),
    ("cloud-controller", &[]),
    ("controller-manager", &["client-controller", "serving-kube-controller-manager"]),
    ("dns", &["client-dns"]),
    ("etcd", &["etcd/serving", "etcd/peer", "etcd/client-root", "etcd/client-kube-apiserver"]),
    ("k3s-controller", &["client-coracle"]),
    ("k3s-server", &["serving-coracle"]),
    ("kube-proxy", &["client-kube-proxy"]),
    ("kubelet", &["client-kubelet", "serving-kubelet"]),
    ("scheduler", &["client-scheduler", "serving-kube-scheduler"]),
];

/// Has the next start replace the keys of these services, or with none, of all.
pub fn request_rotation(layout: &Layout, services: &[String]) -> Result<(), FileError> {
    let all = SERVICES.map(|(name, _)| name.to_owned());
    let lines = if services.is_empty() { &all } else { services }.join("\n") + "\n";
    let earlier = files::load(&layout.rotation_mark())?.unwrap_or_default();
    files::ensure_file(&layout.rotation_mark(), &[&earlier, lines.as_bytes()].concat(), files::Access::PRIVATE)
}

pub fn is_rotation_requested(layout: &Layout) -> bool {
    layout.rotation_mark().exists()
}

/// Removes the keys that were asked for, so that new ones are made. Nothing may be using them.
pub fn drop_requested_keys(layout: &Layout) -> Result<(), FileError> {
    let Some(mark) = files::load(&layout.rotation_mark())? else { return Ok(()) };
    let mark = String::from_utf8_lossy(&mark);
    let stems =
        SERVICES.iter().filter(|(name, _)| mark.lines().any(|line| line == *name)).flat_map(|(_, stems)| *stems);
    let is_chosen = |path: &Path| stems.clone().any(|stem| path.with_extension("").ends_with(stem));
    for (path, _) in load_all(layout)?.iter().filter(|(path, _)| is_chosen(path)) {
        let (key, old) = (path.with_extension("key"), path.with_extension(OLD_KEY_ENDING));
        // An agent proves itself with the old one until the new one is certified.
        if !layout.server().exists() && key.exists() && !old.exists() {
            files::rename(&key, &old)?;
        }
        files::ensure_absent(&key)?;
    }
    info!("replacing keys, as `coracle certificate rotate` asked");
    files::ensure_absent(&layout.rotation_mark())
}
