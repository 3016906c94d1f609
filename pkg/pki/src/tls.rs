//! TLS settings for a client.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::{Credential, Error, Holder};

pub enum Trust {
    Roots(Vec<CertificateDer<'static>>),
    /// Nothing that is sent or received can be relied on.
    Anybody,
}

impl Trust {
    pub fn pem(text: &str) -> Self {
        Self::Roots(crate::authority::certificates(text))
    }

    pub fn client_config_for(self, holder: &Holder) -> Result<Arc<ClientConfig>, Error> {
        let mut config = Arc::unwrap_or_clone(self.client_config(None)?);
        config.client_auth_cert_resolver = holder.resolver()?;
        // A resumed session would keep the certificate from before a renewal.
        config.resumption = rustls::client::Resumption::disabled();
        Ok(config.into())
    }

    pub fn client_config(self, identity: Option<&Credential>) -> Result<Arc<ClientConfig>, Error> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let anybody = Anybody(provider.signature_verification_algorithms);
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = match self {
            Self::Anybody => builder.dangerous().with_custom_certificate_verifier(Arc::new(anybody)),
            Self::Roots(certificates) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(certificates);
                builder.with_root_certificates(roots)
            }
        };
        Ok(Arc::new(match identity.map(Credential::to_der).transpose()? {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
            None => builder.with_no_client_auth(),
        }))
    }
}

#[derive(Debug)]
struct Anybody(WebPkiSupportedAlgorithms);

type Verdict = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for Anybody {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        text: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict {
        verify_tls12_signature(text, cert, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        text: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict {
        verify_tls13_signature(text, cert, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
