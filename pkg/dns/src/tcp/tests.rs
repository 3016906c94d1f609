use tokio::{io::duplex, time::Instant};

use super::*;
use crate::testing::{LOOPBACK, query, responder, upstream::resolv_conf};

/// How the conversation ends with a client that sends `bytes` and then neither reads nor writes.
async fn stall_after(bytes: &[u8]) -> (Option<io::ErrorKind>, Duration) {
    let file = resolv_conf(&[]);
    let (mut client, server) = duplex(128);
    client.write_all(bytes).await.unwrap();
    let (reader, writer) = tokio::io::split(server);
    let start = Instant::now();
    let outcome = converse(reader, writer, LOOPBACK, &responder(file.path())).await;
    (outcome.err().map(|error| error.kind()), start.elapsed())
}

#[tokio::test(start_paused = true)]
async fn no_client_holds_a_connection_by_stalling() {
    let large = wire::frame(&query("wide.shop.svc.cluster.local A").to_vec().unwrap()).unwrap();
    assert_eq!(stall_after(&[]).await, (None, IDLE_TIMEOUT));
    assert_eq!(stall_after(&large[..9]).await, (None, IDLE_TIMEOUT));
    assert_eq!(stall_after(&large).await, (Some(io::ErrorKind::TimedOut), IDLE_TIMEOUT));
    assert_eq!(stall_after(&[0xff, 0xff]).await, (Some(io::ErrorKind::InvalidData), Duration::ZERO));
    assert_eq!(stall_after(&[0, 0]).await, (Some(io::ErrorKind::InvalidData), Duration::ZERO));
}

#[test]
fn connections_are_bounded_for_each_client_and_in_all() {
    let connections = Arc::new(Connections::default());
    let take_all = |host| std::iter::from_fn(|| connections.reserve([10, 42, 0, host].into())).collect::<Vec<_>>();
    let mut held = [1, 2, 3, 4, 5].map(take_all);
    assert_eq!(held.each_ref().map(Vec::len), [64, 64, 64, 64, 0]);
    held[0].pop();
    assert_eq!(take_all(5).len(), 1);
    drop(held);
    assert!(lock(&connections.0).is_empty());
}
