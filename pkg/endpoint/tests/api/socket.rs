use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use coracle_endpoint::{Error, UnixEndpoint};
use etcd_client::WatchOptions;
use tonic::Code;

use crate::fixture::{Server, assert_fails, eventually, revision};

#[test]
fn only_the_owner_can_open_the_socket() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.sock");
    let endpoint = UnixEndpoint::bind(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(endpoint.url(), format!("unix://{}", path.display()));
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.sock");
    drop(UnixListener::bind(&path).unwrap());
    let endpoint = UnixEndpoint::bind(&path).unwrap();
    assert!(matches!(UnixEndpoint::bind(&path), Err(Error::InUse { .. })));
    UnixStream::connect(&path).unwrap();
    drop(endpoint);

    fs::write(&path, "precious").unwrap();
    assert!(matches!(UnixEndpoint::bind(&path), Err(Error::NotASocket { .. })));
    assert_eq!(fs::read(&path).unwrap(), b"precious");
}

#[test]
fn a_path_that_clients_could_not_use_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let longest = "s".repeat(107 - 1 - folder.path().as_os_str().len());
    UnixEndpoint::bind(&folder.path().join(&longest)).unwrap();
    let error = UnixEndpoint::bind(&folder.path().join(longest + "s")).unwrap_err().to_string();
    assert!(error.ends_with("has 108 bytes and the limit is 107; choose a shorter data directory"), "{error}");
    for name in ["a,b/store.sock", "50%/store.sock", "my store.sock"] {
        assert!(matches!(UnixEndpoint::bind(&folder.path().join(name)), Err(Error::PathUnusable { .. })), "{name}");
    }
}

#[tokio::test]
async fn status_gives_a_version_that_enables_progress_requests() {
    let mut server = Server::start().await;
    server.put("k", vec![0; 100_000]).await;
    let status = server.client.status().await.unwrap();
    let version: Vec<u32> = status.version().split('.').map(|part| part.parse().unwrap()).collect();
    assert!(version.len() == 3 && version >= vec![3, 5, 13], "{version:?}");
    assert!(status.db_size() > 100_000);
    assert_eq!((revision(status.header()), status.leader()), (2, status.header().unwrap().member_id()));
}

#[tokio::test]
async fn stopping_ends_watches_and_waits_for_no_client() {
    let mut server = Server::start().await;
    let path = server.folder.path().join("store.sock");
    let _silent = UnixStream::connect(&path).unwrap();
    for _ in 0..4 {
        server.put("big", vec![0; 1 << 20]).await;
    }
    let mut attentive = server.client.watch("k", None).await.unwrap();
    assert!(attentive.message().await.unwrap().unwrap().created());
    let _stalled = server.client.watch("big", Some(WatchOptions::new().with_start_revision(1))).await.unwrap();

    server.stop.cancel();
    assert_fails(eventually(attentive.message()).await, (Code::Unavailable, "etcdserver: server stopped"));
    eventually(server.serving).await.unwrap();
    assert!(!path.exists());
}
