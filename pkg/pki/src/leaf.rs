//! Certificates for one identity.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use coracle_host::files::{self, Access};
use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use rcgen::{KeyUsagePurpose, PublicKeyData};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use time::OffsetDateTime;
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{X509Certificate, parse_x509_certificate};

use crate::authority::{certificates, expiry, private_keys};
use crate::{Authority, Error};

/// What an operator wants to know of a certificate.
pub struct Summary {
    pub subject: String,
    pub is_ca: bool,
    pub expires: OffsetDateTime,
}

impl Summary {
    /// Of the first one in `pem`.
    pub fn of(pem: &str) -> Option<Self> {
        let chain = certificates(pem);
        let (_, cert) = parse_x509_certificate(chain.first()?).ok()?;
        let expires = cert.validity().not_after.to_datetime();
        Some(Self { subject: cert.subject().to_string(), is_ca: cert.is_ca(), expires })
    }

    /// A certificate is replaced once less than a third of its lifetime is left.
    pub fn is_due(&self, lifetime: std::time::Duration, now: OffsetDateTime) -> bool {
        self.expires <= now + lifetime / 3
    }
}

/// What a certificate says about its holder.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    user: String,
    group: Option<String>,
    /// The names that it serves under. A client has none.
    names: BTreeSet<String>,
    is_client: bool,
}

impl Profile {
    pub fn client(user: &str, group: Option<&str>) -> Self {
        Self { user: user.to_owned(), group: group.map(str::to_owned), names: BTreeSet::new(), is_client: true }
    }

    /// `names` are host names and IP addresses. The loopback ones are always added.
    pub fn server(subject: &str, names: impl IntoIterator<Item = String>) -> Self {
        let loopback = ["localhost", "127.0.0.1", "::1"].map(str::to_owned);
        Self { names: names.into_iter().chain(loopback).collect(), is_client: false, ..Self::client(subject, None) }
    }

    /// A server that also calls its like.
    pub fn peer(subject: &str, names: impl IntoIterator<Item = String>) -> Self {
        Self { is_client: true, ..Self::server(subject, names) }
    }

    fn of(cert: &X509Certificate<'_>) -> Option<Self> {
        let name = |name: &GeneralName<'_>| match name {
            GeneralName::DNSName(name) => Some((*name).to_owned()),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
                Some(v4.or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from)).ok()?.to_string())
            }
            _ => None,
        };
        let names = cert.subject_alternative_name().ok()?;
        Some(Self {
            user: cert.subject().iter_common_name().next()?.as_str().ok()?.to_owned(),
            group: cert.subject().iter_organization().next().and_then(|group| group.as_str().ok()).map(str::to_owned),
            names: names.iter().flat_map(|names| &names.value.general_names).filter_map(name).collect(),
            is_client: cert.extended_key_usage().ok()??.value.client_auth,
        })
    }
}

/// A certificate and its key, as PEM. It has no `Debug`.
#[derive(Clone, PartialEq)]
pub struct Credential {
    pub cert: String,
    pub key: String,
}

#[derive(Clone, Debug)]
pub struct CredentialFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl CredentialFiles {
    pub fn new(dir: &Path, stem: &str) -> Self {
        Self { cert: dir.join(format!("{stem}.crt")), key: dir.join(format!("{stem}.key")) }
    }
}

impl Credential {
    /// The forms that rustls takes.
    pub fn to_der(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Error> {
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).map_err(|_| rcgen::Error::CouldNotParseKeyPair)?;
        Ok((certificates(&self.cert), key))
    }

    /// Whether it is whole, from `authority`, says what `profile` says, and will last.
    fn serves(&self, profile: &Profile, authority: &Authority, now: OffsetDateTime) -> Option<bool> {
        let chain = certificates(&self.cert);
        let (_, cert) = parse_x509_certificate(chain.first()?).ok()?;
        let (_, issuer) = parse_x509_certificate(authority.chain.first()?).ok()?;
        Some(
            cert.verify_signature(Some(issuer.public_key())).is_ok()
                && private_keys(&self.key).next()?.subject_public_key_info() == cert.public_key().raw
                && Profile::of(&cert)? == *profile
                && cert.validity().not_before.to_datetime() <= now
                && !Summary::of(&self.cert)?.is_due(authority.lifetime.unsigned_abs(), now),
        )
    }
}

