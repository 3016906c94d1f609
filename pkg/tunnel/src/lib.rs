//! Carries TCP streams: across several servers, back through a connection that a node dialled, and out of a proxy.
//!
//! Invariant: this crate knows nothing about Kubernetes, and never decides who may reach what.

mod balancer;
pub mod hop;
mod proxy;
mod reverse;
mod splice;

use std::sync::Arc;

pub use balancer::{Backend, Backends, Balancer, Pool};
use futures::future::BoxFuture;
pub use proxy::serve_proxy;
pub use reverse::{Hub, serve_tunnel};
pub use splice::splice;
use tokio::io::{AsyncRead, AsyncWrite};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub type Stream = Box<dyn Duplex>;

/// Opens a stream to a host and a port, or says why not. An IPv6 address comes without brackets.
pub type Dial = Arc<dyn Fn(String, u16) -> BoxFuture<'static, Result<Stream, String>> + Send + Sync>;

/// A [`Dial`]'s last step.
pub async fn dial_directly(host: &str, port: u16) -> Result<Stream, String> {
    let stream = balancer::connect((host, port), std::time::Duration::from_secs(10)).await;
    Ok(Box::new(stream.map_err(|error| format!("cannot connect to {host}, port {port}: {error}"))?))
}
