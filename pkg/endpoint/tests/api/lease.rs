use etcd_client::{EventType, LeaseGrantOptions, LeaseTimeToLiveOptions, PutOptions};
use tonic::Code;

use crate::fixture::{Server, assert_fails, eventually, revision};

const NOT_FOUND: (Code, &str) = (Code::NotFound, "etcdserver: requested lease not found");

fn leased(id: i64) -> Option<PutOptions> {
    Some(PutOptions::new().with_lease(id))
}

#[tokio::test]
async fn a_lease_is_granted_renewed_listed_and_revoked() {
    let mut server = Server::start().await;
    let client = &mut server.client;
    let granted = client.lease_grant(3660, None).await.unwrap();
    let id = granted.id();
    assert!(id > 0);
    assert_eq!((granted.ttl(), revision(granted.header())), (3660, 1));
    client.put("b", "v", leased(id)).await.unwrap();
    client.put("a", "v", leased(id)).await.unwrap();
    client.put("a", "w", Some(PutOptions::new().with_ignore_lease())).await.unwrap();
    assert_eq!(client.get("a", None).await.unwrap().kvs()[0].lease(), id);

    let (mut keeper, mut renewals) = client.lease_keep_alive(id).await.unwrap();
    keeper.keep_alive().await.unwrap();
    assert_eq!(renewals.message().await.unwrap().unwrap().ttl(), 3660);
    let status = client.lease_time_to_live(id, Some(LeaseTimeToLiveOptions::new().with_keys())).await.unwrap();
    assert_eq!((status.granted_ttl(), status.keys()), (3660, &[b"a".to_vec(), b"b".to_vec()][..]));
    assert!((3000..=3660).contains(&status.ttl()));
    assert_eq!(client.leases().await.unwrap().leases().iter().map(|lease| lease.id()).collect::<Vec<_>>(), [id]);

    assert_eq!(revision(client.lease_revoke(id).await.unwrap().header()), 5);
    assert_eq!(client.get("b", None).await.unwrap().count(), 0);
    assert_eq!(client.lease_time_to_live(id, None).await.unwrap().ttl(), -1);
    keeper.keep_alive().await.unwrap();
    assert_eq!(renewals.message().await.unwrap().unwrap().ttl(), 0);
    assert_fails(client.lease_revoke(id).await, NOT_FOUND);
    assert_fails(client.put("a", "v", leased(id)).await, NOT_FOUND);
}

#[tokio::test]
async fn grants_are_checked() {
    let mut server = Server::start().await;
    let named = || Some(LeaseGrantOptions::new().with_id(7));
    assert_eq!(server.client.lease_grant(9_000_000_000, named()).await.unwrap().id(), 7);
    let exists = (Code::FailedPrecondition, "etcdserver: lease already exists");
    assert_fails(server.client.lease_grant(60, named()).await, exists);
    let too_long = (Code::OutOfRange, "etcdserver: too large lease TTL");
    assert_fails(server.client.lease_grant(9_000_000_001, None).await, too_long);
    assert_eq!(server.client.lease_grant(-5, None).await.unwrap().ttl(), 2);
    assert_eq!(revision(server.client.lease_revoke(7).await.unwrap().header()), 1, "it had no keys");
}

#[tokio::test]
async fn a_watch_sees_a_key_expire() {
    let mut server = Server::start().await;
    let id = server.client.lease_grant(3660, None).await.unwrap().id();
    server.client.put("k", "v", leased(id)).await.unwrap();
    let mut stream = server.client.watch("k", None).await.unwrap();
    assert!(stream.message().await.unwrap().unwrap().created());
    tokio::time::pause();
    tokio::time::advance(std::time::Duration::from_secs(3660)).await;
    tokio::time::resume();
    let response = eventually(stream.message()).await.unwrap().unwrap();
    let event = &response.events()[0];
    assert_eq!((event.event_type(), event.kv().unwrap().mod_revision()), (EventType::Delete, 3));
}
