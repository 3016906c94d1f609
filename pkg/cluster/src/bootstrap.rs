//! The cluster's shared secrets. The datastore holds the true copy, sealed under the token; `server/tls` follows it.

use std::path::Path;

use coracle_config::{Layout, ServerSettings};
use coracle_etcd::Home;
use coracle_host::files::{self, Access};
use coracle_pki::{Authorities, ClusterSecrets, ClusterToken, JoinToken, OffsetDateTime, Role};
use coracle_workflow::{Cause, keep_history_in};
use tracing::{info, warn};

use crate::Error;
use crate::datastore::Datastore;

/// These are outside `/registry/`, which is Kubernetes's.
pub const KEY: &[u8] = b"/coracle/bootstrap";
pub const AGENT_TOKEN_KEY: &[u8] = b"/coracle/agent-token";
/// The agent tokens that were last rotated out: a JSON array, wrapped like the current one.
pub const RETIRED_TOKENS_KEY: &[u8] = b"/coracle/agent-token-retired";
/// Exists while a snapshot is being loaded over what was there.
pub const RESTORING_KEY: &[u8] = b"/coracle/restoring";

/// Loads the bootstrap data, or creates and saves it. A power cut at any point leaves a state that this completes.
pub async fn ensure(
    settings: &ServerSettings,
    datastore: &Datastore,
    now: OffsetDateTime,
) -> Result<ClusterSecrets, Cause> {
    let layout = &settings.layout;
    if datastore.get(RESTORING_KEY).await?.is_some() {
        return Err(Error::HalfRestored.into());
    }
    // A server that loses the race to create the cluster comes round again, and takes the winner's.
    let (secrets, token, sealed) = loop {
        let stored = datastore.get(KEY).await?.map(|(sealed, _)| sealed);
        let (secrets, token) = match (load_token(settings)?, &stored) {
            (None, Some(_)) => return Err(Error::NoToken(layout.token()).into()),
            (Some(token), Some(sealed)) => (unseal(sealed, &token, settings)?, token),
            (token, None) => {
                check_is_new(layout)?;
                (ClusterSecrets::adopt_or_generate(&layout.tls(), now)?, token.map_or_else(ClusterToken::generate, Ok)?)
            }
        };
        let authorities = secrets.authorities(&layout.tls())?;
        check_token_names_ca(settings, &token, &authorities)?;
        crate::agreement::ensure(settings, datastore).await?;
        // The token goes to disk before what it seals. The other way round, a generated one could be lost.
        save_token(settings, &token, &authorities)?;
        if let Some(sealed) = stored {
            break (secrets, token, sealed);
        }
        let sealed = coracle_pki::seal(&secrets, &token)?;
        if datastore.put_if(KEY, 0, sealed.clone()).await? {
            info!(token = %layout.token().display(), "created a new cluster; a backup is useless without its token");
            break (secrets, token, sealed);
        }
    };
    keep_history_in(layout.history());
    ensure_files(&secrets, layout)?;
    files::ensure_file(&layout.bootstrapped_mark(), b"", Access::PRIVATE)?;
    if datastore.managed().is_some() {
        crate::managed::save_bootstrap_copy(&Home(layout.etcd()), &sealed)?;
    }
    ensure_agent_token(settings, datastore, &secrets, &token).await?;
    Ok(secrets)
}

/// Makes `server/tls` agree with the cluster's secrets.
pub fn ensure_files(secrets: &ClusterSecrets, layout: &Layout) -> Result<(), Cause> {
    let restored = secrets.ensure_on_disk(&layout.tls())?;
    for kept_as in &restored.set_aside {
        warn!(kept_as = %kept_as.display(), "replaced a file that differed from the datastore's copy");
    }
    if layout.bootstrapped_mark().exists() && !restored.written.is_empty() {
        info!(files = restored.written.len(), "restored CA files from the datastore");
    }
    Ok(())
}

pub fn open_retired(secrets: &ClusterSecrets, wrapped: Option<&[u8]>) -> Result<Vec<String>, Cause> {
    wrapped.map_or(Ok(Vec::new()), |wrapped| Ok(serde_json::from_str(&secrets.open_wrapped(wrapped)?)?))
}

