//! What the commands do to the server that runs from a data dir. Format 1 of its `datastore.json` is [`Access`].

use std::time::Duration;

use coracle_backup::Source;
use coracle_config::{Layout, Secret};
use coracle_etcd::{Home, Member, Removal, Seat};
use coracle_host::files;
use coracle_pki::{BootstrapToken, ClusterSecrets, ClusterToken, JoinToken, Kubeconfig, Role};
use coracle_server::Tokens;
use coracle_workflow::Cause;
use serde::{Deserialize, Serialize};

use crate::{Error, bootstrap, managed};

const FORMAT: u32 = 1;
pub(crate) const RACE: &str = "it was changed elsewhere meanwhile; run this again";
const RETIRED_TOKENS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Access {
    format: u32,
    source: Source,
}

pub(crate) fn publish_access(layout: &Layout, source: &Source) -> Result<(), Cause> {
    let json = serde_json::to_vec(&Access { format: FORMAT, source: source.clone() })?;
    Ok(files::ensure_file(&layout.datastore_access(), &json, files::Access::PRIVATE)?)
}

fn load_server_file(layout: &Layout, path: &std::path::Path) -> Result<String, Cause> {
    let text = files::load(path).ok().flatten().ok_or_else(|| Error::NoServerHere(layout.root().to_owned()))?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

pub(crate) fn load_source(layout: &Layout) -> Result<Source, Cause> {
    Ok(serde_json::from_str::<Access>(&load_server_file(layout, &layout.datastore_access())?)?.source)
}

/// The bootstrap data, the token that opened it, and its revision. `given` is that token, if not the data dir's.
pub(crate) async fn unseal(
    layout: &Layout,
    member: &Member,
    given: Option<&Secret>,
) -> Result<(ClusterSecrets, ClusterToken, i64), Cause> {
    let token = if let Some(given) = given {
        Some(ClusterToken::parse(given.expose())?)
    } else {
        bootstrap::load_token_file(layout)?
    };
    let (token, (sealed, revision)) =
        (token.ok_or(Error::NoServerToken)?, member.get(bootstrap::KEY).await?.unwrap_or_default());
    let secrets = coracle_pki::unseal(&sealed, &token)
        .map_err(|error| format!("{error}; give the current one with --token-file"))?;
    Ok((secrets, token, revision))
}

/// The running server's datastore.
pub async fn source(layout: &Layout) -> Result<Source, Cause> {
    let source = load_source(layout)?;
    source.target.connect(Duration::ZERO).await.map_err(|error| Error::NotServing(error.to_string()))?;
    Ok(source)
}

pub async fn tokens(layout: &Layout) -> Result<Tokens, Cause> {
    source(layout).await?;
    let login = Kubeconfig::load(&layout.credentials(), "coracle")
        .ok_or_else(|| Error::NoServerHere(layout.root().to_owned()))?;
    Ok(Tokens::new(coracle_api::connect(&login).await?))
}

/// Gives the token's long form.
pub async fn create_token(
    layout: &Layout,
    token: &BootstrapToken,
    ttl: Duration,
    description: &str,
) -> Result<String, Cause> {
    tokens(layout).await?.create(token, ttl, description).await?;
    Ok(token.render(Some(&load_server_file(layout, &layout.tls().join(Role::Server.cert_file()))?)))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rotated {
    ServerToken,
    AgentToken,
}

/// Replaces a token, with a random one unless `new` is given. `old` is the server token, if not the data dir's.
pub async fn rotate(layout: &Layout, which: Rotated, old: Option<&Secret>, new: Option<&str>) -> Result<(), Cause> {
    let member = source(layout).await?.connect().await?;
    let (secrets, old, revision) = unseal(layout, &member, old).await?;
    let (wrapped, agent_revision) = member.get(bootstrap::AGENT_TOKEN_KEY).await?.unwrap_or_default();
    let password = match new {
        Some(text) => JoinToken::parse(text)?.expose().to_owned(),
        None => coracle_pki::random_hex::<16>()?,
    };
    let other = if which == Rotated::AgentToken {
        old.for_joining().expose().to_owned()
    } else {
        secrets.open_wrapped(&wrapped)?
    };
    if password == other {
        return Err(Error::SameTokens.into());
    }
    if which == Rotated::AgentToken {
        let (before, at) = member.get(bootstrap::RETIRED_TOKENS_KEY).await?.unzip();
        let all = [vec![secrets.open_wrapped(&wrapped)?], bootstrap::open_retired(&secrets, before.as_deref())?];
        let retired = Vec::from_iter(all.into_iter().flatten().filter(|old| *old != password).take(RETIRED_TOKENS));
        let retired = secrets.wrap(&serde_json::to_string(&retired)?)?;
        member.put_if(bootstrap::RETIRED_TOKENS_KEY, at.unwrap_or(0), retired).await?.then_some(()).ok_or(RACE)?;
        member
            .put_if(bootstrap::AGENT_TOKEN_KEY, agent_revision, secrets.wrap(&password)?)
            .await?
            .then_some(())
            .ok_or(RACE)?;
        return bootstrap::save_agent_token(layout, &secrets, &password);
    }

    // The new token is on disk before it counts, and the old one until it no longer does.
    let (token, next) = (ClusterToken::from_password(password), layout.token().with_added_extension("next"));
    let line = token.render(secrets.authorities(&layout.tls())?.get(Role::Server)) + "\n";
    files::ensure_file(&next, line.as_bytes(), files::Access::PRIVATE)?;
    let sealed = coracle_pki::seal(&secrets, &token)?;
    let unsure = |error| format!("{error}. If the old token no longer works, the new one is in {}", next.display());
    member.put_if(bootstrap::KEY, revision, sealed.clone()).await.map_err(unsure)?.then_some(()).ok_or(RACE)?;
    files::rename(&next, &layout.token())?;
    let home = Home(layout.etcd());
    if home.is_in_use() { managed::save_bootstrap_copy(&home, &sealed) } else { Ok(()) }
}

fn managed_root(layout: &Layout) -> Result<coracle_etcd::Target, Cause> {
    let source = load_source(layout)?;
    if Home(layout.etcd()).is_in_use() { Ok(source.target) } else { Err(Error::NoEtcd.into()) }
}

/// Each etcd member, and whether it is well.
pub async fn members(layout: &Layout) -> Result<Vec<(Seat, bool)>, Cause> {
    let root = managed_root(layout)?;
    Ok(coracle_etcd::survey(&root, &root.reach(&root.endpoints[0]).await?).await?)
}

/// The members, if this server's own can read with a quorum, which shows that it is in sync.
pub async fn members_if_in_sync(layout: &Layout) -> Result<Vec<Seat>, Cause> {
    let root = managed_root(layout)?;
    let own = root.reach(&root.endpoints[0]).await?;
    own.revision().await?;
    Ok(coracle_etcd::seats(&own).await?)
}

pub async fn remove_member(layout: &Layout, node: &str) -> Result<(), Cause> {
    match coracle_etcd::remove_node(&managed_root(layout)?, node).await? {
        Removal::Removed => Ok(()),
        Removal::NoMember => Err(format!("no member is on `{node}`; `coracle member ls` lists them").into()),
        Removal::OnlyMember => Err("it is the only member; join another server first".into()),
    }
}
