//! Serves Ingresses on ports 80 and 443 of every node.
//!
//! The servers reduce Ingresses, endpoints and Secrets to one [`table::Table`]. Each node hands that to a proxy, which is
//! a process of its own that outlives Coracle's.
//!
//! Invariant: the proxy reads strangers' bytes, so it has no privilege and no access to the API. A route that asks for a
//! restriction is never served without it.

mod annotations;
mod controller;
mod keeper;
mod plan;
mod proxy;
mod table;

pub use controller::{publish, withdraw};
use coracle_feed::{Slot, Topic};
pub use keeper::{COMMAND, Keeper};
pub use proxy::serve;

/// The proxy's user and group, which nothing else has.
pub const USER: u32 = 65531;
pub const HTTP_PORT: u16 = 80;
pub const HTTPS_PORT: u16 = 443;
const METRICS_PORT: u16 = 10254;

const TABLE: Topic<table::Table> = Topic::new("ingress");
/// Whether a node's proxy serves, or why not.
const STATE: Slot<Result<(), String>> = Slot::new("coracle.io/ingress");
