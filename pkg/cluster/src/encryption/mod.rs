//! Encryption of Secrets at rest. A command only sets the goal. The servers get there, whatever is interrupted.

mod keeper;
mod state;

use std::time::Duration;

use coracle_config::{Cipher, Layout};
use coracle_etcd::Member;
use coracle_pki::{ClusterSecrets, OffsetDateTime};
use coracle_workflow::{Cause, wait_for};
pub(crate) use keeper::Keeper;
use serde::Serialize;

use self::state::{KEY, SERVERS_KEY, Servers, State};
use crate::commands;

#[derive(Serialize)]
pub struct Progress {
    pub is_enabled: bool,
    /// `done`, or what the servers are doing.
    pub stage: &'static str,
    pub active_key: Option<String>,
    /// Each as `NAME (CIPHER)`.
    pub keys: Vec<String>,
    pub servers: Vec<String>,
    pub servers_behind: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Enable,
    Disable,
    RotateKeys,
}

pub struct Encryption {
    member: Member,
    secrets: ClusterSecrets,
}

impl Encryption {
    pub async fn connect(layout: &Layout) -> Result<Self, Cause> {
        let member = commands::source(layout).await?.connect().await?;
        if !layout.encryption_settings().exists() {
            return Err("this server has an encryption-provider-config of yours; manage the keys in that file".into());
        }
        Ok(Self { member, secrets: ClusterSecrets::adopt_or_generate(&layout.tls(), OffsetDateTime::now_utc())? })
    }

    pub(crate) fn through(self, member: Member) -> Self {
        Self { member, ..self }
    }

    async fn load(&self) -> Result<(State, i64), Cause> {
        let (stored, revision) = self.member.get(KEY).await?.unzip();
        Ok((State::open(&self.secrets, stored.as_deref())?, revision.unwrap_or(0)))
    }

    pub async fn progress(&self) -> Result<Progress, Cause> {
        let (state, servers) =
            (self.load().await?.0, Servers::parse(self.member.get(SERVERS_KEY).await?.unzip().0.as_deref())?);
        let servers_behind = Vec::from_iter(servers.behind(&state).into_iter().map(str::to_owned));
        let stage = match (state.is_settled, state.writing == state.goal) {
            (true, _) if servers_behind.is_empty() => "done",
            (true, _) => "clearing away the old values",
            (false, true) => "rewriting the Secrets",
            (false, false) => "handing out the keys",
        };
        let keys = state.keys.iter().map(|key| format!("{} ({})", key.name, key.cipher)).collect();
        let servers = servers.loaded.into_keys().collect();
        Ok(Progress {
            is_enabled: state.goal.is_some(),
            stage,
            active_key: state.writing,
            keys,
            servers,
            servers_behind,
        })
    }

    /// Asking again for a change that is under way adds nothing to it.
    pub async fn begin(&self, change: Change, cipher: Cipher) -> Result<(), Cause> {
        let (state, revision) = self.load().await?;
        let key = match (change, state.goal.is_some()) {
            (Change::Enable, true) | (Change::Disable, false) => return Ok(()),
            (Change::RotateKeys, true) if !state.is_settled => return Ok(()),
            (Change::RotateKeys, false) => {
                return Err("Secrets are not encrypted; run `coracle secrets-encrypt enable`".into());
            }
            (Change::Disable, true) => None,
            (Change::Enable, false) | (Change::RotateKeys, true) => Some((cipher, coracle_pki::random_bytes()?)),
        };
        let stored = self.member.put_if(KEY, revision, state.aim_at(key).wrap(&self.secrets)?).await?;
        Ok(stored.then_some(()).ok_or(commands::RACE)?)
    }

    pub async fn wait(&self, limit: Duration) -> Result<Progress, Cause> {
        let attempt = || async {
            let progress = self.progress().await.map_err(|error| error.to_string())?;
            match (progress.stage, progress.servers_behind.join(", ")) {
                ("done", _) => Ok(progress),
                (stage, behind) if behind.is_empty() => {
                    Err(format!("they are {stage}; they go on by themselves, and log what fails"))
                }
                (stage, behind) => Err(format!(
                    "they are {stage}, and wait for {behind}; they go on by themselves, and if a server is gone for good, add --forget NAME"
                )),
            }
        };
        Ok(wait_for("the servers", limit, attempt).await?)
    }

    /// Stops waiting for the servers with this name, or this `NAME@ADDRESS`. One that runs lists itself again.
    pub async fn forget(&self, name: &str) -> Result<(), Cause> {
        let (stored, revision) = self.member.get(SERVERS_KEY).await?.unzip();
        let mut servers = Servers::parse(stored.as_deref())?;
        servers.loaded.retain(|listed, _| listed != name && listed.split('@').next() != Some(name));
        let stored = self.member.put_if(SERVERS_KEY, revision.unwrap_or(0), serde_json::to_vec(&servers)?).await?;
        Ok(stored.then_some(()).ok_or(commands::RACE)?)
    }
}
