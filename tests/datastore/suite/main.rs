//! `coracle datastore` against real databases and real etcd, all on loopback. docs/testing.md says how to run them.

#![cfg(test)]

mod bounds;
mod crash;
mod differential;
mod faults;
mod history;
mod linearizable;
mod random;
mod relay;
mod standalone;
mod upstream;

use coracle_datastore_tests::{PATIENCE, client, eventually, mvccpb, pb, programs};

/// A number from the environment, for longer runs and other seeds.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Makes a test of an `async fn(Kind)` for each kind of database.
macro_rules! on_each {
    ($test:ident: $($name:ident = $kind:ident),+) => {
        mod $test {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $name() {
                super::$test($crate::programs::Kind::$kind).await;
            }
        )+}
    };
}
use on_each;
