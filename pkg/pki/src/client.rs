//! Who a TLS client is, decided as kube-apiserver would decide it.
//!
//! The handshake proves only that the client holds its certificate's key. Whether the certificate counts is decided
//! afterwards, because one from another CA is no error: that caller may still have a bearer token.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, RootCertStore, SignatureScheme};
use time::OffsetDateTime;
use x509_parser::oid_registry::{OID_X509_COMMON_NAME, OID_X509_ORGANIZATION_NAME};
use x509_parser::prelude::{X509Certificate, X509Version, parse_x509_certificate};

use crate::{Authority, Error, sha256_hex};

/// Kubernetes's subject attribute for a user's UID.
const UID_OID: &str = "1.3.6.1.4.1.57683.2";

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub user: String,
    pub uid: Option<String>,
    pub groups: Vec<String>,
    /// The certificate's fingerprint, as the audit log shows it.
    pub credential_id: String,
    pub expires: OffsetDateTime,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Caller {
    Certified(Identity),
    /// No certificate, or none that is valid in this cluster.
    Uncertified,
    /// A valid certificate whose subject would not come through an HTTP header unchanged.
    Unrepresentable,
}

#[derive(Debug)]
pub struct ClientTrust {
    authorities: Vec<CertificateDer<'static>>,
    chains: Arc<dyn ClientCertVerifier>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientTrust {
    pub fn new(client_ca: &Authority) -> Result<Self, Error> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(client_ca.chain.iter().cloned());
        let chains = WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
        let chains = chains.map_err(|error| rustls::Error::General(error.to_string()))?;
        Ok(Self { authorities: client_ca.chain.clone(), chains, algorithms })
    }

    /// `chain` must come from a completed handshake in which this was the verifier.
    pub fn identify(&self, chain: &[CertificateDer<'_>], now: OffsetDateTime) -> Caller {
        let Some((leaf, intermediates)) = chain.split_first() else { return Caller::Uncertified };
        let Ok((_, cert)) = parse_x509_certificate(leaf) else { return Caller::Uncertified };
        let trusted = if cert.version() == X509Version::V1 {
            self.signed_directly(&cert, now)
        } else {
            let time = UnixTime::since_unix_epoch((now - OffsetDateTime::UNIX_EPOCH).try_into().unwrap_or_default());
            self.chains.verify_client_cert(leaf, intermediates, time).is_ok()
        };
        if !trusted {
            return Caller::Uncertified;
        }
        subject(&cert, leaf).unwrap_or(Caller::Unrepresentable)
    }

    /// Who the holder was, if the certificate has ended and is otherwise sound.
    pub fn identify_lapsed(&self, chain: &[CertificateDer<'_>], now: OffsetDateTime) -> Option<Identity> {
        let ended = parse_x509_certificate(chain.first()?).ok()?.1.validity().not_after.to_datetime();
        let Caller::Certified(identity) = self.identify(chain, ended) else { return None };
        (ended < now).then_some(identity)
    }

    /// webpki refuses version 1, which `openssl x509 -req` makes and Kubernetes accepts. It has no extensions to check.
    fn signed_directly(&self, cert: &X509Certificate<'_>, now: OffsetDateTime) -> bool {
        let current = |cert: &X509Certificate<'_>| cert.validity().is_valid_at(now.into());
        let weak = cert.signature_algorithm.algorithm == x509_parser::oid_registry::OID_PKCS1_SHA1WITHRSA;
        let signed_by = |ca: &X509Certificate<'_>| {
            ca.subject() == cert.issuer() && current(ca) && cert.verify_signature(Some(ca.public_key())).is_ok()
        };
        let mut authorities = self.authorities.iter().filter_map(|ca| parse_x509_certificate(ca).ok());
        current(cert) && !weak && cert.extensions().is_empty() && authorities.any(|(_, ca)| signed_by(&ca))
    }
}

/// `None` if a header cannot carry it.
fn subject(cert: &X509Certificate<'_>, der: &[u8]) -> Option<Caller> {
    let values = |oid: &str| -> Option<Vec<String>> {
        let attributes = cert.subject().iter_attributes().filter(|found| found.attr_type().to_id_string() == oid);
        let survives = |text: &&str| !text.is_empty() && text.trim() == *text && !text.contains(char::is_control);
        attributes.map(|found| found.as_str().ok().filter(survives).map(str::to_owned)).collect()
    };
    // Go keeps the last common name.
    let Some(user) = values(&OID_X509_COMMON_NAME.to_id_string())?.pop() else { return Some(Caller::Uncertified) };
    let mut uids = values(UID_OID).filter(|uids| uids.len() <= 1)?;
    Some(Caller::Certified(Identity {
        user,
        uid: uids.pop(),
        groups: values(&OID_X509_ORGANIZATION_NAME.to_id_string())?,
        credential_id: format!("X509SHA256={}", sha256_hex(der)),
        expires: cert.validity().not_after.to_datetime(),
    }))
}

impl ClientCertVerifier for ClientTrust {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let (_, cert) = parse_x509_certificate(cert).map_err(|_| CertificateError::BadEncoding)?;
        let key = cert.public_key();
        // In TLS 1.2 a scheme does not fix the curve, so it maps to several algorithms.
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let proven = schemes.flat_map(|(_, algorithms)| *algorithms).any(|algorithm| {
            algorithm.verify_signature(&key.subject_public_key.data, message, signed.signature()).is_ok()
        });
        if proven { Ok(HandshakeSignatureValid::assertion()) } else { Err(CertificateError::BadSignature.into()) }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let (_, cert) = parse_x509_certificate(cert).map_err(|_| CertificateError::BadEncoding)?;
        let key = cert.public_key().raw.into();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
