//! Answers the paths under `/v1-coracle/`: admits nodes and servers, lists the servers, and takes nodes' tunnels.

mod access;
mod limiter;
mod names;
mod tokens;

use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use coracle_api::{Api, Client};
use coracle_bundle::Release;
use coracle_config::NodeName;
use coracle_feed::{Feed, Pages};
use coracle_join::protocol::{
    FeedRequest, NameClaim, NodeGrant, NodeRequest, PerIdentity, ServerGrant, ServerRequest, Shared,
};
use coracle_pki::{Authorities, BootstrapToken, ClusterToken, Identity, OffsetDateTime, Profile, Role};
use coracle_tunnel::Hub;
use coracle_workflow::{Cause, Report};
use futures::future::BoxFuture;
use http::StatusCode;
use k8s_openapi::api::core::v1::Node;
pub use names::{Standing, claim_name, tie_name_to_node};
pub use tokens::{TokenEntry, Tokens};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout};
use tracing::info;

use self::limiter::Limiter;
use crate::{node_identities, node_user};

/// Checking a server token takes a core and 19 MiB for a moment.
const CHECKS_AT_ONCE: usize = 2;
/// The bound on the wait for a turn, and on each request to the API or the datastore.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 16;

/// What the desk needs from the datastore.
pub trait Vault: Send + Sync {
    fn sealed_bootstrap(&self) -> BoxFuture<'_, Result<Vec<u8>, Cause>>;
    fn agent_password(&self) -> BoxFuture<'_, Result<String, Cause>>;
    /// The members' client URLs, or `None` if the servers run no etcd.
    fn etcd_members(&self) -> BoxFuture<'_, Result<Option<Vec<String>>, Cause>>;
    /// Whether it can take writes, as last seen.
    fn is_well(&self) -> bool;
    /// In Prometheus's text format.
    fn metrics(&self) -> BoxFuture<'_, Result<String, Cause>>;
}

/// The message gives the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct Denial(pub StatusCode, pub String);

impl Denial {
    fn forbidden(message: impl Into<String>) -> Self {
        Self(StatusCode::FORBIDDEN, message.into())
    }

    pub fn is_passing(&self) -> bool {
        self.0 == StatusCode::SERVICE_UNAVAILABLE
    }
}

/// Runs a request to the API or the datastore, whose failure is not the caller's fault.
async fn ask<T, E: Into<Cause>>(request: impl Future<Output = Result<T, E>>) -> Result<T, Denial> {
    let outcome = timeout(PATIENCE, request).await.map_err(Cause::from).and_then(|outcome| outcome.map_err(Into::into));
    outcome.map_err(|error| {
        tracing::debug!(error = %Report(&*error), "cannot serve a joining node");
        Denial(StatusCode::SERVICE_UNAVAILABLE, "the server is not ready; wait, or see its log".to_owned())
    })
}

pub struct Desk {
    authorities: Arc<Authorities>,
    settings: Shared,
    controller: Client,
    vault: Box<dyn Vault>,
    pub(crate) hub: Arc<Hub>,
    pub feed: Feed,
    pub(crate) servers: watch::Receiver<Vec<String>>,
    failures: Mutex<Limiter>,
    turns: Semaphore,
    /// Held by the checks themselves, which run on when their caller has gone.
    unsealing: Arc<Semaphore>,
}

/// The node that a certificate names.
pub(crate) fn node_name(identity: &Identity) -> Option<&str> {
    identity.user.strip_prefix("system:node:").filter(|_| identity.groups.iter().any(|group| group == "system:nodes"))
}

impl Desk {
    pub fn new(
        authorities: Arc<Authorities>,
        settings: Shared,
        controller: Client,
        vault: Box<dyn Vault>,
        servers: watch::Receiver<Vec<String>>,
    ) -> Self {
        let (failures, turns) = (Mutex::default(), Semaphore::new(CHECKS_AT_ONCE));
        let unsealing = Semaphore::new(CHECKS_AT_ONCE).into();
        let (hub, feed) = Default::default();
        Self { authorities, settings, controller, vault, hub, feed, servers, failures, turns, unsealing }
    }

