//! Serves a [`coracle_store::Store`] over etcd's v3 gRPC API.
//!
//! Invariant: this crate only translates and transports. What a request means is decided in the store.

mod calls;
mod codec;
mod decode;
mod encode;
mod generated;
mod kv;
mod lease;
mod limits;
mod maintenance;
mod monitor;
mod routes;
mod server;
mod service;
mod socket;
mod status;
mod tcp;
mod watch;

pub use monitor::Monitor;
pub use socket::{Error, UnixEndpoint};
pub use tcp::{ServerTls, TcpEndpoint};
