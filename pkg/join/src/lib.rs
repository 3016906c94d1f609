//! A node's side of the listener's own paths: joining, learning of the servers, and the tunnels to them.
//!
//! Invariant: no secret is sent before the server's CA has been checked against the token, and no private key is sent
//! at all.

mod enrolment;
mod links;
pub mod protocol;
mod remote;

use std::path::PathBuf;

use coracle_host::files::FileError;
pub use enrolment::{Applicant, Enrolment, OLD_KEY_ENDING};
pub use links::{Links, Tunnels};
pub use remote::{Remote, persist};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step} at https://{address}: {problem}")]
    Remote { step: &'static str, address: String, problem: Problem },
    #[error("this node has not joined yet; give --token the contents of server/agent-token")]
    NoToken,
    #[error("{path} has format {found}, which is newer than this release; run the release that wrote it")]
    NewerFormat { path: PathBuf, found: u32 },
    #[error(transparent)]
    Pki(#[from] coracle_pki::Error),
    #[error(transparent)]
    File(#[from] FileError),
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}; check that a server runs there, and that no firewall is in the way")]
    Unreachable(String),
    #[error("the token belongs to another cluster; copy it from that server again, or correct --server")]
    ForeignToken,
    #[error(
        "that server belongs to another cluster than the one that this node joined; correct --server, \
         or if the cluster has new CAs, remove agent/cluster.json from the data dir and give the new token"
    )]
    ForeignServer,
    #[error("this machine's clock is {0} the server's, so its certificate seems invalid; set the clock, as with NTP")]
    Clock(String),
    #[error("its certificate is not one of the cluster's ({0}); let no proxy end TLS on the way")]
    Untrusted(String),
    #[error("it does not answer as a Coracle server does ({0}); check the address, the port and the server's version")]
    Strange(String),
    /// The server's own words, which hold the remedy.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    TooNew(String),
    #[error("{0}")]
    Busy(String),
}

impl Error {
    /// Whether trying again may help.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Remote { problem: Problem::Unreachable(_) | Problem::Busy(_), .. })
    }
}
