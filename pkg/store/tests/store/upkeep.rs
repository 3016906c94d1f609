use std::fs;

use coracle_store::{Delete, Error, KeyRange, Notice, Options, Put, Range, Watch};
use futures::FutureExt;
use futures::future::join_all;
use tokio_util::sync::CancellationToken;

use crate::fixture::{Disk, eventually, everything, list, put, run, skip, watch};

#[tokio::test]
async fn a_lease_ends_at_its_renewed_deadline_and_takes_its_keys_in_one_revision() {
    let disk = Disk::new();
    let store = disk.open().await;
    run(&store).await;
    let lease = store.grant_lease(0, 1000).await.unwrap().id;
    join_all((0..1000).rev().map(|n| store.put(Put { lease, ..Put::new(format!("{n:04}"), "v") }))).await;
    skip(600).await;
    store.renew_lease(lease).await.unwrap();
    skip(600).await;
    let revision = put(&store, "0000", "detached").await;
    assert_eq!(list(&store).await.len(), 1000);

    let mut stream = watch(&store, Watch { keys: everything(), prev_kv: true, ..Watch::default() }).await;
    skip(401).await;
    let Notice::Events { events, .. } = eventually(stream.next()).await.unwrap().notice else { panic!("no events") };
    let seen: Vec<_> = events.into_iter().map(|e| (e.kv.key, e.kv.mod_revision, e.prev_kv.unwrap().lease)).collect();
    assert_eq!(seen, (1..1000).map(|n| (format!("{n:04}").into(), revision + 1, lease)).collect::<Vec<_>>());
    assert_eq!(list(&store).await.len(), 1);
    assert!(matches!(store.renew_lease(lease).await, Err(Error::LeaseNotFound)));
}

#[tokio::test]
async fn a_restart_does_not_wind_a_lease_up_again() {
    let disk = Disk::new();
    let store = disk.open().await;
    store.grant_lease(7, 3600).await.unwrap();
    store.close().await;
    disk.execute("UPDATE coracle_log SET expires_at = expires_at - 3000 * 1000");
    let remaining = disk.open().await.lease(7, false).await.unwrap().unwrap().remaining_ttl;
    assert!((300..=600).contains(&remaining), "{remaining}");
}

#[tokio::test]
async fn renewals_do_not_pile_up() {
    let disk = Disk::new();
    let store = disk.open().await;
    run(&store).await;
    store.grant_lease(7, 3600).await.unwrap();
    for _ in 0..20 {
        assert!(join_all((0..100).map(|_| store.renew_lease(7))).await.iter().all(Result::is_ok));
    }
    assert!(disk.rows() < 400);
}

#[tokio::test]
async fn history_over_its_budget_is_compacted_and_the_marker_says_so() {
    let disk = Disk::new();
    let store = disk.open_with(Options { history_bytes: 100_000, ..Options::default() }).await;
    run(&store).await;
    put(&store, "compact_rev_key", "0").await;
    for _ in 0..50 {
        put(&store, "k", vec![0; 10_000]).await;
    }
    let status = store.status().await.unwrap();
    assert!((3..=11).contains(&(status.revision - status.compact_revision)), "{status:?}");
    assert_eq!(store.get(b"compact_rev_key").await.unwrap().unwrap().value, status.compact_revision.to_string());
    store.collected(status.compact_revision).await.unwrap();
    assert!(disk.rows() < 20);
}

#[tokio::test]
async fn the_file_shrinks_after_a_compaction() {
    let disk = Disk::new();
    let store = disk.open().await;
    run(&store).await;
    join_all((0..24).map(|n| store.put(Put::new(format!("k{n}"), vec![0; 1 << 20])))).await;
    assert!(store.status().await.unwrap().size_bytes > 24 << 20);
    store.delete(Delete { keys: everything(), prev_kv: false }).await.unwrap();
    store.compact(put(&store, "last", "v").await).await.unwrap();
    eventually(async { while store.status().await.unwrap().size_bytes > 9 << 20 {} }).await;
    store.close().await;
    assert!(fs::metadata(disk.path()).unwrap().len() <= 9 << 20);
}

#[tokio::test]
async fn an_idle_store_writes_nothing() {
    let disk = Disk::new();
    let store = disk.open().await;
    run(&store).await;
    store.grant_lease(0, 1_000_000).await.unwrap();
    let observer = disk.connect();
    let version = || -> i64 { observer.query_row("PRAGMA data_version", [], |row| row.get(0)).unwrap() };
    let before = version();
    for _ in 0..10 {
        skip(3600).await;
        store.range(Range::new(everything())).await.unwrap();
        store.delete(Delete { keys: everything(), prev_kv: false }).await.unwrap();
    }
    assert_eq!(version(), before);
    put(&store, "k", "v").await;
    assert_ne!(version(), before);
}

#[tokio::test]
async fn periodic_progress_comes_only_while_the_store_changes() {
    let disk = Disk::new();
    let store = disk.open().await;
    let quiet = Watch { keys: KeyRange::single("quiet"), ..Watch::default() };
    let mut opted_in = watch(&store, Watch { progress_notify: true, ..quiet.clone() }).await;
    let mut opted_out = watch(&store, quiet).await;
    for revision in 1..=2 {
        skip(5).await;
        let response = eventually(opted_in.next()).await.unwrap();
        assert_eq!((response.notice, response.revision), (Notice::Progress(0), revision));
        skip(3600).await;
        assert!(opted_in.ready().now_or_never().is_none(), "nothing has changed, so nothing should wake it");
        put(&store, "other", "v").await;
    }
    assert!(opted_out.ready().now_or_never().is_none());
}

#[tokio::test]
async fn run_ends_well_on_stop_and_on_close() {
    let disk = Disk::new();
    let store = disk.open().await;
    let stop = CancellationToken::new();
    stop.cancel();
    store.run(stop).await.unwrap();
    let running = run(&store).await;
    store.close().await;
    eventually(running).await.unwrap().unwrap();
}
