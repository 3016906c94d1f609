//! The listener's TLS settings.

use std::sync::Arc;

use coracle_config::Overrides;
use coracle_pki::{ClientTrust, Holder};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::{ServerConfig, SupportedCipherSuite, SupportedProtocolVersion};
use tokio_rustls::TlsAcceptor;

use crate::Error;

/// Callers never see kube-apiserver's own TLS, so the limits that a user sets for it must hold here.
#[derive(Debug)]
pub struct TlsPolicy {
    provider: Arc<CryptoProvider>,
    versions: Vec<&'static SupportedProtocolVersion>,
}

impl TlsPolicy {
    pub fn plan(api_server: &Overrides) -> Result<Self, Error> {
        let mut provider = aws_lc_rs::default_provider();
        let versions = match api_server.get("tls-min-version") {
            Some("VersionTLS13") => vec![&rustls::version::TLS13],
            _ => rustls::ALL_VERSIONS.to_vec(),
        };
        if let Some(allowed) = api_server.get("tls-cipher-suites") {
            // As in Go, the list does not apply to TLS 1.3. Go also knows the ChaCha20 suites without their hash.
            provider.cipher_suites.retain(|suite| {
                let name = suite.suite().as_str().unwrap_or_default();
                let listed = |given: &str| name == given || name.strip_suffix("_SHA256") == Some(given);
                matches!(suite, SupportedCipherSuite::Tls13(_)) || allowed.split(',').map(str::trim).any(listed)
            });
            let usable =
                |suite: &SupportedCipherSuite| suite.suite().as_str().is_some_and(|name| name.contains("_ECDSA_"));
            if versions.len() > 1 && !provider.cipher_suites.iter().any(usable) {
                let problem = "its key is ECDSA; add TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256";
                return Err(Error::TlsPolicy { flag: "tls-cipher-suites", problem });
            }
        }
        Ok(Self { provider: provider.into(), versions })
    }

    pub(super) fn acceptor(&self, serving: &Holder, trust: Arc<ClientTrust>) -> Result<TlsAcceptor, Error> {
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&self.versions)?
            .with_client_cert_verifier(trust)
            .with_cert_resolver(serving.resolver()?);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}
