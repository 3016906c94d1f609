//! Requests to port 6443 by `curl`, for what kubectl will not send.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{KeyPair, Machine, quote};

/// A caller. Each method that changes it returns a new one.
#[derive(Clone)]
pub struct Https<'m> {
    machine: &'m dyn Machine,
    name: String,
    options: Vec<String>,
}

impl<'m> Https<'m> {
    /// A caller without credentials, who trusts the CA in this file alone.
    pub fn anonymous(machine: &'m dyn Machine, ca: &str) -> Self {
        Self { machine, name: "127.0.0.1".into(), options: vec!["--cacert".into(), ca.into()] }
    }

    /// The caller that a kubeconfig with embedded certificates describes.
    pub fn from_kubeconfig(machine: &'m dyn Machine, kubeconfig: &str) -> Result<Self> {
        let script = format!(
            "folder=$(mktemp -d)
             extract() {{ sed -n \"s/^ *$1-data: //p\" {kubeconfig} | base64 -d >\"$folder/$2\"; }}
             extract certificate-authority ca.crt; extract client-certificate user.crt; extract client-key user.key
             echo \"$folder\""
        );
        let folder = machine.command(&script).attempt()?;
        Ok(Self::anonymous(machine, &format!("{folder}/ca.crt")).certificate(&KeyPair::at(&format!("{folder}/user"))))
    }

    pub fn with(&self, options: &[&str]) -> Self {
        let mut next = self.clone();
        next.options.extend(options.iter().map(|&option| option.to_owned()));
        next
    }

    pub fn certificate(&self, pair: &KeyPair) -> Self {
        self.with(&["--cert", &pair.cert(), "--key", &pair.key()])
    }

    pub fn header(&self, header: &str) -> Self {
        self.with(&["--header", header])
    }

    pub fn token(&self, token: &str) -> Self {
        self.header(&format!("Authorization: Bearer {token}"))
    }

    /// Still connects to loopback, but expects the certificate of this name or address.
    pub fn by_name(&self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self.with(&["--connect-to", "::127.0.0.1:"]) }
    }

    /// An answer of any status is a success.
    pub fn get(&self, path: &str) -> Result<Reply> {
        let options: Vec<String> = self.options.iter().map(|option| quote(option)).collect();
        let (options, url) = (options.join(" "), quote(&format!("https://{}:6443{path}", self.name)));
        let script = format!("curl -sS --write-out '\\n%{{http_version}} %{{http_code}}' {options} {url}");
        let output = self.machine.command(&script).attempt()?;
        let (body, last) = output.rsplit_once('\n').context("curl printed no status")?;
        let (version, status) = last.split_once(' ').context("curl printed no status")?;
        Ok(Reply { version: version.into(), status: status.parse()?, body: body.into() })
    }

    pub fn post(&self, path: &str, object: &Value) -> Result<Reply> {
        self.header("Content-Type: application/json").with(&["--data-binary", &object.to_string()]).get(path)
    }
}

#[derive(Debug)]
pub struct Reply {
    /// Of HTTP: `1.1` or `2`.
    pub version: String,
    pub status: u16,
    pub body: String,
}

impl Reply {
    /// The object in a successful answer.
    pub fn object(&self) -> Result<Value> {
        anyhow::ensure!((200..300).contains(&self.status), "status {}: {}", self.status, self.body);
        Ok(serde_json::from_str(&self.body)?)
    }
}
