//! Puts the server together and owns its tasks.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::{
    net::{TcpListener, UdpSocket},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Sockets,
    extras::Outside,
    forward::Forwarder,
    resolv_conf::OwnAddresses,
    responder::Responder,
    tcp, udp, watch,
    zone::{Cluster, Zone},
};

/// The port on which each node serves cluster DNS. The `kube-dns` Service maps port 53 to it.
pub const PORT: u16 = 10053;

/// What the server needs to know about its node and cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The addresses to give to [`Sockets::bind`].
    pub listen: Vec<SocketAddr>,
    /// The cluster domain, such as `cluster.local`.
    pub domain: String,
    /// The cluster IPs of the `kube-dns` Service.
    pub service_ips: Vec<IpAddr>,
    /// The networks that may ask, besides loopback and the listen addresses.
    pub clients: Vec<IpNet>,
    /// The file that names the upstream servers.
    pub resolv_conf: PathBuf,
    /// The file with the user's hosts and stub domains. It may be missing.
    pub extras: PathBuf,
}

/// Serves DNS until `stop` is cancelled. `client` needs to list and watch Services and EndpointSlices.
///
/// An absent API server or upstream is not an error. Stopping, or dropping the future, abandons the queries in
/// progress and closes the sockets.
pub async fn run(
    sockets: Sockets,
    settings: Settings,
    client: kube::Client,
    stop: CancellationToken,
) -> Result<(), Error> {
    let zone = Zone::new(&settings.domain, &settings.service_ips)?;
    let listen = [sockets.addresses(), settings.listen].concat();
    let clients = settings.clients.into_iter().chain(listen.iter().map(|address| address.ip().into())).collect();
    let forwarder = Forwarder::new(settings.resolv_conf, OwnAddresses { listen, service_ips: settings.service_ips });
    let cluster = Arc::new(Mutex::new(Cluster::default()));
    let responder = Arc::new(Responder::new(zone, cluster.clone(), Outside::new(forwarder, settings.extras), clients));
    let connections = Arc::new(tcp::Connections::default());

    let mut tasks = JoinSet::new();
    for pair in sockets.pairs {
        let socket = UdpSocket::from_std(pair.udp).map_err(|source| Error::Register { source })?;
        let listener = TcpListener::from_std(pair.tcp).map_err(|source| Error::Register { source })?;
        tasks.spawn(udp::serve(socket, responder.clone()));
        tasks.spawn(tcp::serve(listener, responder.clone(), connections.clone()));
    }
    tasks.spawn(watch::follow(client.clone(), cluster.clone(), |cluster| &mut cluster.services));
    tasks.spawn(watch::follow(client, cluster, |cluster| &mut cluster.slices));

    let outcome = tokio::select! {
        () = stop.cancelled() => Ok(()),
        Some(Err(source)) = tasks.join_next() => Err(Error::Task { source }),
    };
    tasks.shutdown().await;
    outcome
}

#[cfg(test)]
mod tests;
