//! The cluster's certificate authorities and identities, its token, and the sealing of its secrets.
//!
//! Invariant: this crate talks to no datastore and no network. Time is passed in.

mod authority;
mod client;
mod holder;
mod join_token;
mod kubeconfig;
mod leaf;
mod rotation;
mod seal;
mod secrets;
mod tls;
mod token;

use std::path::PathBuf;

pub use authority::{Authority, Role, is_plausible};
pub use client::{Caller, ClientTrust, Identity};
use coracle_host::files::FileError;
pub use holder::Holder;
pub use join_token::{BootstrapToken, JoinToken};
pub use kubeconfig::{Kubeconfig, KubeconfigIssuer, Login, render_kubeconfig};
pub use leaf::{Credential, CredentialFiles, OwnKey, Profile, Summary};
pub use rotation::Rotation;
pub use seal::{seal, unseal};
pub use secrets::{Authorities, ClusterSecrets, Restored};
pub use time::OffsetDateTime;
pub use tls::Trust;
pub use token::ClusterToken;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {path}: {problem}; correct it, or remove it and its key or certificate to have new ones made")]
    Unusable { path: PathBuf, problem: &'static str },
    #[error(
        "the token {0}; copy it whole from server/token or server/agent-token in a server's data dir, or for a new cluster choose a password"
    )]
    MalformedToken(&'static str),
    #[error("the token does not open the bootstrap data")]
    WrongToken,
    #[error("the bootstrap data has format {0}, which is newer than this release; run the release that wrote it")]
    NewerFormat(u32),
    #[error("the bootstrap data in the datastore is damaged; restore the datastore from a backup")]
    DamagedBootstrap,
    #[error("cannot make a certificate or a key")]
    Issue(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    #[error("the cryptographic library failed")]
    Crypto(#[from] aws_lc_rs::error::Unspecified),
    #[error(transparent)]
    File(#[from] FileError),
}

pub fn random_bytes<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes)?;
    Ok(bytes)
}

/// `N` random bytes as hexadecimal text.
pub fn random_hex<const N: usize>() -> Result<String, Error> {
    random_bytes::<N>().map(hex::encode)
}

/// Compares in a time that tells nothing of either.
pub fn secrets_match(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|text| sha256_hex(text.as_bytes()));
    aws_lc_rs::constant_time::verify_slices_are_equal(a.as_bytes(), b.as_bytes()).is_ok()
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}
