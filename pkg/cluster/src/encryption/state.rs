//! Which keys encrypt Secrets, and the next step of a change.
//!
//! Format 1 of `/coracle/encryption` is [`State`], wrapped like the agent token. Format 1 of
//! `/coracle/encryption-servers` is [`Servers`].

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_config::Cipher;
use coracle_pki::ClusterSecrets;
use coracle_workflow::Cause;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const KEY: &[u8] = b"/coracle/encryption";
pub const SERVERS_KEY: &[u8] = b"/coracle/encryption-servers";
const FORMAT: u32 = 1;

/// It has no `Debug`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub name: String,
    pub cipher: String,
    secret: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct State {
    format: u32,
    /// Counts the changes. It is zero until encryption is first turned on.
    pub generation: u64,
    /// All that can be read.
    pub keys: Vec<Key>,
    /// The key that new values get. `None` is no encryption.
    pub writing: Option<String>,
    /// The key that all values are to have.
    pub goal: Option<String>,
    pub is_settled: bool,
}

/// The generation that each server, as `NAME@ADDRESS`, has in force. A server is listed before it reads the state.
#[derive(Default, Serialize, Deserialize)]
pub struct Servers {
    format: u32,
    pub loaded: BTreeMap<String, u64>,
}

fn check_format(found: u32) -> Result<(), Cause> {
    if found > FORMAT { Err(coracle_pki::Error::NewerFormat(found).into()) } else { Ok(()) }
}

impl Servers {
    pub fn parse(stored: Option<&[u8]>) -> Result<Self, Cause> {
        let found: Self = stored.map(serde_json::from_slice).transpose()?.unwrap_or_default();
        check_format(found.format).map(|()| Self { format: FORMAT, ..found })
    }

    pub fn behind(&self, state: &State) -> Vec<&str> {
        self.loaded.iter().filter(|(_, loaded)| **loaded != state.generation).map(|(name, _)| &**name).collect()
    }
}

#[derive(PartialEq)]
pub enum Step {
    Rest,
    Store(State),
    /// Rewrite every Secret, and then store this.
    RewriteAndStore(State),
}

impl State {
    pub fn open(secrets: &ClusterSecrets, wrapped: Option<&[u8]>) -> Result<Self, Cause> {
        let unused =
            Self { format: FORMAT, generation: 0, keys: Vec::new(), writing: None, goal: None, is_settled: true };
        let Some(wrapped) = wrapped else { return Ok(unused) };
        let found: Self = serde_json::from_str(&secrets.open_wrapped(wrapped)?)?;
        check_format(found.format).map(|()| found)
    }

    pub fn wrap(&self, secrets: &ClusterSecrets) -> Result<Vec<u8>, Cause> {
        Ok(secrets.wrap(&serde_json::to_string(self)?)?)
    }

    fn next(&self) -> Self {
        Self { generation: self.generation + 1, ..self.clone() }
    }

    /// Begins a change to a new key, or to none.
    pub fn aim_at(&self, key: Option<(Cipher, [u8; 32])>) -> Self {
        let name = format!("key-{}", self.generation + 1);
        let key = key.map(|(cipher, secret)| Key {
            name,
            cipher: cipher.name().into(),
            secret: BASE64_STANDARD.encode(secret),
        });
        let goal = key.as_ref().map(|key| key.name.clone());
        Self { keys: self.keys.iter().cloned().chain(key).collect(), goal, is_settled: false, ..self.next() }
    }

    /// No step is taken before every server has the last, so none ever meets a value that it cannot read.
    pub fn plan(&self, servers: &Servers) -> Step {
        if self.is_settled || !servers.behind(self).is_empty() {
            Step::Rest
        } else if self.writing != self.goal {
            Step::Store(Self { writing: self.goal.clone(), ..self.next() })
        } else {
            Step::RewriteAndStore(Self {
                keys: Vec::from_iter(self.writer().cloned()),
                is_settled: true,
                ..self.next()
            })
        }
    }

    fn writer(&self) -> Option<&Key> {
        self.keys.iter().find(|key| Some(&key.name) == self.writing.as_ref())
    }

    /// Whether a stored value is in the form that new ones get.
    pub fn is_current(&self, value: &[u8]) -> bool {
        match self.writer() {
            Some(Key { name, cipher, .. }) => value.starts_with(format!("k8s:enc:{cipher}:v1:{name}:").as_bytes()),
            None => !value.starts_with(b"k8s:enc:"),
        }
    }

    /// kube-apiserver's file. Its first provider writes.
    pub fn render(&self) -> String {
        let provider = |key: &Key| {
            (
                Some(&key.name) != self.writing.as_ref(),
                json!({ &key.cipher: { "keys": [{ "name": key.name, "secret": key.secret }] } }),
            )
        };
        let mut providers =
            Vec::from_iter(self.keys.iter().map(provider).chain([(self.writing.is_some(), json!({ "identity": {} }))]));
        providers.sort_by_key(|(only_reads, _)| *only_reads);
        let providers: Value = providers.into_iter().map(|(_, provider)| provider).collect();
        let resources = json!([{ "resources": ["secrets"], "providers": providers }]);
        json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources })
            .to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn providers(state: &State) -> String {
        let file: Value = serde_json::from_str(&state.render()).unwrap();
        let name = |provider: &Value| provider["secretbox"]["keys"][0]["name"].as_str().unwrap_or("none").to_owned();
        Vec::from_iter(file["resources"][0]["providers"].as_array().unwrap().iter().map(name)).join(" ")
    }

    #[test]
    fn a_key_is_read_everywhere_before_it_writes_and_goes_only_after_the_rewrite() {
        let at = |generations: [u64; 2]| Servers {
            format: FORMAT,
            loaded: ["a", "b"].map(String::from).into_iter().zip(generations).collect(),
        };
        let mut state =
            State { format: FORMAT, generation: 0, keys: Vec::new(), writing: None, goal: None, is_settled: true };
        let mut story = Vec::new();
        for key in [Some([1; 32]), Some([2; 32]), None] {
            state = state.aim_at(key.map(|secret| (Cipher::Secretbox, secret)));
            loop {
                story.push(providers(&state));
                assert!(state.plan(&at([state.generation, state.generation - 1])) == Step::Rest);
                state = match state.plan(&at([state.generation; 2])) {
                    Step::Rest => break,
                    Step::Store(next) => next,
                    Step::RewriteAndStore(next) => {
                        story.push("rewrite".into());
                        next
                    }
                };
            }
        }
        let expected = "none key-1, key-1 none, rewrite, key-1 none, \
            key-1 key-4 none, key-4 key-1 none, rewrite, key-4 none, key-4 none, none key-4, rewrite, none";
        assert_eq!(story.join(", "), expected);
    }
}
