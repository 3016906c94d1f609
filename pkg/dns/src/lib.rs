//! Cluster DNS: answers for Services and their endpoints, and forwards every other name to the host's resolvers.
//!
//! Invariant: an answer for a cluster name never waits for anything, neither the API server nor an upstream. The
//! server only reads from the cluster, needs no privilege once its sockets are bound, and sets no timer of its own
//! while it is idle and in sync.

mod config_map;
mod error;
mod extras;
mod forward;
mod resolv_conf;
mod responder;
mod server;
mod service;
mod sockets;
mod tcp;
#[cfg(test)]
mod testing;
mod udp;
mod watch;
mod wire;
mod zone;

pub use config_map::{keep_extras, publish_extras};
pub use error::Error;
pub use resolv_conf::{host_resolv_conf, pod_resolv_conf};
pub use server::{PORT, Settings, run};
pub use service::{ensure_node_endpoints, ensure_service, remove_service};
pub use sockets::Sockets;

/// Locks past poisoning: a panic while answering one query must not silence the server.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
