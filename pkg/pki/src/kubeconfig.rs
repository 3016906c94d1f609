//! Kubeconfig files.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_host::files::{self, Access};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use time::OffsetDateTime;

use crate::holder::load_text;
use crate::{Authorities, Credential, CredentialFiles, Error, Holder, Profile, Role};

/// Where the API is, and who calls it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    pub server: SocketAddr,
    pub server_ca: String,
    pub holder: Holder,
}

impl Login {
    /// Whether the text of a kubeconfig embeds this login's CA.
    pub fn shares_cluster_with(&self, kubeconfig: &str) -> bool {
        kubeconfig.contains(&BASE64_STANDARD.encode(&self.server_ca))
    }
}

/// A component's kubeconfig. It names the certificate's file, which is how Kubernetes's clients follow a renewal.
#[derive(Clone)]
pub struct Kubeconfig {
    pub path: PathBuf,
    pub login: Login,
}

/// Gives components their identities for one API server.
pub struct KubeconfigIssuer<'a> {
    pub authorities: &'a Authorities,
    pub server: SocketAddr,
    pub certificates: &'a Path,
    pub kubeconfigs: &'a Path,
    pub now: OffsetDateTime,
}

impl KubeconfigIssuer<'_> {
    /// Keeps `client-<name>.crt`, its key, and `<name>.kubeconfig`.
    pub fn ensure(&self, name: &str, profile: &Profile) -> Result<Kubeconfig, Error> {
        let at = CredentialFiles::new(self.certificates, &format!("client-{name}"));
        self.authorities.get(Role::Client).ensure_issued(&at, profile, self.now)?;
        Kubeconfig::ensure(self.kubeconfigs, name, self.server, self.authorities.get(Role::Server).pem(), at)
    }
}

impl Kubeconfig {
    fn path(dir: &Path, name: &str) -> PathBuf {
        dir.join(format!("{name}.kubeconfig"))
    }

    pub fn ensure(
        dir: &Path,
        name: &str,
        server: SocketAddr,
        server_ca: &str,
        at: CredentialFiles,
    ) -> Result<Self, Error> {
        let cluster = json!({ "server": format!("https://{server}"), "certificate-authority-data": BASE64_STANDARD.encode(server_ca) });
        let user = json!({ "client-certificate": at.cert.to_string_lossy(), "client-key": at.key.to_string_lossy() });
        let settings = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "default", "cluster": cluster }],
            "users": [{ "name": "default", "user": user }],
            "contexts": [{ "name": "default", "context": { "cluster": "default", "user": "default" } }],
            "current-context": "default",
        });
        files::ensure_file(&Self::path(dir, name), format!("{settings:#}\n").as_bytes(), Access::PRIVATE)?;
        let holder = Holder { cert: at.cert, key: load_text(&at.key)? };
        Ok(Self { path: Self::path(dir, name), login: Login { server, server_ca: server_ca.to_owned(), holder } })
    }

    /// Reads back what [`Self::ensure`] wrote. `None` if there is no such file, or it may not be read.
    pub fn load(dir: &Path, name: &str) -> Option<Login> {
        let settings: Value = serde_json::from_str(&load_text(&Self::path(dir, name)).ok()?).ok()?;
        let (cluster, user) = (&settings["clusters"][0]["cluster"], &settings["users"][0]["user"]);
        Some(Login {
            server: cluster["server"].as_str()?.strip_prefix("https://")?.parse().ok()?,
            server_ca: String::from_utf8(BASE64_STANDARD.decode(cluster["certificate-authority-data"].as_str()?).ok()?)
                .ok()?,
            holder: Holder {
                cert: user["client-certificate"].as_str()?.into(),
                key: load_text(user["client-key"].as_str()?.as_ref()).ok()?,
            },
        })
    }
}

/// A kubeconfig that needs no other file. Tools made for k3s edit it as text, so its layout and names are k3s's.
pub fn render_kubeconfig(server: SocketAddr, server_ca: &str, client: &Credential) -> String {
    let [ca, cert, key] = [server_ca, &client.cert, &client.key].map(|pem| BASE64_STANDARD.encode(pem));
    format!(
        "\
apiVersion: v1
clusters:
- cluster:
    certificate-authority-data: {ca}
    server: https://{server}
  name: default
contexts:
- context:
    cluster: default
    user: default
  name: default
current-context: default
kind: Config
users:
- name: default
  user:
    client-certificate-data: {cert}
    client-key-data: {key}
"
    )
}
