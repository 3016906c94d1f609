//! An agent's start sequence. Format 1 of `agent/servers.json` is [`Remembered`].

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use coracle_agent::{Credentials, Machine, Node};
use coracle_bundle::Bundle;
use coracle_config::{AgentSettings, Layout, NetworkSettings};
use coracle_host::files::{self, Access};
use coracle_host::ports;
use coracle_join::{Applicant, Enrolment, Links, Problem, persist};
use coracle_network::NodeAddresses;
use coracle_pki::{Credential, CredentialFiles, JoinToken, Kubeconfig, OffsetDateTime, Role, Summary};
use coracle_tunnel::Balancer;
use coracle_workflow::{Cause, keep_history_in, step};
use futures::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

use crate::children::Children;
use crate::parts::Parts;
use crate::{node_name, node_start, renewal};

const FORMAT: u32 = 1;
/// How long a node that has joined before lets the servers hold up its pods.
const REJOIN_DEADLINE: Duration = Duration::from_secs(10);
/// A node that is cut off keeps its static pods.
const PATIENCE: Duration = Duration::from_secs(3650 * 86_400);

#[derive(Default, Serialize, Deserialize)]
struct Remembered {
    format: u32,
    servers: Vec<String>,
}

pub async fn start(settings: &AgentSettings, parts: &mut Parts) -> Result<(), Cause> {
    let layout = &settings.layout;
    let (bundle, machine, token) = step("checking this machine", check(settings, parts)).await?;
    parts.occupy(layout, &layout.agent())?;
    keep_history_in(layout.history());
    let (name, servers) = (node_name::ensure(&settings.node, layout)?, load_servers(layout)?);

    let (enrolment, network, addresses) =
        step("joining the cluster", enrol(settings, token.as_ref(), &servers)).await?;
    let (shared, credentials) = (&enrolment.grant.settings, save_credentials(settings, &enrolment)?);
    addresses.check_ranges_are_free(&network)?;
    if shared.serves_dns {
        coracle_agent::check_dns_port(&addresses)?;
    }
    let children =
        step("unpacking the programs", async { Children::new(layout, &bundle, &network, &addresses) }).await?;
    let children = parts.adopt(children);
    let node = Node {
        name: &name,
        layout,
        log: &settings.log,
        network: &network,
        shared: shared.features(),
        api_port: shared.api_port,
        node: &settings.node,
        machine: &machine,
        addresses: &addresses,
        credentials: &credentials,
        programs: &children.programs,
        supervisor: &children.supervisor,
    };

    let tunnels = node_start::tunnels(&node, node.tunnel_dial().await?)?;
    let links = Links::new(&enrolment.grant.server_ca, &credentials.kubelet.login.holder, Some(tunnels), None)?;
    let servers = [servers, enrolment.grant.servers.clone()].concat();
    parts.front.spawn_endless("remembering the servers", remember(servers_file(layout), links.recall(servers)));
    let (own, held) = (settings.clone(), [&addresses.ips[..], &settings.node.external_ips].concat());
    let lifetime = enrolment.grant.lifetime();
    parts.front.spawn_endless("renewing certificates", async move {
        renewal::keep(lifetime, || renew(&own, token.as_ref(), &held)).await
    });
    parts.front.spawn_endless(
        "balancing across the servers",
        Balancer::bind(settings.balancer_port).await?.run(links.backends()),
    );
    parts.front.spawn_endless("following the servers", links.run(watch::channel(vec![settings.server.to_string()]).1));

    let filter = step("preparing the pod network", node.prepare()).await?;
    if let Some((images, arrivals)) = step("starting the container runtime", node.start_runtime()).await? {
        parts.front.spawn("watching for image archives", images.follow(arrivals));
    }
    Ok(step("starting the node", node_start::start(&node, filter, None, PATIENCE, &mut parts.front)).await?)
}

fn servers_file(layout: &Layout) -> PathBuf {
    layout.agent().join("servers.json")
}

pub fn load_servers(layout: &Layout) -> Result<Vec<String>, Cause> {
    let found = files::load(&servers_file(layout))?.and_then(|json| serde_json::from_slice::<Remembered>(&json).ok());
    Ok(found.unwrap_or_default().servers)
}

fn applicant(settings: &AgentSettings) -> Result<Applicant, Cause> {
    Ok(Applicant::ensure(&settings.layout.agent(), node_name::ensure_claim(&settings.node, &settings.layout)?)?)
}

/// Asks the servers in turn, if the certificates are due.
async fn renew(settings: &AgentSettings, token: Option<&JoinToken>, addresses: &[IpAddr]) -> Result<(), Cause> {
    let applicant = applicant(settings)?;
    let is_due = |last: &Enrolment| {
        Summary::of(&last.credentials.kubelet.cert)
            .is_none_or(|found| found.is_due(last.grant.lifetime(), OffsetDateTime::now_utc()))
    };
    let mut enrolment =
        applicant.load_last()?.filter(|last| !is_due(last)).ok_or_else(|| Cause::from("no server is known"));
    for address in load_servers(&settings.layout)?.into_iter().chain([settings.server.to_string()]) {
        if enrolment.is_err() {
            let joined = tokio::time::timeout(REJOIN_DEADLINE, applicant.join(&address, token, addresses)).await;
            enrolment = joined.map_err(Cause::from).and_then(|joined| Ok(joined?));
        }
    }
    coracle_agent::share_dns_certificate(&save_credentials(settings, &enrolment?)?)?;
    Ok(())
}

