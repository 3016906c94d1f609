//! The control plane: the HTTPS listener, the upstream components behind it, and their identities.
//!
//! Invariant: no request reaches kube-apiserver with an identity that its TLS connection did not prove. This crate does
//! not know what the datastore is.

mod components;
mod control_plane;
mod desk;
mod egress;
mod identities;
mod listener;
mod objects;
mod presence;

use std::io;
use std::net::SocketAddr;

pub use control_plane::{ControlPlane, LeaderElection, Storage, api_server_address, check_ports};
use coracle_host::files::FileError;
use coracle_host::ports::PortInUse;
pub use desk::{Denial, Desk, Standing, TokenEntry, Tokens, Vault, claim_name, tie_name_to_node};
pub use egress::{Egress, has_egress};
pub use identities::{Identities, node_identities, node_user};
pub use listener::{ApiState, Front, Listener, TlsPolicy};
pub use objects::keep_api_endpoints;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    PortInUse(#[from] PortInUse),
    #[error("cannot listen on {address}: {cause}; choose another with --bind-address or --https-listen-port")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("the listener cannot follow `--kube-apiserver-arg {flag}`: {problem}")]
    TlsPolicy { flag: &'static str, problem: &'static str },
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Pki(#[from] coracle_pki::Error),
    #[error(transparent)]
    Api(#[from] coracle_api::Error),
    #[error(transparent)]
    Supervisor(#[from] coracle_supervisor::Error),
    #[error(transparent)]
    File(#[from] FileError),
}
