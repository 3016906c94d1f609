//! A server's part: it gives kube-apiserver the keys, says which it has, and takes the next step of a change.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use coracle_api::{Api, Client};
use coracle_backup::Source;
use coracle_config::{EncryptionSettings, ServerSettings};
use coracle_etcd::{COMPACT_KEY, Member};
use coracle_host::files::{self, Access};
use coracle_pki::ClusterSecrets;
use coracle_workflow::{Cause, Report};
use k8s_openapi::api::core::v1::Secret;
use tracing::{debug, info, warn};

use super::state::{KEY, SERVERS_KEY, Servers, State, Step};
use crate::datastore::{Datastore, api_prefix};

const POLL: Duration = Duration::from_secs(3);
const POLL_IN_A_CHANGE: Duration = Duration::from_secs(1);

pub struct Keeper {
    datastore: Datastore,
    secrets: ClusterSecrets,
    name: String,
    file: PathBuf,
    secrets_prefix: String,
    /// `None` on a server without an API server of its own.
    api: Option<Client>,
}

impl Keeper {
    /// Writes kube-apiserver's file. It must come before that starts.
    pub async fn prepare(
        settings: &ServerSettings,
        wanted: &EncryptionSettings,
        (datastore, secrets): (Datastore, ClusterSecrets),
        name: String,
        admin: Client,
    ) -> Result<Self, Cause> {
        let (file, secrets_prefix) = (settings.layout.encryption_settings(), api_prefix(settings) + "secrets/");
        let keeper = Self {
            datastore,
            secrets,
            name,
            file,
            secrets_prefix,
            api: settings.control_plane.runs_api_server.then_some(admin),
        };
        let is_alone = keeper.datastore.is_a_file() || settings.layout.reset_mark().exists();
        keeper
            .update_servers(|servers| {
                servers.loaded.retain(|name, _| !is_alone || *name == keeper.name);
                servers.loaded.entry(keeper.name.clone()).or_insert(0);
            })
            .await?;
        let is_alone = keeper.load_servers().await?.loaded.len() == 1;
        let turn_on = |stored: Option<&[u8]>| {
            if stored.is_some() || !wanted.is_wanted {
                return Ok(None);
            }
            let mut state =
                State::open(&keeper.secrets, None)?.aim_at(Some((wanted.cipher, coracle_pki::random_bytes()?)));
            // With nobody to wait for, not one Secret of a new cluster is stored in clear.
            state.writing = state.goal.clone().filter(|_| is_alone);
            state.wrap(&keeper.secrets).map(Some)
        };
        keeper.datastore.update(KEY, turn_on).await?;
        keeper.follow().await?;
        Ok(keeper)
    }

    async fn load_servers(&self) -> Result<Servers, Cause> {
        Servers::parse(self.datastore.get(SERVERS_KEY).await?.unzip().0.as_deref())
    }

    async fn update_servers(&self, change: impl Fn(&mut Servers)) -> Result<(), Cause> {
        let plan = |stored: Option<&[u8]>| {
            let mut servers = Servers::parse(stored)?;
            change(&mut servers);
            Ok(Some(serde_json::to_vec(&servers)?))
        };
        self.datastore.update(SERVERS_KEY, plan).await
    }

    /// Makes the file agree with the state. Gives that, and its revision.
    async fn follow(&self) -> Result<(State, i64), Cause> {
        let (stored, revision) = self.datastore.get(KEY).await?.unzip();
        let state = State::open(&self.secrets, stored.as_deref())?;
        files::ensure_file(&self.file, state.render().as_bytes(), Access::PRIVATE)?;
        Ok((state, revision.unwrap_or(0)))
    }

