//! Serves a [`coracle_store::Store`] over etcd's v3 gRPC API.
//!
//! Invariant: this crate only translates and transports. What a request means is decided in the store.

mod decode;
mod encode;
mod generated;
mod kv;
mod lease;
mod maintenance;
mod server;
mod service;
mod socket;
mod status;
mod watch;

pub use socket::{Error, UnixEndpoint};