    pub fn hub(&self) -> Arc<Hub> {
        self.hub.clone()
    }

    pub(crate) fn is_well(&self) -> bool {
        self.vault.is_well()
    }

    /// Runs a check of a secret, unless `peer` has failed too many.
    async fn limited<T>(&self, peer: IpAddr, check: impl Future<Output = Result<T, Denial>>) -> Result<T, Denial> {
        let failures = || self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        let allow = || match failures().allows(peer, Instant::now()) {
            true => Ok(()),
            false => Err(Denial(
                StatusCode::TOO_MANY_REQUESTS,
                format!("too many joins from {peer} have failed; wait a minute"),
            )),
        };
        allow()?;
        let _turn = ask(self.turns.acquire()).await?;
        // Others may have failed while this one waited.
        allow()?;
        // In advance, or a caller could guess for free by hanging up on a slow answer.
        failures().charge(peer, Instant::now());
        let outcome = check.await;
        match &outcome {
            Err(denial) if !denial.is_passing() => info!(%peer, reason = denial.1, "refused a join"),
            _ => failures().refund(peer),
        }
        outcome
    }

    /// The sealed bootstrap data, if `password` opens it. So a new token counts on every server at once.
    async fn open_with(&self, password: &str) -> Result<Option<Vec<u8>>, Denial> {
        let (sealed, token) =
            (ask(self.vault.sealed_bootstrap()).await?, ClusterToken::from_password(password.to_owned()));
        let turn = ask(self.unsealing.clone().acquire_owned()).await?;
        ask(tokio::task::spawn_blocking(move || {
            let _turn = turn;
            coracle_pki::unseal(&sealed, &token).is_ok().then_some(sealed)
        }))
        .await
    }

    async fn check_node_token(&self, token: &str) -> Result<(), Denial> {
        if coracle_pki::secrets_match(token, &ask(self.vault.agent_password()).await?) {
            return Ok(());
        }
        if let Some(bootstrap) = BootstrapToken::parse(token)
            && Tokens::new(self.controller.clone()).admits(&bootstrap).await?
        {
            return Ok(());
        }
        let wrong = "the token is not valid in this cluster; copy server/agent-token from a server again";
        self.open_with(token).await?.map(drop).ok_or_else(|| Denial::forbidden(wrong))
    }

    pub(crate) async fn admit_node(
        &self,
        peer: IpAddr,
        caller: Option<&Identity>,
        request: NodeRequest,
    ) -> Result<NodeGrant, Denial> {
        let NodeRequest { token, claim, addresses, public_keys: keys, release } = request;
        let malformed =
            |what: &str| Denial(StatusCode::BAD_REQUEST, format!("the request has {what}; upgrade the node"));
        if !NodeName::parse(&claim.name).is_ok_and(|name| name.as_str() == claim.name)
            || addresses.len() > MAX_ADDRESSES
        {
            return Err(malformed("a bad name or too many addresses"));
        }
        let now = OffsetDateTime::now_utc();
        // The certificate of a node that was deleted counts for nothing here, and a lapsed one only with the password.
        let is_known = match caller.filter(|caller| node_name(caller) == Some(&claim.name)) {
            Some(caller) if caller.expires < now && !names::is_held_by(&self.controller, &claim).await? => false,
            Some(_) => names::is_in_use(&self.controller, &claim.name).await?,
            None => false,
        };
        if !is_known {
            let missing =
                || Denial::forbidden("this node was deleted, or its certificate is not valid here; give it a token");
            self.limited(peer, async { self.check_node_token(&token.ok_or_else(missing)?).await }).await?;
        }
        let (own, name) = (Release::own(), &claim.name);
        if let Some(release) = release.filter(|release| release.is_newer_than(&own)) {
            let message =
                format!("this agent runs {release}, which is newer than the server's {own}; upgrade the servers first");
            return Err(Denial(StatusCode::UPGRADE_REQUIRED, message));
        }
        let certify = |role, profile: Profile, key: &str| {
            self.authorities.get(role).certify(&profile, key, now).map_err(|_| malformed("a bad key"))
        };
        let PerIdentity { kubelet, kube_proxy, dns, serving } = node_identities(name, &addresses);
        let certificates = PerIdentity {
            kubelet: certify(Role::Client, kubelet, &keys.kubelet)?,
            kube_proxy: certify(Role::Client, kube_proxy, &keys.kube_proxy)?,
            dns: certify(Role::Client, dns, &keys.dns)?,
            serving: certify(Role::Kubelet, serving, &keys.serving)?,
        };
        match claim_name(&self.controller, &claim, if is_known { Standing::Known } else { Standing::Stranger }).await {
            Err(denial) if !denial.is_passing() => return self.limited(peer, async { Err(denial) }).await,
            outcome => outcome?,
        }
        if !is_known {
            info!(%peer, user = node_user(name), "a node has joined");
        }
        let [server_ca, client_ca] =
            [Role::Server, Role::Client].map(|role| self.authorities.get(role).pem().to_owned());
        let (settings, servers) = (self.settings.clone(), self.servers.borrow().clone());
        Ok(NodeGrant {
            server_ca,
            client_ca,
            certificates,
            settings,
            servers,
            lifetime: Some(self.authorities.lifetime().as_secs()),
        })
    }

