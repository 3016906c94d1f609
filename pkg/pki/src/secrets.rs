//! The secrets that all servers of a cluster share, and their copy in `server/tls`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use coracle_host::files::{self, Access, At};
use rcgen::{KeyPair, PKCS_RSA_SHA256, RsaKeySize};
use time::OffsetDateTime;

use crate::authority::private_keys;
use crate::{Authority, Error, Role, sha256_hex};

/// File names under `server/tls`, and their text. It has no `Debug`.
#[derive(Clone, PartialEq)]
pub struct ClusterSecrets {
    pub(crate) files: BTreeMap<String, String>,
}

/// What [`ClusterSecrets::ensure_on_disk`] had to do.
#[derive(Debug, Default, PartialEq)]
pub struct Restored {
    pub written: Vec<String>,
    /// Where files that differed were moved to.
    pub set_aside: Vec<PathBuf>,
}

pub struct Authorities(Vec<Authority>);

impl Authorities {
    pub fn get(&self, role: Role) -> &Authority {
        &self.0[role as usize]
    }

    /// Sets how long the certificates that these issue last. It is a year otherwise.
    pub fn issuing_for(mut self, lifetime: std::time::Duration) -> Self {
        self.0.iter_mut().for_each(|authority| authority.lifetime = lifetime.try_into().unwrap_or(authority.lifetime));
        self
    }

    pub fn lifetime(&self) -> std::time::Duration {
        self.get(Role::Client).lifetime.unsigned_abs()
    }
}

impl ClusterSecrets {
    /// Signs service account tokens.
    pub const SERVICE_KEY: &str = "service.key";
    /// Verifies them. It is derived from the key, since Kubernetes cannot read every form of private key for this.
    pub const SERVICE_PUBLIC_KEY: &str = "service.pub";

    /// The secrets of a new cluster: those that are already in `dir`, and new ones for the rest. Writes nothing.
    pub fn adopt_or_generate(dir: &Path, now: OffsetDateTime) -> Result<Self, Error> {
        let load = |name: &str| -> Result<Option<String>, Error> {
            let text = files::load(&dir.join(name))?.map(String::from_utf8).transpose();
            text.map_err(|_| Error::Unusable { path: dir.join(name), problem: "it is not PEM text" })
        };
        Self::complete(dir, load, now)
    }

    /// `dir` only names the files in errors.
    pub(crate) fn complete(
        dir: &Path,
        load: impl Fn(&str) -> Result<Option<String>, Error>,
        now: OffsetDateTime,
    ) -> Result<Self, Error> {
        let mut files = BTreeMap::new();
        for role in Role::ALL {
            let alone = |name, problem| Err(Error::Unusable { path: dir.join(name), problem });
            let (cert, key) = match (load(&role.cert_file())?, load(&role.key_file())?) {
                (Some(cert), Some(key)) => (cert, key),
                (None, None) => Authority::generate(role, now)?,
                (Some(_), None) => return alone(role.cert_file(), "its .key file is missing"),
                (None, Some(_)) => return alone(role.key_file(), "its .crt file is missing"),
            };
            files.extend([(role.cert_file(), cert), (role.key_file(), key)]);
        }
        // RSA, because that is all that some verifiers of these tokens outside the cluster accept.
        let service_key = match load(Self::SERVICE_KEY)? {
            Some(key) => key,
            None => KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_2048)?.serialize_pem(),
        };
        files.insert(Self::SERVICE_KEY.to_owned(), service_key);
        files.extend(load(Self::WRAPPING_SEED)?.map(|seed| (Self::WRAPPING_SEED.to_owned(), seed)));
        let secrets = Self { files };
        secrets.derived_files(dir)?;
        Ok(secrets)
    }

    /// Whether `dir` has every file, so that [`Self::adopt_or_generate`] would generate none.
    pub fn are_on_disk(dir: &Path) -> bool {
        let names = Role::ALL.into_iter().flat_map(|role| [role.cert_file(), role.key_file()]);
        names.chain([Self::SERVICE_KEY.to_owned()]).all(|name| dir.join(name).exists())
    }

    pub(crate) fn text(&self, name: &str) -> Result<&str, Error> {
        self.files.get(name).map(String::as_str).ok_or(Error::DamagedBootstrap)
    }

    /// `dir` only names the files in errors.
    pub fn authorities(&self, dir: &Path) -> Result<Authorities, Error> {
        let parse =
            |role: Role| Authority::parse(role, self.text(&role.cert_file())?, self.text(&role.key_file())?, dir);
        Role::ALL.into_iter().map(parse).collect::<Result<_, _>>().map(Authorities)
    }

    fn derived_files(&self, dir: &Path) -> Result<Vec<(String, String)>, Error> {
        let public_keys: String = private_keys(self.text(Self::SERVICE_KEY)?).map(|key| key.public_key_pem()).collect();
        if public_keys.is_empty() {
            return Err(Error::Unusable { path: dir.join(Self::SERVICE_KEY), problem: "it holds no RSA or ECDSA key" });
        }
        let authorities = self.authorities(dir)?;
        let signer = |role: Role| (role.signer_file(), format!("{}\n", authorities.get(role).signer_pem()));
        Ok(vec![(Self::SERVICE_PUBLIC_KEY.to_owned(), public_keys), signer(Role::Client), signer(Role::Kubelet)])
    }

    /// Makes `dir` agree with these secrets. A file that differs is kept under another name, never destroyed.
    pub fn ensure_on_disk(&self, dir: &Path) -> Result<Restored, Error> {
        files::ensure_dir(dir, 0o700)?;
        let mut restored = Restored::default();
        for (name, text) in &self.files {
            if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(Error::DamagedBootstrap);
            }
            let path = dir.join(name);
            let found = files::load(&path)?;
            if found.as_deref() != Some(text.as_bytes()) {
                if let Some(stray) = found.filter(|stray| !stray.is_empty()) {
                    let aside = path.with_added_extension(format!("replaced-{}", &sha256_hex(&stray)[..8]));
                    fs::rename(&path, &aside).at("set aside", &path)?;
                    restored.set_aside.push(aside);
                }
                restored.written.push(name.clone());
            }
            let access = if name.ends_with(".crt") { Access::PUBLIC } else { Access::PRIVATE };
            files::ensure_file(&path, text.as_bytes(), access)?;
        }
        for (name, text) in self.derived_files(dir)? {
            files::ensure_file(&dir.join(name), text.as_bytes(), Access::PUBLIC)?;
        }
        Ok(restored)
    }
}
