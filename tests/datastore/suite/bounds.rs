//! The limits: on a request, on what a stalled watcher costs, on history under load, and of the disk.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use futures::{StreamExt, stream};
use nix::sys::signal::Signal;
use prost::Message;
use tonic::Code;

use crate::client::{Client, everything, revision};
use crate::programs::{Database, Kind, Process, Server, from_environment, own_address};
use crate::{eventually, on_each, pb};

/// Sixty-four clients at once overwrite 64 keys. Gives the last revision.
async fn churn(client: &Client, writes: usize, bytes: usize) -> i64 {
    let put = async |turn: usize| client.put(&(turn % 64).to_string(), vec![7; bytes]).await.unwrap();
    stream::iter(0..writes).map(put).buffer_unordered(64).fold(0, async |last, revision| revision.max(last)).await
}

async fn large_requests_get_etcds_answers(kind: Kind) {
    const LIMIT: usize = 1536 << 10;
    let (database, etcd) = (Database::create(kind).await, Server::etcd().await);
    let server = Server::start(&database.dsn("a")).await;
    // etcd counts 17 or 18 bytes of its own, depending on its member ID.
    for size in [LIMIT - 18, LIMIT - 16, 2 << 20, (2 << 20) + 1, 3 << 20] {
        for ignore_value in [false, true] {
            let put = |len| pb::PutRequest {
                key: "k".into(),
                value: vec![7; len].into(),
                ignore_value,
                ..Default::default()
            };
            let put = put(size - (put(size - 20).encoded_len() - (size - 20)));
            let ask =
                async |server: &Server| match server.client().call::<_, pb::PutResponse>("KV/Put", put.clone()).await {
                    Ok(answer) => Ok(revision(answer.header)),
                    Err(status) => Err((status.code(), status.message().to_owned())),
                };
            assert_eq!(ask(&server).await, ask(&etcd).await, "{size} bytes");
        }
    }
    let server = server.restart(&database.dsn("a")).await;
    assert!(server.client().get("k").await.unwrap().kvs[0].value.len() > LIMIT - 30);
}
on_each!(large_requests_get_etcds_answers: sqlite = Sqlite, postgres = Postgres, mariadb = MariaDb);

#[tokio::test]
async fn stalled_watchers_take_no_memory_for_what_they_have_not_read() {
    const WRITES: usize = 4096;
    const BYTES: usize = 64 << 10;
    let database = Database::create(Kind::Sqlite).await;
    let server = Server::start(&database.dsn("a")).await;
    let mut stalled = [server.client().watch_all(0).await.unwrap(), server.client().watch_all(0).await.unwrap()];
    let client = server.client();
    // This fills the caches, and the watchers' connections.
    churn(&client, 512, BYTES).await;
    let before = server.process.memory_kib("Anonymous:");
    let last = churn(&client, WRITES, BYTES).await;
    let grown = server.process.memory_kib("Anonymous:").saturating_sub(before) << 10;
    assert!(grown < (WRITES * BYTES / 8) as u64, "memory grew by {grown} bytes");

    let mut due = 2;
    while due <= last {
        for event in stalled[0].message().await.unwrap().unwrap().events {
            assert_eq!(event.kv.unwrap().mod_revision, due);
            due += 1;
        }
    }
}

#[tokio::test]
async fn collection_keeps_up_with_full_load() {
    const WRITES: usize = 1024;
    const BYTES: usize = 8 << 10;
    let database = Database::create(Kind::Sqlite).await;
    let server = Server::start(&database.dsn("a")).await;
    let (client, file) = (server.client(), database.folder.path().join("a.db"));
    for _ in 0..16 {
        let revision = churn(&client, WRITES, BYTES).await;
        client
            .call::<_, pb::CompactionResponse>("KV/Compact", pb::CompactionRequest { revision, physical: false })
            .await
            .unwrap();
        let size = fs::metadata(&file).unwrap().size();
        assert!(size < (3 * WRITES * BYTES) as u64, "the file holds more than three rounds: {size} bytes");
    }
}

async fn on_small_disk(database: &Database, size: &str) -> Server {
    let address = own_address(12379);
    let folder = database.folder.path().display().to_string();
    // The small disk exists only in the server's own mount namespace.
    let script = r#"mount -t tmpfs -o "size=$4" disk "$1" && exec "$2" datastore --endpoint "sqlite://$1/db" --listen-address "$3""#;
    let binary = from_environment("CORACLE_TEST_BINARY").display().to_string();
    let args = ["--map-root-user", "--mount", "sh", "-c", script, "sh", &folder, &binary, &address.to_string(), size];
    let process = Process::start(&PathBuf::from("unshare"), &args.map(str::to_owned), false, Signal::SIGKILL);
    Server::of(process, address).ready().await
}

#[tokio::test]
async fn a_full_disk_stops_only_the_writes_that_need_room() {
    let database = Database::create(Kind::Sqlite).await;
    let server = on_small_disk(&database, "64m").await;
    let client = server.client();
    let alarms = async || {
        client
            .call::<_, pb::AlarmResponse>("Maintenance/Alarm", pb::AlarmRequest::default())
            .await
            .unwrap()
            .alarms
            .len()
    };

    let mut stored = 0;
    let refusal = loop {
        match client.put(&format!("key-{stored}"), vec![7; 100_000]).await {
            Ok(_) => stored += 1,
            Err(status) => break status,
        }
    };
    assert_eq!(
        (refusal.code(), refusal.message()),
        (Code::ResourceExhausted, "etcdserver: mvcc: database space exceeded")
    );
    assert_eq!(alarms().await, 1);
    assert_eq!(client.range(pb::RangeRequest { count_only: true, ..everything() }).await.unwrap().count, stored);
    assert_eq!(client.get("key-0").await.unwrap().kvs[0].value.len(), 100_000);

    let delete = pb::DeleteRangeRequest { key: "key-1".into(), range_end: "key-9".into(), ..Default::default() };
    client.call::<_, pb::DeleteRangeResponse>("KV/DeleteRange", delete).await.unwrap();
    // What the API server does before each compaction.
    client.compact(client.put("compact_rev_key", "0").await.unwrap()).await.unwrap();
    eventually("the alarm to end", async || (alarms().await == 0).then_some(())).await;
    client.put("key-1", vec![7; 100_000]).await.unwrap();
}

#[tokio::test]
async fn a_start_without_room_for_the_reserve_counts_as_full() {
    let database = Database::create(Kind::Sqlite).await;
    let server = on_small_disk(&database, "20m").await;
    assert_eq!(server.client().put("key", "value").await.unwrap_err().code(), Code::ResourceExhausted);
}
