//! The cluster's shared secrets. The datastore holds the true copy, sealed under the token; `server/tls` follows it.

use std::path::Path;

use coracle_config::{Layout, Secret, ServerSettings};
use coracle_host::files::{self, Access};
use coracle_pki::{Authorities, ClusterSecrets, ClusterToken, OffsetDateTime, Role};
use coracle_store::PutOutcome;
use coracle_workflow::Cause;
use tracing::{info, warn};

use crate::Error;
use crate::datastore::Datastore;

/// Outside `/registry/`, which is Kubernetes's.
const KEY: &[u8] = b"/coracle/bootstrap";

/// Loads the bootstrap data, or creates and saves it. A power cut at any point leaves a state that this completes.
pub async fn ensure(
    settings: &ServerSettings,
    datastore: &Datastore,
    now: OffsetDateTime,
) -> Result<Authorities, Cause> {
    let (layout, given, tls) = (&settings.layout, settings.token.as_ref(), settings.layout.tls());
    // A server that loses the race to create the cluster comes round again, and takes the winner's.
    let (secrets, authorities, is_new) = loop {
        let stored = datastore.get(KEY).await?;
        let (token, secrets) = match (load_token(layout, given)?, &stored) {
            (None, Some(_)) => return Err(Error::NoToken(layout.token()).into()),
            (Some(token), Some((sealed, _))) => {
                let secrets = unseal(sealed, &token, layout, given)?;
                (token, secrets)
            }
            (token, None) => {
                check_is_new(layout)?;
                (token.map_or_else(ClusterToken::generate, Ok)?, ClusterSecrets::adopt_or_generate(&tls, now)?)
            }
        };
        let authorities = secrets.authorities(&tls)?;
        // The hash in our own file is not checked: it is stale if a first start was cut short.
        if let Some(given) = given.filter(|_| !token.admits(authorities.get(Role::Server))) {
            return Err(Error::ForeignToken(given.origin.clone()).into());
        }
        crate::ranges::ensure_unchanged(&settings.network, datastore).await?;

        // The token goes to disk before what it seals. The other way round, a generated one could be lost.
        let line = format!("{}\n", token.render(authorities.get(Role::Server)));
        files::ensure_file(&layout.token(), line.as_bytes(), Access::PRIVATE)?;
        files::ensure_link(&layout.node_token(), Path::new("token"))?;
        if stored.is_some()
            || datastore.put_if(KEY, 0, coracle_pki::seal(&secrets, &token)?).await? == PutOutcome::Stored
        {
            break (secrets, authorities, stored.is_none());
        }
    };
    if is_new {
        info!(token = %layout.token().display(), "created a new cluster; a backup is useless without its token");
    }
    files::ensure_file(&layout.bootstrapped_mark(), b"", Access::PRIVATE)?;

    let restored = secrets.ensure_on_disk(&tls)?;
    for kept_as in &restored.set_aside {
        warn!(kept_as = %kept_as.display(), "replaced a file that differed from the datastore's copy");
    }
    if !is_new && !restored.written.is_empty() {
        info!(files = restored.written.len(), "restored CA files from the datastore");
    }
    Ok(authorities)
}

/// A node that met an empty cluster would delete every pod and its files, so a lost datastore is never replaced unasked.
pub fn check_is_new(layout: &Layout) -> Result<(), Error> {
    let mark = layout.bootstrapped_mark();
    if mark.exists() { Err(Error::LostDatastore(mark)) } else { Ok(()) }
}

fn load_token(layout: &Layout, given: Option<&Secret>) -> Result<Option<ClusterToken>, Cause> {
    let text = match given {
        Some(secret) => secret.expose().to_owned(),
        None => String::from_utf8_lossy(&files::load(&layout.token())?.unwrap_or_default()).into_owned(),
    };
    Ok(Some(text.trim()).filter(|text| !text.is_empty()).map(ClusterToken::parse).transpose()?)
}

fn unseal(
    sealed: &[u8],
    token: &ClusterToken,
    layout: &Layout,
    given: Option<&Secret>,
) -> Result<ClusterSecrets, Cause> {
    coracle_pki::unseal(sealed, token).map_err(|error| match error {
        coracle_pki::Error::WrongToken => {
            let given_by = given.map_or_else(|| "the data dir".to_owned(), |secret| secret.origin.to_string());
            Error::WrongToken { given_by, token_file: layout.token() }.into()
        }
        other => other.into(),
    })
}
