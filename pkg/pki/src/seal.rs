//! Bootstrap data as the datastore holds it: AES-256-GCM, under a key that Argon2id derives from the token.
//!
//! Format 1 is a JSON [`Envelope`]. Its plaintext is a JSON object from file names under `server/tls` to their text.

use argon2::{Algorithm, Argon2, Params, Version};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::{ClusterSecrets, ClusterToken, Error, random_hex};

const FORMAT: u32 = 1;
const CONTEXT: &[u8] = b"coracle bootstrap data, format 1";
/// A cost that the smallest supported machine can pay at each start.
const MEMORY_KIB: u32 = 19 << 10;
const PASSES: u32 = 3;
/// Stored costs are read before they can be authenticated, so they are bounded.
const MAX_MEMORY_KIB: u32 = 256 << 10;
const MAX_PASSES: u32 = 16;

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: u32,
    kdf: Derivation,
    /// Base64.
    nonce: String,
    /// Base64, with the tag at its end.
    ciphertext: String,
}

#[derive(Serialize, Deserialize)]
struct Derivation {
    memory_kib: u32,
    passes: u32,
    /// The text itself is the salt.
    salt: String,
}

impl Derivation {
    fn key(&self, token: &ClusterToken) -> Result<RandomizedNonceKey, Error> {
        let mut key = [0; 32];
        let affordable = |_: &Params| self.memory_kib <= MAX_MEMORY_KIB && self.passes <= MAX_PASSES;
        let params = Params::new(self.memory_kib, self.passes, 1, Some(key.len())).ok().filter(affordable);
        Argon2::new(Algorithm::Argon2id, Version::V0x13, params.ok_or(Error::DamagedBootstrap)?)
            .hash_password_into(token.password(), self.salt.as_bytes(), &mut key)
            .map_err(|_| Error::DamagedBootstrap)?;
        Ok(RandomizedNonceKey::new(&AES_256_GCM, &key)?)
    }
}

/// A lesser secret that every server must be able to read, also after the token has changed. The wrapped form is a
/// format byte, a nonce, and AES-256-GCM under the SHA-256 of a label and the first service account key.
impl ClusterSecrets {
    const WRAPPED_FORMAT: u8 = 1;

    /// The cluster's first service account key, once that has been replaced.
    pub(crate) const WRAPPING_SEED: &str = "wrapping.key";

    pub(crate) fn wrapping_seed(&self) -> Result<&str, Error> {
        self.text(Self::WRAPPING_SEED).or_else(|_| self.text(Self::SERVICE_KEY))
    }

    fn wrapping_key(&self) -> Result<RandomizedNonceKey, Error> {
        let material = ["coracle wrapping key\n", self.wrapping_seed()?].concat();
        Ok(RandomizedNonceKey::new(&AES_256_GCM, digest(&SHA256, material.as_bytes()).as_ref())?)
    }

    pub fn wrap(&self, secret: &str) -> Result<Vec<u8>, Error> {
        let mut data = secret.as_bytes().to_vec();
        let nonce = self.wrapping_key()?.seal_in_place_append_tag(Aad::empty(), &mut data)?;
        Ok([&[Self::WRAPPED_FORMAT][..], nonce.as_ref(), &data].concat())
    }

    pub fn open_wrapped(&self, wrapped: &[u8]) -> Result<String, Error> {
        let (&format, rest) = wrapped.split_first().ok_or(Error::DamagedBootstrap)?;
        if format != Self::WRAPPED_FORMAT {
            return Err(Error::NewerFormat(format.into()));
        }
        let (nonce, data) = rest.split_first_chunk::<NONCE_LEN>().ok_or(Error::DamagedBootstrap)?;
        let mut data = data.to_vec();
        let plain = self.wrapping_key()?.open_in_place(Nonce::from(nonce), Aad::empty(), &mut data);
        plain.ok().and_then(|plain| String::from_utf8(plain.to_vec()).ok()).ok_or(Error::DamagedBootstrap)
    }
}

pub fn seal(secrets: &ClusterSecrets, token: &ClusterToken) -> Result<Vec<u8>, Error> {
    let kdf = Derivation { memory_kib: MEMORY_KIB, passes: PASSES, salt: random_hex::<16>()? };
    let mut data = serde_json::to_vec(&secrets.files).expect("a map of strings is valid JSON");
    let nonce = kdf.key(token)?.seal_in_place_append_tag(Aad::from(CONTEXT), &mut data)?;
    let nonce = BASE64_STANDARD.encode(nonce.as_ref());
    let envelope = Envelope { format: FORMAT, kdf, nonce, ciphertext: BASE64_STANDARD.encode(data) };
    Ok(serde_json::to_vec(&envelope).expect("the envelope is valid JSON"))
}

pub fn unseal(sealed: &[u8], token: &ClusterToken) -> Result<ClusterSecrets, Error> {
    fn damaged<E>(_: E) -> Error {
        Error::DamagedBootstrap
    }
    let Versioned { format } = serde_json::from_slice(sealed).map_err(damaged)?;
    if format > FORMAT {
        return Err(Error::NewerFormat(format));
    }
    let envelope: Envelope = serde_json::from_slice(sealed).map_err(damaged)?;
    let nonce = BASE64_STANDARD.decode(envelope.nonce).map_err(damaged)?;
    let nonce = Nonce::try_assume_unique_for_key(&nonce).map_err(damaged)?;
    let mut data = BASE64_STANDARD.decode(envelope.ciphertext).map_err(damaged)?;
    let key = envelope.kdf.key(token)?;
    let plain = key.open_in_place(nonce, Aad::from(CONTEXT), &mut data).map_err(|_| Error::WrongToken)?;
    Ok(ClusterSecrets { files: serde_json::from_slice(plain).map_err(damaged)? })
}