/// Writes nothing.
async fn check(settings: &AgentSettings, parts: &mut Parts) -> Result<(Bundle, Machine, Option<JoinToken>), Cause> {
    let layout = &settings.layout;
    Machine::check_privileges()?;
    let (token, bundle) =
        (settings.token.as_ref().map(|token| JoinToken::parse(token.expose())).transpose()?, Bundle::own()?);
    bundle.check(&layout.bundles())?;
    parts.data_dir.lock_if_present(layout)?;
    coracle_supervisor::stop_leftovers(&layout.processes()).await?;
    Machine::check_alone(layout)?;
    let balancer = (Ipv4Addr::LOCALHOST, settings.balancer_port).into();
    ports::check_free(balancer, "the balancer", "choose another with --lb-server-port")?;
    Ok((bundle, Machine::inspect(&settings.node, layout).await?, token))
}

async fn enrol(
    settings: &AgentSettings,
    token: Option<&JoinToken>,
    others: &[String],
) -> Result<(Enrolment, NetworkSettings, NodeAddresses), Cause> {
    let (applicant, server) = (applicant(settings)?, settings.server.to_string());
    // The cluster's address families decide the node's addresses, so a first join takes two requests.
    let (last, is_first) = match applicant.load_last()? {
        Some(last) => (last, false),
        None => (persist(|| applicant.join(&server, token, &[])).await?, true),
    };
    let addresses = coracle_network::load_addresses(&settings.addresses, &last.grant.settings.network()?).await?;
    let all: Vec<IpAddr> = [&addresses.ips[..], &settings.node.external_ips].concat();
    let enrolment = match is_first {
        true => persist(|| applicant.join(&server, token, &all)).await?,
        false => match rejoin(&applicant, &server, others, token, &all).await? {
            // The old keys go only now that a server is there to certify new ones.
            Some(_) if renewal::is_rotation_requested(&settings.layout) => {
                renewal::drop_requested_keys(&settings.layout)?;
                let successor = self::applicant(settings)?;
                match rejoin(&successor, &server, others, token, &all).await? {
                    Some(renewed) => renewed,
                    None => persist(|| successor.join(&server, token, &all)).await?,
                }
            }
            current => current.unwrap_or(last),
        },
    };
    let network = enrolment.grant.settings.network()?;
    let addresses = coracle_network::load_addresses(&settings.addresses, &network).await?;
    Ok((enrolment, network, addresses))
}

/// `None` if no server says either yes or no.
async fn rejoin(
    applicant: &Applicant,
    server: &str,
    others: &[String],
    token: Option<&JoinToken>,
    addresses: &[IpAddr],
) -> Result<Option<Enrolment>, Cause> {
    let is_verdict = |error: &coracle_join::Error| {
        use Problem::{ForeignServer, ForeignToken, Refused};
        matches!(error, coracle_join::Error::Remote { problem: ForeignServer | ForeignToken | Refused(_), .. })
    };
    let attempt =
        async |address: &str| match tokio::time::timeout(REJOIN_DEADLINE, applicant.join(address, token, addresses))
            .await
        {
            Ok(Err(error @ coracle_join::Error::Remote { problem: Problem::TooNew(_), .. })) => Ok(Err(error)),
            Ok(Err(error)) if is_verdict(&error) && address == server => Ok(Err(error)),
            Ok(outcome) => outcome.map(Ok).map_err(|error| error.to_string()),
            Err(_) => Err(format!("https://{address} does not answer")),
        };
    let reason = match attempt(server).await {
        Ok(verdict) => return Ok(Some(verdict?)),
        Err(reason) => reason,
    };
    let rest: Vec<_> =
        others.iter().filter(|other| *other != server).map(|other| attempt(other).boxed_local()).collect();
    if !rest.is_empty()
        && let Ok((verdict, _)) = futures::future::select_ok(rest).await
    {
        return Ok(Some(verdict?));
    }
    warn!(reason, "no server can be reached; starting from what this node knew");
    Ok(None)
}

fn save_credentials(
    settings: &AgentSettings,
    Enrolment { grant, credentials }: &Enrolment,
) -> Result<Credentials, Cause> {
    let (dir, balancer) = (settings.layout.agent(), (Ipv4Addr::LOCALHOST, settings.balancer_port).into());
    let kubeconfig = |name, identity: &Credential| {
        let at = CredentialFiles::new(&dir, &format!("client-{name}"));
        files::ensure_file(&at.cert, identity.cert.as_bytes(), Access::PUBLIC)?;
        Kubeconfig::ensure(&dir, name, balancer, &grant.server_ca, at)
    };
    let (serving, client_ca) = (CredentialFiles::new(&dir, "serving-kubelet"), dir.join(Role::Client.cert_file()));
    files::ensure_file(&serving.cert, credentials.serving.cert.as_bytes(), Access::PUBLIC)?;
    files::ensure_file(&client_ca, grant.client_ca.as_bytes(), Access::PUBLIC)?;
    Ok(Credentials {
        kubelet: kubeconfig("kubelet", &credentials.kubelet)?,
        kube_proxy: kubeconfig("kube-proxy", &credentials.kube_proxy)?,
        dns: kubeconfig("dns", &credentials.dns)?,
        serving,
        client_ca,
    })
}

async fn remember(file: PathBuf, mut servers: watch::Receiver<Vec<String>>) -> Infallible {
    while servers.changed().await.is_ok() {
        let json = serde_json::to_vec(&Remembered { format: FORMAT, servers: servers.borrow_and_update().clone() });
        if let Err(error) = files::ensure_file(&file, &json.expect("it is valid JSON"), Access::PRIVATE) {
            warn!(%error, "cannot remember the servers");
        }
    }
    std::future::pending().await
}
