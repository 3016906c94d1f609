use std::fmt::Debug;
use std::time::Duration;

use coracle_endpoint::UnixEndpoint;
use coracle_store::{Options, Store};
use etcd_client::{Channel, Client, Error, KeyValue, KvClient, ResponseHeader};
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tonic::Code;
use tonic::transport::Endpoint;

pub const COMPACTED: (Code, &str) = (Code::OutOfRange, "etcdserver: mvcc: required revision has been compacted");
pub const FUTURE: (Code, &str) = (Code::OutOfRange, "etcdserver: mvcc: required revision is a future revision");

/// A fresh store behind its socket, with a client.
pub struct Server {
    pub client: Client,
    pub stop: CancellationToken,
    pub serving: JoinHandle<()>,
    pub folder: TempDir,
}

impl Server {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let options = Options { progress_interval: Duration::from_millis(20), ..Options::default() };
        let store = Store::open_sqlite(&folder.path().join("state.db"), options).await.expect("the store opens");
        let endpoint = UnixEndpoint::bind(&folder.path().join("store.sock")).expect("the socket binds");
        let address = Endpoint::from_shared(endpoint.url()).expect("a valid URL");
        let stop = CancellationToken::new();
        let token = stop.clone();
        let serving = tokio::spawn(async move {
            let (served, ran) = tokio::join!(endpoint.serve(store.clone(), token.clone()), store.run(token));
            served.expect("the endpoint stops cleanly");
            ran.expect("the store stops cleanly");
            store.close().await;
        });
        let channel = Channel::Tonic(address.connect().await.expect("the socket accepts"));
        let client = Client::from_channel(channel, None).await.expect("a client");
        Self { client, stop, serving, folder }
    }

    pub fn kv(&self) -> KvClient {
        self.client.kv_client()
    }

    /// Returns the revision of the put.
    pub async fn put(&self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> i64 {
        revision(self.kv().put(key, value, None).await.expect("the put succeeds").header())
    }
}

pub fn revision(header: Option<&ResponseHeader>) -> i64 {
    header.expect("every response has a header").revision()
}

/// A version as `key=value@mod_revision`.
pub fn show(kv: &KeyValue) -> String {
    format!("{}={}@{}", kv.key().escape_ascii(), kv.value().escape_ascii(), kv.mod_revision())
}

pub fn show_all(kvs: &[KeyValue]) -> String {
    kvs.iter().map(show).collect::<Vec<_>>().join(" ")
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, Error>, expected: (Code, &str)) {
    match result {
        Err(Error::GRpcStatus(status)) => assert_eq!((status.code(), status.message()), expected),
        other => panic!("expected {expected:?}, got {other:?}"),
    }
}

/// Turns a hang into a failure.
pub async fn eventually<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it happens in the end")
}
