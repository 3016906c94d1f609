//! The cluster token, in k3s's forms: a bare password, or `K10<hash of the server CA>::server:<password>`.

use std::fmt;

use crate::{Authority, Error, JoinToken, random_hex};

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
        let JoinToken { ca_hash, user, secret } = JoinToken::parse(text)?;
        if user.is_some_and(|user| user != "server") {
            return Err(Error::MalformedToken("is not a server's"));
        }
        Ok(Self { ca_hash, password: secret })
    }

    /// For a password that a caller has sent, which is not in any of the long forms.
    pub fn from_password(password: String) -> Self {
        Self { ca_hash: None, password }
    }

    pub fn for_joining(&self) -> JoinToken {
        JoinToken { ca_hash: self.ca_hash.clone(), user: None, secret: self.password.clone() }
    }

    /// Whether the token names this server CA, or none.
    pub fn admits(&self, server_ca: &Authority) -> bool {
        self.ca_hash.as_ref().is_none_or(|hash| crate::authority::is_named_by(server_ca.pem(), hash))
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
