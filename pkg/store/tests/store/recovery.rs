use std::env;
use std::path::Path;
use std::process::Stdio;

use coracle_store::{Delete, Error, KeyRange, Op, Options, Put, Range, Store, Txn, Watch};
use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::fixture::{Disk, eventually, everything, list, put, run, watch};

#[tokio::test]
async fn keys_history_and_leases_survive_a_restart() {
    let disk = Disk::new();
    let store = disk.open().await;
    store.grant_lease(7, 600).await.unwrap();
    store.put(Put { lease: 7, ..Put::new(&b"\xff\0'; --"[..], &b"\0\xfe"[..]) }).await.unwrap();
    put(&store, "empty", "").await;
    put(&store, "gone", "old").await;
    store.delete(Delete { keys: KeyRange::single("gone"), prev_kv: false }).await.unwrap();
    store.renew_lease(7).await.unwrap();
    store.compact(3).await.unwrap();
    let before = list(&store).await;
    store.close().await;

    let store = disk.open().await;
    assert_eq!((store.revision(), list(&store).await), (5, before.clone()));
    let at = |revision| store.range(Range { revision, ..Range::new(KeyRange::single("gone")) });
    assert_eq!(at(4).await.unwrap().kvs[0].value, "old");
    assert!(matches!(at(2).await, Err(Error::Compacted)));
    let lease = store.lease(7, true).await.unwrap().unwrap();
    assert_eq!((lease.granted_ttl, lease.keys), (600, vec![before[1].key.clone()]));
}

#[tokio::test]
async fn closing_commits_what_is_queued() {
    let disk = Disk::new();
    let store = disk.open().await;
    let keys: Vec<_> = (0..20).map(|n| format!("k{n}")).collect();
    tokio::join!(biased; join_all(keys.iter().map(|key| put(&store, key, "v"))), store.close());
    assert_eq!(list(&disk.open().await).await.len(), 20);
}

#[tokio::test]
async fn a_failed_write_stops_the_store() {
    let disk = Disk::new();
    let store = disk.open().await;
    let running = run(&store).await;
    put(&store, "kept", "v").await;
    let mut stream = watch(&store, Watch { keys: everything(), ..Watch::default() }).await;
    disk.execute("CREATE TRIGGER fault BEFORE INSERT ON coracle_log BEGIN SELECT RAISE(ABORT, 'fault'); END");

    assert!(matches!(store.put(Put::new("lost", "v")).await, Err(Error::Write(_))));
    assert!(matches!(eventually(running).await.unwrap(), Err(Error::Write(_))));
    assert!(matches!(store.get(b"kept").await, Err(Error::Stopped)));
    assert!(matches!(eventually(stream.next()).await, Err(Error::Stopped)));
    store.close().await;
    assert_eq!(list(&disk.open().await).await.len(), 1);
}

#[tokio::test]
async fn a_lost_row_is_reported_as_damage() {
    let disk = Disk::new();
    let store = disk.open_with(Options { cache_bytes: 0, ..Options::default() }).await;
    put(&store, "k", "v").await;
    disk.execute("DELETE FROM coracle_log");
    assert!(matches!(store.get(b"k").await, Err(Error::MissingRow { seq: 1 })));
}

#[tokio::test]
async fn a_crash_in_mid_collection_brings_no_key_back_and_collection_resumes() {
    let disk = Disk::new();
    let store = disk.open().await;
    // 2,000 rows: each of 800 keys is put twice, and then half of them are deleted.
    for _ in 0..2 {
        join_all((0..800).map(|n| store.put(Put::new(format!("{}/{n}", n % 2), "v")))).await;
    }
    store.delete(Delete { keys: KeyRange::new("0/", "00"), prev_kv: false }).await.unwrap();
    let revision = put(&store, "last", "v").await;
    store.compact(revision).await.unwrap();
    let expected = list(&store).await;
    disk.execute(
        "CREATE TRIGGER fault BEFORE DELETE ON coracle_log WHEN old.seq = 1900 BEGIN SELECT RAISE(ABORT, 'fault'); END",
    );
    assert!(eventually(run(&store).await).await.unwrap().is_err());
    store.close().await;
    let rows = disk.rows();
    assert!(402 < rows && rows < 1200, "{rows} rows: the crash should come among the deletes");

    disk.execute("DROP TRIGGER fault");
    let store = disk.open().await;
    assert_eq!((store.revision(), list(&store).await), (revision, expected.clone()));
    run(&store).await;
    store.collected(revision).await.unwrap();
    assert_eq!((disk.rows(), list(&store).await), (402, expected));
}

const VICTIM_FILE: &str = "CORACLE_TEST_VICTIM_FILE";

/// Writes pairs of keys under constant compaction, and prints each revision that is acknowledged.
async fn write_until_killed(path: &Path) {
    let store = Store::open_sqlite(path, Options { history_bytes: 0, ..Options::default() }).await.expect("it opens");
    run(&store).await;
    for _ in 0..100_000 {
        let value = (store.revision() + 1).to_string();
        let success = ["a", "b"].map(|key| Op::Put(Put::new(key, value.clone()))).into();
        println!("\nacknowledged {}", store.txn(Txn { success, ..Txn::default() }).await.expect("it stores").revision);
    }
}

#[tokio::test]
async fn a_killed_process_loses_no_acknowledged_write() {
    if let Some(path) = env::var_os(VICTIM_FILE) {
        return write_until_killed(path.as_ref()).await;
    }
    let disk = Disk::new();
    for round in 1..=5 {
        let mut victim = Command::new(env::current_exe().unwrap())
            .args(["--exact", "recovery::a_killed_process_loses_no_acknowledged_write", "--nocapture"])
            .env(VICTIM_FILE, disk.path())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(victim.stdout.take().unwrap()).lines();
        let mut acknowledged: Vec<i64> = Vec::new();
        while let Some(line) = eventually(lines.next_line()).await.unwrap() {
            acknowledged.extend(line.strip_prefix("acknowledged ").map(|revision| revision.parse::<i64>().unwrap()));
            if acknowledged.len() == 7 * round {
                victim.kill().await.unwrap();
            }
        }
        assert!(acknowledged.len() >= 7 * round, "the writer died by itself");

        let store = disk.open().await;
        assert!(store.revision() >= *acknowledged.last().unwrap());
        let values: Vec<_> = list(&store).await.into_iter().map(|kv| kv.value).collect();
        assert_eq!(values, vec![store.revision().to_string(); 2]);
        store.close().await;
    }
}
