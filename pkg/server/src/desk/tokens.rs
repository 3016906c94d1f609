//! Bootstrap tokens, in Kubernetes's own Secrets. They admit agents, and give no rights in the API.

use std::time::Duration;

use coracle_api::{Api, Client};
use coracle_pki::BootstrapToken;
use coracle_workflow::Cause;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::{Denial, ask};

const TYPE: &str = "bootstrap.kubernetes.io/token";
/// An expired token is kept for this long, so that whoever still uses it is told why it fails.
const KEPT_AFTER_EXPIRY: Duration = Duration::from_secs(7 * 86_400);

pub struct TokenEntry {
    pub id: String,
    pub description: String,
    pub expires: Option<Timestamp>,
    version: String,
}

impl TokenEntry {
    /// `None` once it has expired, and [`Duration::MAX`] if it never does.
    pub fn time_left(&self) -> Option<Duration> {
        self.expires.map_or(Some(Duration::MAX), |at| at.duration_since(Timestamp::now()).try_into().ok())
    }
}

fn field(secret: &Secret, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&secret.data.as_ref()?.get(name)?.0).into_owned())
}

fn entry(secret: &Secret) -> TokenEntry {
    TokenEntry {
        id: field(secret, "token-id").unwrap_or_default(),
        description: field(secret, "description").unwrap_or_default(),
        // A time that cannot be read must not mean never.
        expires: field(secret, "expiration").map(|text| text.parse().unwrap_or(Timestamp::UNIX_EPOCH)),
        version: secret.metadata.resource_version.clone().unwrap_or_default(),
    }
}

fn secret_name(id: &str) -> String {
    format!("bootstrap-token-{id}")
}

pub struct Tokens(Api<Secret>);

impl Tokens {
    pub fn new(client: Client) -> Self {
        Self(Api::namespaced(client, "kube-system"))
    }

    /// A `ttl` of zero never ends.
    pub async fn create(&self, token: &BootstrapToken, ttl: Duration, description: &str) -> Result<(), Cause> {
        for old in self
            .list()
            .await?
            .iter()
            .filter(|old| old.expires.is_some_and(|at| at < Timestamp::now() - KEPT_AFTER_EXPIRY))
        {
            self.delete(&old.id).await?;
        }
        let mut data = json!({
            "token-id": token.id, "token-secret": token.secret, "description": description, "usage-bootstrap-authentication": "true",
        });
        if !ttl.is_zero() {
            data["expiration"] = format!("{:.0}", Timestamp::now().checked_add(ttl)?).into();
        }
        let secret = json!({ "metadata": { "name": secret_name(&token.id) }, "type": TYPE, "stringData": data });
        let created = coracle_api::create(&self.0, &serde_json::from_value(secret)?).await?;
        created.map(drop).ok_or_else(|| format!("there is a token {} already; delete it first", token.id).into())
    }

    pub async fn list(&self) -> Result<Vec<TokenEntry>, Cause> {
        Ok(coracle_api::list_with(&self.0, &format!("type={TYPE}")).await?.iter().map(entry).collect())
    }

    pub async fn delete(&self, id: &str) -> Result<(), Cause> {
        let found = self.list().await?.into_iter().find(|entry| entry.id == id);
        let found = found.ok_or("there is no such token; `coracle token list` shows them")?;
        Ok(coracle_api::delete_unchanged(&self.0, &secret_name(id), &found.version).await?)
    }

    /// Only the holder of the whole token learns that it has expired.
    pub(super) async fn admits(&self, token: &BootstrapToken) -> Result<bool, Denial> {
        let is_it = |secret: &Secret| {
            secret.type_.as_deref() == Some(TYPE)
                && field(secret, "usage-bootstrap-authentication").as_deref() == Some("true")
                && field(secret, "token-secret")
                    .is_some_and(|stored| coracle_pki::secrets_match(&stored, &token.secret))
        };
        match ask(self.0.get_opt(&secret_name(&token.id))).await?.filter(is_it).as_ref().map(entry) {
            Some(TokenEntry { expires: Some(at), .. }) if at <= Timestamp::now() => {
                Err(Denial::forbidden(format!("the token expired at {at}; make another with `coracle token create`")))
            }
            found => Ok(found.is_some()),
        }
    }
}