/// One that the user gives replaces the cluster's, unless it was rotated out.
async fn ensure_agent_token(
    settings: &ServerSettings,
    datastore: &Datastore,
    secrets: &ClusterSecrets,
    token: &ClusterToken,
) -> Result<(), Cause> {
    let given = settings.agent_token.as_ref().map(|secret| JoinToken::parse(secret.expose())).transpose()?;
    let given = given.as_ref().map(JoinToken::expose);
    if given == Some(token.for_joining().expose()) {
        return Err(Error::SameTokens.into());
    }
    let retired = open_retired(secrets, datastore.get(RETIRED_TOKENS_KEY).await?.unzip().0.as_deref())?;
    let is_retired = |given: &&str| retired.iter().any(|old| old == given);
    if given.as_ref().is_some_and(is_retired) {
        warn!("the agent token in this server's settings was rotated out, and stays so; remove it from them");
    }
    let given = given.filter(|given| !is_retired(given));
    let plan = |stored: Option<&[u8]>| match (stored.map(|wrapped| secrets.open_wrapped(wrapped)).transpose()?, given) {
        (Some(stored), given) if given.is_none_or(|given| given == stored) => Ok(None),
        (_, Some(given)) => Ok(Some(secrets.wrap(given)?)),
        (_, None) => Ok(Some(secrets.wrap(&coracle_pki::random_hex::<16>()?)?)),
    };
    datastore.update(AGENT_TOKEN_KEY, plan).await?;
    save_agent_token(&settings.layout, secrets, &load_agent_password(datastore, secrets).await?)
}

pub async fn load_agent_password(datastore: &Datastore, secrets: &ClusterSecrets) -> Result<String, Cause> {
    Ok(secrets.open_wrapped(&datastore.get(AGENT_TOKEN_KEY).await?.unwrap_or_default().0)?)
}

pub fn save_agent_token(layout: &Layout, secrets: &ClusterSecrets, password: &str) -> Result<(), Cause> {
    let line = JoinToken::render_agents(secrets.authorities(&layout.tls())?.get(Role::Server), password) + "\n";
    Ok(files::ensure_file(&layout.agent_token(), line.as_bytes(), Access::PRIVATE)?)
}

/// The hash in our own file is not checked: it is stale if a first start was cut short.
fn check_token_names_ca(
    settings: &ServerSettings,
    token: &ClusterToken,
    authorities: &Authorities,
) -> Result<(), Error> {
    match settings.token.as_ref().filter(|_| !token.admits(authorities.get(Role::Server))) {
        Some(given) => Err(Error::ForeignToken(given.origin.clone())),
        None => Ok(()),
    }
}

pub fn save_token(settings: &ServerSettings, token: &ClusterToken, authorities: &Authorities) -> Result<(), Cause> {
    check_token_names_ca(settings, token, authorities)?;
    let line = format!("{}\n", token.render(authorities.get(Role::Server)));
    files::ensure_file(&settings.layout.token(), line.as_bytes(), Access::PRIVATE)?;
    Ok(files::ensure_link(&settings.layout.node_token(), Path::new("token"))?)
}

/// A node that met an empty cluster would delete every pod and its files, so a lost datastore is never replaced unasked.
pub fn check_is_new(layout: &Layout) -> Result<(), Error> {
    let mark = layout.bootstrapped_mark();
    if mark.exists() { Err(Error::LostDatastore(mark)) } else { Ok(()) }
}

pub fn load_token(settings: &ServerSettings) -> Result<Option<ClusterToken>, Cause> {
    match &settings.token {
        Some(secret) => Ok(Some(ClusterToken::parse(secret.expose())?)),
        None => load_token_file(&settings.layout),
    }
}

pub fn load_token_file(layout: &Layout) -> Result<Option<ClusterToken>, Cause> {
    let text = String::from_utf8_lossy(&files::load(&layout.token())?.unwrap_or_default()).into_owned();
    Ok(Some(text.trim()).filter(|text| !text.is_empty()).map(ClusterToken::parse).transpose()?)
}

pub fn unseal(sealed: &[u8], token: &ClusterToken, settings: &ServerSettings) -> Result<ClusterSecrets, Cause> {
    coracle_pki::unseal(sealed, token).map_err(|error| match error {
        coracle_pki::Error::WrongToken => {
            let given_by =
                settings.token.as_ref().map_or_else(|| "the data dir".to_owned(), |secret| secret.origin.to_string());
            Error::WrongToken { given_by, token_file: settings.layout.token() }.into()
        }
        other => other.into(),
    })
}
