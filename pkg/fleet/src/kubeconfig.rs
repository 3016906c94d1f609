//! `kube_config_<the file's name>`. Its cluster's name ends with the cluster's ID, which outlasts kubectl's edits.

use std::path::PathBuf;

use coracle_config::yaml;
use coracle_host::files::{self, Access};
use coracle_workflow::Cause;
use serde_json::Value;

use crate::file::ClusterFile;

const MARK: &str = ".coracle-";

pub struct Existing {
    pub cluster: String,
    pub server: String,
}

pub fn path(file: &ClusterFile) -> PathBuf {
    file.path.with_file_name(format!("kube_config_{}", file.path.file_name().unwrap_or_default().display()))
}

pub fn load(file: &ClusterFile) -> Result<Option<Existing>, Cause> {
    let Some(bytes) = files::load(&path(file))?.filter(|bytes| !bytes.is_empty()) else { return Ok(None) };
    let parsed = yaml::parse::<Value>(&String::from_utf8_lossy(&bytes)).unwrap_or_default();
    let ours = coracle_api::items(&parsed["clusters"]).find_map(|entry| {
        let (_, cluster) = entry["name"].as_str()?.rsplit_once(MARK)?;
        Some(Existing { cluster: cluster.to_owned(), server: entry["cluster"]["server"].as_str()?.to_owned() })
    });
    Ok(Some(
        ours.ok_or_else(|| {
            format!("{} is not of a cluster that `coracle up` made; move it away", path(file).display())
        })?,
    ))
}

/// Only the three certificates are taken from the server's, since a kubeconfig can name a command to run.
pub fn save(file: &ClusterFile, cluster: &str, url: &str, servers_own: &str) -> Result<(), Cause> {
    let parsed: Value = yaml::parse(servers_own)?;
    let is_base64 = |text: &&str| text.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c));
    let data = |pointer: &str| {
        parsed
            .pointer(pointer)
            .and_then(Value::as_str)
            .filter(is_base64)
            .ok_or("the server's kubeconfig cannot be read")
    };
    let ca = data("/clusters/0/cluster/certificate-authority-data")?;
    let (certificate, key) = (data("/users/0/user/client-certificate-data")?, data("/users/0/user/client-key-data")?);
    let name = &file.name;
    let text = format!(
        "\
apiVersion: v1
kind: Config
clusters:
- name: {name}{MARK}{cluster}
  cluster:
    server: {url}
    certificate-authority-data: {ca}
users:
- name: kube-admin-{name}
  user:
    client-certificate-data: {certificate}
    client-key-data: {key}
contexts:
- name: \"{name}\"
  context:
    cluster: {name}{MARK}{cluster}
    user: kube-admin-{name}
current-context: \"{name}\"
"
    );
    Ok(files::ensure_file(&std::path::absolute(path(file))?, text.as_bytes(), Access::PRIVATE)?)
}
