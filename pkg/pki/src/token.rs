//! The cluster token, in k3s's forms: a bare password, or `K10<hash of the server CA>::server:<password>`.

use std::fmt;

use crate::{Authority, Error, random_hex};

#[derive(Clone)]
pub struct ClusterToken {
    ca_hash: Option<String>,
    password: String,
}

impl ClusterToken {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self { ca_hash: None, password: random_hex::<16>()? })
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let (hash, password) = match text.strip_prefix("K10") {
            None => ("", text),
            Some(rest) => {
                let (hash, credentials) = rest.split_once("::").ok_or(Error::MalformedToken("is cut short"))?;
                (hash, credentials.strip_prefix("server:").ok_or(Error::MalformedToken("is not a server's"))?)
            }
        };
        if !matches!(hash.len(), 0 | 64) || !hash.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(Error::MalformedToken("has a damaged CA hash"));
        }
        if password.is_empty() || password.contains(char::is_control) {
            return Err(Error::MalformedToken("must be one line, and not empty"));
        }
        Ok(Self { ca_hash: (!hash.is_empty()).then(|| hash.to_lowercase()), password: password.to_owned() })
    }

    /// Whether the token names this server CA, or none.
    pub fn admits(&self, server_ca: &Authority) -> bool {
        self.ca_hash.as_ref().is_none_or(|hash| *hash == server_ca.hash())
    }

    /// The long form, which names `server_ca`. It is a secret.
    pub fn render(&self, server_ca: &Authority) -> String {
        format!("K10{}::server:{}", server_ca.hash(), self.password)
    }

    pub(crate) fn password(&self) -> &[u8] {
        self.password.as_bytes()
    }
}

impl fmt::Debug for ClusterToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterToken")
    }
}
