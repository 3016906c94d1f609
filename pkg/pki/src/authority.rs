//! One certificate authority.

use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair};
use rcgen::{KeyUsagePurpose, PublicKeyData};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use time::{Duration, OffsetDateTime};
use x509_parser::parse_x509_certificate;

use crate::{Error, sha256_hex};

pub(crate) const LIFETIME: Duration = Duration::days(30 * 365);
/// 1 December 2026, which is before this was built.
const EARLIEST_TRUE_TIME: Duration = Duration::seconds(1_796_083_200);

pub fn is_plausible(now: OffsetDateTime) -> bool {
    now >= OffsetDateTime::UNIX_EPOCH + EARLIEST_TRUE_TIME
}

/// When a certificate that is issued now ends. A clock that is clearly wrong must not shorten its life.
pub(crate) fn expiry(now: OffsetDateTime, lifetime: Duration) -> OffsetDateTime {
    now.max(OffsetDateTime::UNIX_EPOCH + EARLIEST_TRUE_TIME) + lifetime
}

/// What an authority vouches for. Each has its own, so that no identity can pass for one of another kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Server,
    Client,
    /// Kubelets' serving certificates carry names that the node chooses.
    Kubelet,
    FrontProxy,
    EtcdClient,
    EtcdPeer,
}

impl Role {
    pub const ALL: [Self; 6] =
        [Self::Server, Self::Client, Self::Kubelet, Self::FrontProxy, Self::EtcdClient, Self::EtcdPeer];

    /// The files' name under `server/tls`, without the ending. Where k3s has the same CA, it is k3s's name.
    pub fn stem(self) -> &'static str {
        match self {
            Self::Server => "server-ca",
            Self::Client => "client-ca",
            Self::Kubelet => "kubelet-ca",
            Self::FrontProxy => "request-header-ca",
            Self::EtcdClient => "etcd/server-ca",
            Self::EtcdPeer => "etcd/peer-ca",
        }
    }

    pub fn cert_file(self) -> String {
        format!("{}.crt", self.stem())
    }

    pub fn key_file(self) -> String {
        format!("{}.key", self.stem())
    }

    /// The signing certificate without the rest of its chain, which is how kube-controller-manager wants it.
    pub fn signer_file(self) -> String {
        format!("{}.nochain.crt", self.stem())
    }
}

pub struct Authority {
    pem: String,
    /// The signing certificate, and then those above it. Never empty.
    pub(crate) chain: Vec<CertificateDer<'static>>,
    pub(crate) issuer: Issuer<'static, KeyPair>,
    /// Of the certificates that it issues.
    pub(crate) lifetime: Duration,
}

impl Authority {
    /// A new CA's certificate and key, as PEM.
    pub(crate) fn generate(role: Role, now: OffsetDateTime) -> Result<(String, String), Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        let name = format!("coracle-{}@{}", role.stem().replace('/', "-"), now.unix_timestamp());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages =
            vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        // A machine without a real-time clock boots in the past.
        params.not_before = OffsetDateTime::UNIX_EPOCH;
        params.not_after = expiry(now, LIFETIME);
        let key = KeyPair::generate()?;
        Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    /// `dir` only names the files in errors.
    pub(crate) fn parse(role: Role, cert: &str, key: &str, dir: &Path) -> Result<Self, Error> {
        let bad_cert = |problem| Error::Unusable { path: dir.join(role.cert_file()), problem };
        let bad_key = |problem| Error::Unusable { path: dir.join(role.key_file()), problem };
        let chain = certificates(cert);
        let first = chain.first().ok_or_else(|| bad_cert("it holds no PEM certificate"))?;
        let (_, parsed) = parse_x509_certificate(first).map_err(|_| bad_cert("it is not an X.509 certificate"))?;
        if !parsed.is_ca() {
            return Err(bad_cert("it is not a CA certificate"));
        }
        let key =
            private_keys(key).next().ok_or_else(|| bad_key("it holds no unencrypted RSA, ECDSA or Ed25519 key"))?;
        if key.subject_public_key_info() != parsed.public_key().raw {
            return Err(bad_key("it is not the key of the certificate beside it"));
        }
        let issuer = Issuer::from_ca_cert_der(first, key).map_err(|_| bad_cert("its subject cannot be read"))?;
        Ok(Self { pem: cert.to_owned(), chain, issuer, lifetime: Duration::days(365) })
    }

    /// The certificate file's text.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        &self.chain
    }

    /// The text of the signing certificate alone.
    pub(crate) fn signer_pem(&self) -> &str {
        self.pem.split_inclusive("-----END CERTIFICATE-----").next().unwrap_or(&self.pem)
    }

    pub(crate) fn hash(&self) -> String {
        hash_of(&self.pem)
    }

    /// A CA that nobody else knows, for a program that only we talk to.
    pub fn throwaway(role: Role, now: OffsetDateTime) -> Result<Self, Error> {
        let (cert, key) = Self::generate(role, now)?;
        Self::parse(role, &cert, &key, Path::new(""))
    }
}

/// The hash that tokens carry. As in k3s it is of the whole file, or for a chain, of its root.
pub(crate) fn hash_of(pem: &str) -> String {
    match &certificates(pem)[..] {
        [_, .., root] => sha256_hex(root),
        _ => sha256_hex(pem.as_bytes()),
    }
}

/// Whether a token's hash names this file's root. One from before the root signed a successor still does.
pub(crate) fn is_named_by(pem: &str, hash: &str) -> bool {
    hash == hash_of(pem)
        || pem.rfind("-----BEGIN CERTIFICATE-----").is_some_and(|at| {
            hash == sha256_hex(&pem.as_bytes()[at..]) && certificates(&pem[at..]).last() == certificates(pem).last()
        })
}

pub(crate) fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).map_while(Result::ok).collect()
}

/// The keys in a PEM file, in PKCS #1, PKCS #8 or SEC 1 form.
pub(crate) fn private_keys(pem: &str) -> impl Iterator<Item = KeyPair> {
    PrivateKeyDer::pem_slice_iter(pem.as_bytes()).map_while(|der| KeyPair::try_from(&der.ok()?).ok())
}
