use std::{io, net::SocketAddr};

/// Why cluster DNS could not be started or published.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot serve cluster DNS without an address to listen on; set --node-ip")]
    NoListenAddress,
    #[error("cannot serve cluster DNS on the wildcard address {address}; set --node-ip to an address of this machine")]
    WildcardAddress { address: SocketAddr },
    #[error(
        "cannot listen for cluster DNS on {protocol} {address}; check that the address is this machine's and that no \
         other program uses the port"
    )]
    Bind { protocol: &'static str, address: SocketAddr, source: io::Error },
    #[error("cannot start serving on the cluster DNS sockets")]
    Register { source: io::Error },
    #[error("cannot use {domain:?} as the cluster domain; set --cluster-domain to a name such as cluster.local")]
    Domain { domain: String },
    #[error("a task of cluster DNS ended unexpectedly; this is a bug, please report it")]
    Task { source: tokio::task::JoinError },
    #[error("cannot publish cluster DNS at {given:?}; set --cluster-dns to one address, or one of each IP family")]
    ServiceIps { given: Vec<std::net::IpAddr> },
    #[error(
        "cannot publish cluster DNS: the Service kube-system/kube-dns belongs to another DNS server; delete that \
         Service, or keep it and start with --disable coredns"
    )]
    ForeignService,
    #[error("cannot publish cluster DNS for a Node without a name and UID; pass the Node as the API server returns it")]
    UnregisteredNode,
    #[error("cannot {action} the {kind} kube-system/{name} for cluster DNS")]
    Api { action: &'static str, kind: &'static str, name: String, source: Box<kube::Error> },
}
