//! A node's name, and the password that keeps it this machine's.

use std::path::Path;

use coracle_config::{Layout, NodeName, NodeSettings, ServerSettings};
use coracle_host::files::{self, Access};
use coracle_join::protocol::NameClaim;
use coracle_workflow::Cause;

fn load_word(path: &Path) -> Result<Option<String>, Cause> {
    let found = String::from_utf8_lossy(&files::load(path)?.unwrap_or_default()).trim().to_owned();
    Ok(Some(found).filter(|found| !found.is_empty()))
}

fn ensure_random<const BYTES: usize>(path: &Path, access: Access) -> Result<String, Cause> {
    if let Some(found) = load_word(path)? {
        return Ok(found);
    }
    let fresh = coracle_pki::random_hex::<BYTES>()?;
    files::ensure_file(path, fresh.as_bytes(), access)?;
    Ok(fresh)
}

pub fn ensure(node: &NodeSettings, layout: &Layout) -> Result<NodeName, Cause> {
    if !node.with_id {
        return Ok(node.name.clone());
    }
    files::ensure_dir(&layout.agent(), 0o700)?;
    let name = format!("{}-{}", node.name, ensure_random::<4>(&layout.agent().join("node-id"), Access::PUBLIC)?);
    Ok(NodeName::parse(&name).map_err(|rule| format!("`{name}` cannot name a node; set --node-name, and {rule}"))?)
}

pub fn ensure_claim(node: &NodeSettings, layout: &Layout) -> Result<NameClaim, Cause> {
    // Either is enough: the data dir may be removed from a machine, or moved to one that was installed anew.
    let (machines, own) = (Layout::node_password(), layout.agent().join("node-password"));
    let password = match (load_word(&own)?, load_word(&machines)?) {
        (Some(password), Some(_)) => password,
        (Some(password), None) => {
            files::ensure_file(&machines, password.as_bytes(), Access::PRIVATE).map(|()| password)?
        }
        (None, _) => ensure_random::<16>(&machines, Access::PRIVATE)?,
    };
    files::ensure_dir(&layout.agent(), 0o700)?;
    files::ensure_file(&own, password.as_bytes(), Access::PRIVATE)?;
    Ok(NameClaim { name: ensure(node, layout)?.to_string(), password })
}

/// That of the node which has run from this data dir.
pub fn load_claim(layout: &Layout) -> Result<Option<NameClaim>, Cause> {
    let certificate =
        load_word(&layout.agent().join("client-kubelet.crt"))?.and_then(|pem| coracle_pki::Summary::of(&pem));
    let name = certificate.and_then(|found| Some(found.subject.split_once("CN=system:node:")?.1.to_owned()));
    Ok(name.zip(load_word(&layout.agent().join("node-password"))?).map(|(name, password)| NameClaim { name, password }))
}

/// What names a server's etcd member: its node, or else its host.
pub fn of_server(settings: &ServerSettings) -> Result<String, Cause> {
    let name = settings.node.as_ref().map(|node| ensure(node, &settings.layout)).transpose()?;
    Ok(name.map_or_else(|| settings.snapshots.node.clone(), |name| name.to_string()))
}
