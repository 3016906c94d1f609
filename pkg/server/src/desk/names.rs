//! Node passwords: the first machine to use a name keeps it until its Node is deleted.
//!
//! Format 1 is a Secret whose `hash` is `1:`, and the SHA-256 of the name, a newline and the password.

use coracle_api::{Api, Client};
use coracle_join::protocol::NameClaim;
use coracle_workflow::Cause;
use http::StatusCode;
use k8s_openapi::api::core::v1::{Node, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

use super::{Denial, ask};

/// What is known of the claimant, besides its password.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Stranger,
    /// It has the node's certificate, or the CA. A Node that has no password is then its own.
    Known,
    /// It has restored the cluster, perhaps in place of a machine of the same name.
    Heir,
}

fn secrets(client: &Client) -> Api<Secret> {
    Api::namespaced(client.clone(), "kube-system")
}

fn secret_name(node: &str) -> String {
    format!("{node}.node-password.coracle")
}

/// The password is random, so a slow hash would add nothing.
fn hash(NameClaim { name, password }: &NameClaim) -> String {
    format!("1:{}", coracle_pki::sha256_hex(format!("{name}\n{password}").as_bytes()))
}

fn holds(secret: &Secret, hash: &str) -> bool {
    let stored = secret.data.as_ref().and_then(|data| data.get("hash"));
    stored.is_some_and(|stored| coracle_pki::secrets_match(&String::from_utf8_lossy(&stored.0), hash))
}

async fn has_node(client: &Client, name: &str) -> Result<bool, Denial> {
    Ok(ask(Api::<Node>::all(client.clone()).get_opt(name)).await?.is_some())
}

/// A password that was tied to a Node counts only along with it.
pub async fn is_in_use(client: &Client, name: &str) -> Result<bool, Denial> {
    let secret = ask(secrets(client).get_opt(&secret_name(name))).await?;
    Ok(secret.is_some_and(|secret| secret.metadata.owner_references.is_none()) || has_node(client, name).await?)
}

pub async fn is_held_by(client: &Client, claim: &NameClaim) -> Result<bool, Denial> {
    Ok(ask(secrets(client).get_opt(&secret_name(&claim.name))).await?.is_some_and(|found| holds(&found, &hash(claim))))
}

pub async fn claim_name(client: &Client, claim: &NameClaim, standing: Standing) -> Result<(), Denial> {
    let (name, hash) = (&claim.name, hash(claim));
    let (secrets, secret) = (secrets(client), secret_name(name));
    let taken = |remedy: String| {
        Denial(
            StatusCode::CONFLICT,
            format!(
                "another machine has the node name {name}; choose another with --node-name, or if that machine is gone, run `{remedy}`"
            ),
        )
    };
    // A second pass is for losing the race to create it.
    for _ in 0..2 {
        let Some(found) = ask(secrets.get_opt(&secret)).await? else {
            if standing == Standing::Stranger && has_node(client, name).await? {
                break;
            }
            let metadata = ObjectMeta { name: Some(secret.clone()), ..ObjectMeta::default() };
            let wanted =
                Secret { metadata, string_data: Some([("hash".to_owned(), hash.clone())].into()), ..Secret::default() };
            match ask(coracle_api::create(&secrets, &wanted)).await? {
                Some(_) => return Ok(()),
                None => continue,
            }
        };
        if found.metadata.owner_references.is_some() && !has_node(client, name).await? {
            let message = format!("the name {name} is about to be free; wait a moment");
            // Kubernetes would delete it too, but only once a controller manager runs.
            let version = found.metadata.resource_version.unwrap_or_default();
            ask(coracle_api::delete_unchanged(&secrets, &secret, &version)).await?;
            return Err(Denial(StatusCode::SERVICE_UNAVAILABLE, message));
        } else if holds(&found, &hash) {
            return Ok(());
        } else if standing == Standing::Heir {
            return ask(coracle_api::merge(&secrets, &secret, &json!({ "stringData": { "hash": hash } })))
                .await
                .map(drop);
        } else if has_node(client, name).await? {
            break;
        }
        return Err(taken(format!("kubectl -n kube-system delete secret {secret}")));
    }
    Err(taken(format!("kubectl delete node {name}")))
}

/// Has Kubernetes delete the password along with the Node.
pub async fn tie_name_to_node(client: &Client, name: &str, uid: &str) -> Result<(), Cause> {
    let owner = json!({ "apiVersion": "v1", "kind": "Node", "name": name, "uid": uid });
    coracle_api::merge(&secrets(client), &secret_name(name), &json!({ "metadata": { "ownerReferences": [owner] } }))
        .await?;
    Ok(())
}