    /// Runs until it is dropped.
    pub async fn run(self, source: Source) -> Infallible {
        let (mut is_resting, mut failures) = (true, 0_u32);
        loop {
            tokio::time::sleep(if is_resting { POLL } else { POLL_IN_A_CHANGE }).await;
            match self.pass(&source).await {
                Ok(is_done) => (is_resting, failures) = (is_done, 0),
                Err(error) => {
                    failures = failures.saturating_add(1);
                    match !is_resting && failures >= 8 && failures.is_power_of_two() {
                        true => warn!(error = %Report(&*error), "cannot go on changing the Secrets' key; retrying"),
                        false => debug!(error = %Report(&*error), "cannot follow the Secrets' keys"),
                    }
                }
            }
        }
    }

    /// Whether no change is under way.
    async fn pass(&self, source: &Source) -> Result<bool, Cause> {
        let servers = self.load_servers().await?;
        // It was taken for gone. No change may go on without it.
        if !servers.loaded.contains_key(&self.name) {
            return self
                .update_servers(|servers| _ = servers.loaded.entry(self.name.clone()).or_insert(0))
                .await
                .map(|()| false);
        }
        let (state, revision) = self.follow().await?;
        // An etcd that others may use too is theirs to compact.
        let is_ours = source.prefixes == [""];
        if servers.loaded.get(&self.name) != Some(&state.generation) {
            if !self.is_loaded(&state).await? {
                return Ok(false);
            }
            if state.is_settled && state.generation > 0 && is_ours {
                source.connect().await?.defragment_in_turn().await?;
            }
            self.update_servers(|servers| _ = servers.loaded.insert(self.name.clone(), state.generation)).await?;
            return Ok(false);
        }
        let next = match (state.plan(&servers), &self.api) {
            (Step::Store(next), _) => next,
            (Step::RewriteAndStore(next), Some(api)) => {
                let member = source.connect().await?;
                if self.rewrite(&state, &member, api).await? > 0 {
                    return Ok(false);
                }
                if is_ours {
                    forget_history(&member).await?;
                }
                next
            }
            _ => return Ok(state.is_settled),
        };
        self.datastore.put_if(KEY, revision, next.wrap(&self.secrets)?).await?;
        Ok(false)
    }

    async fn is_loaded(&self, state: &State) -> Result<bool, Cause> {
        let Some(api) = &self.api else { return Ok(true) };
        let (metrics, hash) =
            (coracle_api::get_text(api, "/metrics").await?, coracle_pki::sha256_hex(state.render().as_bytes()));
        let mut lines =
            metrics.lines().filter(|line| line.starts_with("apiserver_encryption_config_controller_last_config_info"));
        Ok(lines.any(|line| line.contains(&hash)))
    }

    /// Gives how many were stored in an old form. Only a pass that finds none shows that the old keys can go.
    async fn rewrite(&self, state: &State, member: &Member, api: &Client) -> Result<usize, Cause> {
        let (mut last, mut count) = (None, 0);
        loop {
            let mut page = member.page(&self.secrets_prefix, last.as_deref(), 0).await?;
            for item in page.iter().filter(|item| !state.is_current(&item.value)) {
                let key = String::from_utf8_lossy(&item.key[self.secrets_prefix.len()..]);
                let (namespace, name) = key.split_once('/').unwrap_or_default();
                // kube-apiserver stores even an unchanged object, if it was read with another key than the first.
                let touched = coracle_api::merge(
                    &Api::<Secret>::namespaced(api.clone(), namespace),
                    name,
                    &serde_json::json!({}),
                )
                .await;
                touched.map_err(|error| format!("cannot rewrite the Secret {key}: {error}"))?;
                count += 1;
            }
            let Some(item) = page.pop() else { break };
            last = Some(item.key);
        }
        if count > 0 {
            info!(count, "rewrote Secrets under the current key");
        }
        Ok(count)
    }
}

/// Earlier revisions hold the Secrets in their earlier form.
async fn forget_history(member: &Member) -> Result<(), Cause> {
    let (marked_at, revision) =
        (member.get(COMPACT_KEY.as_bytes()).await?.map_or(0, |(_, at)| at), member.revision().await?);
    member.put_if(COMPACT_KEY.as_bytes(), marked_at, revision.to_string().into()).await?;
    Ok(member.compact(revision).await?)
}
