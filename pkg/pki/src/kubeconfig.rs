//! Kubeconfig files.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_host::files::{self, Access};
use time::OffsetDateTime;

use crate::{Authorities, Credential, CredentialFiles, Error, Profile, Role};

/// A kubeconfig on disk. It has no `Debug`, since the text holds a key.
#[derive(Clone)]
pub struct Kubeconfig {
    pub path: PathBuf,
    pub text: String,
    pub credential: Credential,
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
        let client = self.authorities.get(Role::Client).ensure_issued(&at, profile, self.now)?;
        let text = render_kubeconfig(self.server, self.authorities.get(Role::Server).pem(), &client);
        Kubeconfig::ensure(self.kubeconfigs, name, text, client)
    }
}

impl Kubeconfig {
    pub fn ensure(dir: &Path, name: &str, text: String, credential: Credential) -> Result<Self, Error> {
        let path = dir.join(format!("{name}.kubeconfig"));
        files::ensure_file(&path, text.as_bytes(), Access::PRIVATE)?;
        Ok(Self { path, text, credential })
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
