//! Real databases, etcd and `coracle datastore` on loopback, and a client for them. The suite and the benchmark share it.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

pub mod client;
#[path = "../../../pkg/endpoint/src/codec.rs"]
mod codec;
#[path = "../../../pkg/endpoint/src/generated/mod.rs"]
mod generated;
pub mod programs;

use std::time::Duration;

pub use generated::{etcdserverpb as pb, mvccpb};

/// The longest that any one wait may take.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Tries until `attempt` gives something.
pub async fn eventually<T, F: Future<Output = Option<T>>>(what: &str, mut attempt: impl FnMut() -> F) -> T {
    let retry = async {
        loop {
            match attempt().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, retry).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