/// A key that never leaves the machine on which it was made. It has no `Debug`.
pub struct OwnKey(KeyPair);

impl OwnKey {
    /// The key in this file, made anew if it is missing or damaged.
    pub fn ensure(path: &Path) -> Result<Self, Error> {
        if let Some(key) = private_keys(&String::from_utf8_lossy(&files::load(path)?.unwrap_or_default())).next() {
            return Ok(Self(key));
        }
        let key = KeyPair::generate()?;
        files::ensure_file(path, key.serialize_pem().as_bytes(), Access::PRIVATE)?;
        Ok(Self(key))
    }

    pub fn public_pem(&self) -> String {
        self.0.public_key_pem()
    }

    /// `None` if the certificate is for another key.
    pub fn with_certificate(&self, cert: &str) -> Option<Credential> {
        let fits = parse_x509_certificate(certificates(cert).first()?).ok()?.1.public_key().raw
            == self.0.subject_public_key_info();
        fits.then(|| Credential { cert: cert.to_owned(), key: self.0.serialize_pem() })
    }
}

impl Authority {
    /// A new key that is never stored, and a certificate that outlasts any process, so that it needs no renewal.
    pub fn issue(&self, profile: &Profile, now: OffsetDateTime) -> Result<Credential, Error> {
        let key = KeyPair::generate()?;
        Ok(Credential {
            cert: self.sign(profile, &key, expiry(now, crate::authority::LIFETIME))?,
            key: key.serialize_pem(),
        })
    }

    /// A certificate for somebody else's public key, given as PEM.
    pub fn certify(&self, profile: &Profile, public_key: &str, now: OffsetDateTime) -> Result<String, Error> {
        self.sign(profile, &rcgen::SubjectPublicKeyInfo::from_pem(public_key)?, expiry(now, self.lifetime))
    }

    fn sign(&self, profile: &Profile, key: &impl PublicKeyData, expires: OffsetDateTime) -> Result<String, Error> {
        let mut params = CertificateParams::new(Vec::from_iter(profile.names.iter().cloned()))?;
        params.distinguished_name = DistinguishedName::new();
        if let Some(group) = &profile.group {
            params.distinguished_name.push(DnType::OrganizationName, group.as_str());
        }
        params.distinguished_name.push(DnType::CommonName, profile.user.as_str());
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages.extend(profile.is_client.then_some(ExtendedKeyUsagePurpose::ClientAuth));
        params.extended_key_usages.extend(profile.names.first().map(|_| ExtendedKeyUsagePurpose::ServerAuth));
        params.use_authority_key_identifier_extension = true;
        params.not_before = OffsetDateTime::UNIX_EPOCH;
        params.not_after = expires;
        let cert = params.signed_by(key, &self.issuer)?.pem();
        // A peer may trust only the root, so an intermediate CA travels with the certificate.
        let above = if self.chain.len() > 1 { self.pem() } else { "" };
        Ok(cert + above)
    }

    /// The credential in `at`, issued anew if it is missing, damaged, not this profile's or close to expiry.
    /// A sound key is kept, so that whoever reads the two files meanwhile finds a pair.
    pub fn ensure_issued(
        &self,
        at: &CredentialFiles,
        profile: &Profile,
        now: OffsetDateTime,
    ) -> Result<Credential, Error> {
        let load =
            |path| files::load(path).map(|bytes| String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned());
        let found = Credential { cert: load(&at.cert)?, key: load(&at.key)? };
        if found.serves(profile, self, now) == Some(true) {
            return Ok(found);
        }
        let OwnKey(key) = OwnKey::ensure(&at.key)?;
        let issued = Credential { cert: self.sign(profile, &key, expiry(now, self.lifetime))?, key: load(&at.key)? };
        files::ensure_file(&at.cert, issued.cert.as_bytes(), Access::PUBLIC)?;
        Ok(issued)
    }
}
