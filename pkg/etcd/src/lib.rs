//! A client for etcd's API, and the etcd that servers run themselves: its start, its members and its upkeep.
//!
//! Invariant: this crate knows nothing of what Coracle stores there. The members change one at a time, and never in a
//! way that costs the quorum.

mod auth;
mod home;
mod managed;
mod member;
mod membership;
mod relay;
mod staging;
mod target;
mod upkeep;

use std::path::PathBuf;
use std::time::Duration;

use coracle_host::files::FileError;
pub use home::{Home, Record};
pub use managed::{CLIENT_PORT, Managed, PEER_PORT, Tools};
pub use member::{Item, Member, Usage};
pub use membership::{Removal, Seat, plan_removal, remove_node, seats, survey};
pub use staging::Staging;
pub use target::Target;
pub use upkeep::COMPACT_KEY;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the etcd endpoints cannot be used; write https://a:2379,https://b:2379, with one scheme, no user and no path"
    )]
    Malformed,
    #[error(
        "the datastore's TLS files do not fit; use https:// with them, and give a certificate together with its key"
    )]
    TlsFiles,
    #[error("etcd had no quorum within {} s ({failures}); check the members, the addresses and the TLS files", waited.as_secs())]
    NoQuorum { waited: Duration, failures: String },
    #[error("cannot {step} at {endpoint}: {reason}; check that member, and the rights of the client certificate")]
    Request { endpoint: String, step: &'static str, reason: String },
    #[error(
        "this server has been removed from the cluster, or the cluster was reset without it; \
         to join again, remove {0} and start with --server"
    )]
    Removed(PathBuf),
    #[error(
        "this server is an etcd member, but its data is gone; remove {0}, and start with --server or restore a snapshot"
    )]
    LostData(PathBuf),
    #[error(
        "{0} is damaged, or from a newer release; run the release that wrote it, or remove its folder and join again"
    )]
    Unreadable(PathBuf),
    #[error(
        "the etcd member {0} is on another machine of this name; choose another with --node-name, or delete that Node"
    )]
    NameTaken(String),
    #[error(
        "without {member}, {healthy} of the {left} members would be well, which is no quorum; repair the others first"
    )]
    WouldLoseQuorum { member: String, healthy: usize, left: usize },
    #[error("another server is changing the cluster; try again in a moment")]
    Busy,
    #[error(transparent)]
    Pki(#[from] coracle_pki::Error),
    #[error(transparent)]
    File(#[from] FileError),
}
