//! A server without kube-apiserver reaches the others' through a balancer, at the port that its own would have.
//!
//! Format 1 of `/coracle/api-server` is the `HOST:PORT` of the server that last started one.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use coracle_api::Probe;
use coracle_config::ServerSettings;
use coracle_join::Links;
use coracle_pki::Kubeconfig;
use coracle_tunnel::Balancer;
use coracle_workflow::{Cause, wait_for};
use tokio::sync::watch;

use crate::datastore::Datastore;
use crate::parts::Tasks;

const KEY: &[u8] = b"/coracle/api-server";
const POLL: Duration = Duration::from_secs(2);
/// Giving up would take this server's etcd away from the one that is still to join.
const PATIENCE: Duration = Duration::from_secs(86_400);

/// Leaves this server's address for those without an API. A datastore that is full only delays that.
pub async fn announce(datastore: Datastore, address: SocketAddr) -> Result<(), Infallible> {
    while datastore.update(KEY, |_| Ok(Some(address.to_string().into()))).await.is_err() {
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

/// Returns once an API server answers. `servers` gets the addresses to start from.
pub async fn start(
    settings: &ServerSettings,
    datastore: Datastore,
    (server_ca, identity): (&str, &Kubeconfig),
    servers: watch::Sender<Vec<String>>,
    tasks: &mut Tasks,
) -> Result<(), Cause> {
    let (address, links) =
        (coracle_server::api_server_address(settings), Links::new(server_ca, &identity.login.holder, None, None)?);
    tasks.spawn_endless("balancing across the servers", Balancer::bind(address.port()).await?.run(links.backends()));
    tasks.spawn_endless("following the servers", links.run(servers.subscribe()));
    let given = settings.etcd.join.as_ref().map(ToString::to_string);
    tasks.spawn_endless("looking for an API server", async move {
        loop {
            if let Ok(last) = datastore.get(KEY).await {
                let last = last.map(|(address, _)| String::from_utf8_lossy(&address).into_owned());
                let seeds = Vec::from_iter(last.into_iter().chain(given.clone()));
                servers.send_if_modified(|known| std::mem::replace(known, seeds) != *known);
            }
            tokio::time::sleep(POLL).await;
        }
    });
    let probe = Probe::new(&identity.login, Some(format!("https://{address}/readyz"))).await?;
    let explain = |reason| format!("{reason}; join a server that runs one");
    Ok(wait_for("an API server", PATIENCE, || async { probe.check().await.map_err(explain) }).await?)
}