    /// A certificate outlasts its Node, so it does not show who has the name today.
    pub(crate) async fn check_holds(&self, claim: &NameClaim) -> Result<(), Denial> {
        let refusal = || Denial::forbidden("this machine does not hold that node's name; restart it to join again");
        names::is_held_by(&self.controller, claim).await?.then_some(()).ok_or_else(refusal)
    }

    /// A page may hold keys, so the name is checked after the wait.
    pub(crate) async fn news(
        &self,
        caller: &Identity,
        FeedRequest { claim, knows }: FeedRequest,
    ) -> Result<Pages, Denial> {
        if node_name(caller) != Some(&claim.name) {
            return Err(Denial::forbidden("only a node can read its feed; use its certificate"));
        }
        let news = self.feed.news(&claim.name, &knows).await;
        if !news.is_empty() {
            self.check_holds(&claim).await?;
        }
        Ok(news)
    }

    /// Kubernetes lets no node delete itself.
    pub(crate) async fn dismiss(&self, caller: &Identity, claim: NameClaim) -> Result<(), Denial> {
        if node_name(caller) != Some(&claim.name) {
            return Err(Denial::forbidden("only a node itself can leave; use its certificate"));
        }
        self.check_holds(&claim).await?;
        ask(coracle_api::delete(&Api::<Node>::all(self.controller.clone()), &claim.name)).await
    }

    /// For whoever may get kube-apiserver's own `/metrics`.
    pub(crate) async fn metrics(&self, caller: Option<&Identity>, bearer: Option<&str>) -> Result<String, Denial> {
        access::check_may_get(&self.controller, caller, bearer, "/metrics").await?;
        ask(self.vault.metrics()).await
    }

    pub(crate) async fn admit_server(&self, peer: IpAddr, request: ServerRequest) -> Result<ServerGrant, Denial> {
        let wrong = "the token is not this cluster's server token; copy server/token from a server again";
        let open = async { self.open_with(&request.token).await?.ok_or_else(|| Denial::forbidden(wrong)) };
        let bootstrap = String::from_utf8_lossy(&self.limited(peer, open).await?).into_owned();
        let conflict = |message: String| Denial(StatusCode::CONFLICT, message);
        let no_etcd = "that server runs no etcd to join; restart it with --cluster-init, or give both the same --datastore-endpoint";
        let etcd = ask(self.vault.etcd_members()).await?.ok_or_else(|| conflict(no_etcd.to_owned()))?;
        self.settings.admits(&request.settings).map_err(conflict)?;
        if let Some(claim) = &request.claim {
            // The newcomer may bring the cluster's first API server, and checks again once there is one.
            claim_name(&self.controller, claim, Standing::Stranger)
                .await
                .or_else(|denial| if denial.is_passing() { Ok(()) } else { Err(denial) })?;
        }
        info!(%peer, "a server is joining");
        Ok(ServerGrant { bootstrap, etcd })
    }
}
