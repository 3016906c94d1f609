//! An identity whose certificate is renewed while it is in use.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use coracle_host::files::{self, At};
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::crypto::aws_lc_rs;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use crate::{Credential, Error};

/// A renewal keeps the key, so one file changes, and in one step. It has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Holder {
    pub cert: PathBuf,
    pub key: String,
}

pub(crate) fn load_text(path: &std::path::Path) -> Result<String, Error> {
    let bytes = files::load(path)?.ok_or(std::io::ErrorKind::NotFound).at("read", path)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Holder {
    pub fn load(&self) -> Result<Credential, Error> {
        Ok(Credential { cert: load_text(&self.cert)?, key: self.key.clone() })
    }

    /// For either end of TLS. Each handshake gets the certificate that is on disk then.
    pub fn resolver(&self) -> Result<Arc<Resolver>, Error> {
        let credential = self.load()?;
        Ok(Arc::new(Resolver { holder: self.clone(), last: (certify(&credential)?, credential).into() }))
    }
}

fn certify(credential: &Credential) -> Result<Arc<CertifiedKey>, Error> {
    let (chain, key) = credential.to_der()?;
    Ok(CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider())?.into())
}

pub struct Resolver {
    holder: Holder,
    /// It also serves while the file is unusable.
    last: Mutex<(Arc<CertifiedKey>, Credential)>,
}

impl Resolver {
    fn current(&self) -> Arc<CertifiedKey> {
        let found = self.holder.load();
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = found.ok().filter(|found| *found != last.1)
            && let Ok(certified) = certify(&found)
        {
            *last = (certified, found);
        }
        last.0.clone()
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.holder.cert.fmt(f)
    }
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

impl ResolvesClientCert for Resolver {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }

    fn has_certs(&self) -> bool {
        true
    }
}
