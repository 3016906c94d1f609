//! `coracle certificate`: what this machine's certificates say, and replacing them or the CAs.

use std::path::{Path, PathBuf};

use coracle_config::{Layout, Secret};
use coracle_etcd::Home;
use coracle_pki::{OffsetDateTime, Role};
use coracle_workflow::Cause;
use serde::Serialize;

pub use crate::renewal::SERVICES;
use crate::{Error, bootstrap, commands, managed, renewal};

#[derive(Serialize)]
pub struct Certificate {
    /// From the data dir.
    pub file: PathBuf,
    pub subject: String,
    pub is_ca: bool,
    /// In Unix seconds.
    pub expires: i64,
    pub has_ended: bool,
}

/// Those that end first come first.
pub fn list(layout: &Layout) -> Result<Vec<Certificate>, Cause> {
    let describe = |(path, summary): (PathBuf, coracle_pki::Summary)| Certificate {
        file: path.strip_prefix(layout.root()).unwrap_or(&path).to_owned(),
        subject: summary.subject,
        is_ca: summary.is_ca,
        expires: summary.expires.unix_timestamp(),
        has_ended: summary.expires < OffsetDateTime::now_utc(),
    };
    let mut all = Vec::from_iter(renewal::load_all(layout)?.into_iter().map(describe));
    all.sort_by_key(|certificate| certificate.expires);
    if all.is_empty() { Err(Error::NothingHere(layout.root().to_owned()).into()) } else { Ok(all) }
}

/// The keys are replaced at the next start.
pub fn rotate(layout: &Layout, services: &[String]) -> Result<(), Cause> {
    list(layout)?;
    Ok(renewal::request_rotation(layout, services)?)
}

pub struct Rotated {
    pub files: Vec<String>,
    /// Whether what the old CAs issued has stopped being trusted.
    pub breaks_trust: bool,
}

/// Stores the CAs in `dir`, or else new ones. Each server takes them at its next start.
pub async fn rotate_ca(
    layout: &Layout,
    token: Option<&Secret>,
    dir: Option<&Path>,
    force: bool,
) -> Result<Rotated, Cause> {
    let member = commands::source(layout).await?.connect().await?;
    let (secrets, token, revision) = commands::unseal(layout, &member, token).await?;
    let rotation = secrets.rotated(dir, OffsetDateTime::now_utc())?;
    let (home, names) =
        (Home(layout.etcd()), Vec::from_iter(rotation.uprooted.iter().map(|role| role.stem())).join(", "));
    let splits_etcd = rotation.uprooted.iter().any(|role| [Role::EtcdClient, Role::EtcdPeer].contains(role))
        && home.load_record()?.is_some_and(|record| !record.peers.is_empty());
    if rotation.changed.is_empty() {
        return Err("that folder holds no CA that differs from the cluster's; name the files as in server/tls".into());
    } else if splits_etcd {
        return Err(
            "etcd's members would not trust each other; keep the roots of its CAs, or remove the other members first"
                .into(),
        );
    } else if !rotation.uprooted.is_empty() && !force {
        return Err(format!(
            "every node, kubeconfig and token would stop working, since {names} would get a new root; \
             give --path CAs that the current roots have signed, or add --force"
        )
        .into());
    }
    let sealed = coracle_pki::seal(&rotation.secrets, &token)?;
    member.put_if(bootstrap::KEY, revision, sealed.clone()).await?.then_some(()).ok_or(commands::RACE)?;
    if home.is_in_use() {
        managed::save_bootstrap_copy(&home, &sealed)?;
    }
    renewal::request_rotation(layout, &[])?;
    Ok(Rotated { files: rotation.changed, breaks_trust: !rotation.uprooted.is_empty() })
}
