//! What a node joins with, in k3s's forms: a bare secret, `K10<CA hash>::<user>:<password>`, or a bootstrap token with
//! or without `K10<CA hash>::` before it.

use std::fmt;

use rustls::pki_types::CertificateDer;

use crate::authority::{certificates, hash_of, is_named_by};
use crate::{Authority, Error};

#[derive(Clone)]
pub struct JoinToken {
    pub(crate) ca_hash: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) secret: String,
}

impl JoinToken {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let (hash, user, secret) = match text.strip_prefix("K10").map(|rest| rest.split_once("::")) {
            None => ("", None, text),
            Some(Some((hash, rest))) => match rest.split_once(':') {
                Some((user, password)) => (hash, Some(user), password),
                None if BootstrapToken::parse(rest).is_some() => (hash, Some(""), rest),
                None => return Err(Error::MalformedToken("is cut short")),
            },
            Some(None) => return Err(Error::MalformedToken("is cut short")),
        };
        if !matches!(hash.len(), 0 | 64) || !hash.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(Error::MalformedToken("has a damaged CA hash"));
        }
        if secret.is_empty() || secret.contains(char::is_control) {
            return Err(Error::MalformedToken("must be one line, and not empty"));
        }
        let ca_hash = (!hash.is_empty()).then(|| hash.to_lowercase());
        Ok(Self { ca_hash, user: user.map(str::to_owned), secret: secret.to_owned() })
    }

    pub fn names_ca(&self) -> bool {
        self.ca_hash.is_some()
    }

    /// The certificate to trust out of a server CA's file, unless the token names another CA.
    ///
    /// The hash of a chain covers only its root, so nothing else in the file may be trusted.
    pub fn pinned_root(&self, ca: &str) -> Option<CertificateDer<'static>> {
        certificates(ca).pop().filter(|_| self.ca_hash.as_ref().is_none_or(|hash| is_named_by(ca, hash)))
    }

    pub fn expose(&self) -> &str {
        &self.secret
    }

    /// The long form of an agent's password. It is a secret.
    pub fn render_agents(server_ca: &Authority, password: &str) -> String {
        format!("K10{}::node:{password}", server_ca.hash())
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JoinToken")
    }
}

/// Kubernetes's `[a-z0-9]{6}.[a-z0-9]{16}`. It has no `Debug`.
pub struct BootstrapToken {
    pub id: String,
    pub secret: String,
}

impl BootstrapToken {
    pub fn parse(text: &str) -> Option<Self> {
        let is_word =
            |part: &str, len| part.len() == len && part.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9'));
        let (id, secret) = text.split_once('.').filter(|(id, secret)| is_word(id, 6) && is_word(secret, 16))?;
        Some(Self { id: id.to_owned(), secret: secret.to_owned() })
    }

    pub fn generate() -> Result<Self, Error> {
        const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
        let mut bytes = [0; 22];
        aws_lc_rs::rand::fill(&mut bytes)?;
        let mut id: String = bytes.iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)])).collect();
        Ok(Self { secret: id.split_off(6), id })
    }

    /// It is a secret. With the text of the server CA's file, it is the long form.
    pub fn render(&self, server_ca: Option<&str>) -> String {
        let prefix = server_ca.map(|ca| format!("K10{}::", hash_of(ca))).unwrap_or_default();
        format!("{prefix}{}.{}", self.id, self.secret)
    }
}
